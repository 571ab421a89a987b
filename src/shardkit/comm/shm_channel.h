#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/comm/peers.h"
#include "shardkit/comm/roll_call.h"
#include "shardkit/comm/segment.h"

namespace shardkit::comm {

/// Equal for processes that see each other in /proc. Network namespaces count as hosts.
std::string host_identity();

/// A channel through shared memory, which also lets the ranks of a host wait for each other.
class ShmChannel final : public Channel {
 public:
  /// Every rank must call it. If they cannot share memory, all get null and the reason.
  static std::shared_ptr<ShmChannel> join(const Peers& peers, std::string& obstacle);

  ShmChannel(Peers peers, std::unique_ptr<Segment> segment);

  /// Another channel between the same ranks. Every rank must call it.
  std::shared_ptr<ShmChannel> sibling();

  /// For one host of a larger mesh: while it waits, it tells ranks elsewhere that it is alive.
  void answer_roll_calls(const Peers& everybody) { roll_call_.emplace(everybody); }

  /// Blocks until `ready()`. Whoever may have made it true calls `notify`. `awaited(rank)` says
  /// which ranks could; PeerError is thrown if one of them is gone, or at the timeout.
  void wait(const std::function<bool()>& ready, const std::function<bool(int)>& awaited);
  void notify();

 private:
  struct Shared;
  struct Outbox;

  static size_t segment_bytes(int ranks);

  std::string fold(std::string mine, const Merge& merge) override;
  [[nodiscard]] Shared& shared() const;
  [[nodiscard]] Outbox& outbox(int rank) const;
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
  std::optional<RollCall> roll_call_;
  std::string broken_;
};

}  // namespace shardkit::comm
