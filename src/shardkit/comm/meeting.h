#pragma once

#include <cstdint>

#include "shardkit/comm/peers.h"

namespace shardkit::comm {

/// Gives the living ranks keys that nobody has used. A launcher's store outlives its workers, and
/// no variable says which attempt this is: each of torchrun's agents counts only its own failures.
///
/// 1. Every rank draws a number from a counter in the store. Rank 0's number names the new keys.
/// 2. Rank 0 posts that name, with the last number that it has seen drawn, and posts again whenever
///    more have been drawn.
/// 3. A rank accepts a notice that covers its own number. That was posted after the rank started,
///    so it cannot be left from an earlier attempt.
class Meeting {
 public:
  /// Every member of `lobby` must call it. All but rank 0 wait here to be admitted, and throw
  /// PeerError at the timeout.
  explicit Meeting(Peers lobby);

  /// The same ranks, with the new keys.
  [[nodiscard]] const Peers& peers() const { return peers_; }

  /// Rank 0 must keep calling it until all have arrived. On other ranks it does nothing.
  void admit();

 private:
  [[nodiscard]] Peers wait_for_admission(int64_t number) const;

  Peers lobby_;
  int64_t number_;
  int64_t admitted_ = 0;
  Peers peers_;
};

}  // namespace shardkit::comm
