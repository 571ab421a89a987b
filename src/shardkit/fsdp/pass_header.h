#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/comm/transport.h"

namespace shardkit::fsdp {

/// What a rank tells the others to open a pass.
struct PassHeader {
  comm::GatherFor purpose = comm::GatherFor::kForward;  ///< The lowest of all ranks' wins.
  int prefetch = 1;                                     ///< The lowest wins here too.
  uint64_t schedule = 0;    ///< Its fingerprint. It becomes 0 unless all ranks have the same.
  std::vector<bool> flags;  ///< They are ORed.
  // These two must be the same on every rank.
  uint64_t signature = 0;  ///< Of which parameters are trainable, and of their dtypes.
  std::string writes;      ///< See UnshardedParams::take_write_record.
  std::string problem;     ///< If any rank has one, all throw.

  /// Runs `work`, and keeps what it throws as the problem.
  void noting_problems(const Channel& channel, const std::function<void()>& work);
  /// All ranks' headers, merged. Every rank must call it.
  [[nodiscard]] PassHeader agree(Channel& channel, const std::string& operation) const;
};

}  // namespace shardkit::fsdp
