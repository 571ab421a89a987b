#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/comm/peers.h"
#include "shardkit/comm/segment.h"

namespace shardkit::comm {

/// A channel through shared memory, which also lets the ranks of a host wait for each other.
class ShmChannel final : public Channel {
 public:
  /// Every rank must call it. If they cannot share memory, all get null and the reason.
  static std::shared_ptr<ShmChannel> join(const Peers& peers, std::string& obstacle);

  ShmChannel(Peers peers, std::unique_ptr<Segment> segment);

  /// Another channel between the same ranks. Every rank must call it.
  std::shared_ptr<ShmChannel> sibling();

  /// Blocks until `ready()`. Whoever may have made it true calls `notify`. `awaited(rank)` says
  /// which ranks could; PeerError is thrown if one of them is gone, or at the timeout.
  void wait(const std::function<bool()>& ready, const std::function<bool(int)>& awaited);
  void notify();

 private:
  struct Board;
  struct Desk;

  static size_t segment_bytes(int ranks);

  std::string fold(std::string mine, const Merge& merge) override;
  [[nodiscard]] Board& board() const;
  [[nodiscard]] Desk& desk(int rank) const;
  [[nodiscard]] bool is_alive(int rank) const;
  /// Why waiting longer is pointless, if it is.
  [[nodiscard]] std::string trouble(const std::function<bool(int)>& awaited, bool timed_out) const;
  /// Tells all ranks, unless another has been first, and returns the reason that stands.
  std::string break_off(const std::string& reason);

  Peers peers_;
  std::unique_ptr<Segment> segment_;
  std::shared_ptr<std::byte> memory_;
  uint64_t round_ = 0;
  bool crowded_;  ///< There are more ranks than cores, so spinning would only delay them.
  std::string broken_;
};

}  // namespace shardkit::comm
