#pragma once

#include <chrono>
#include <future>
#include <string>

#include "shardkit/comm/peers.h"

namespace shardkit::comm {

/// Finds out who is at fault after a failed exchange. The rank that one was waiting for may itself
/// be waiting for another, so all who can report to the store, and those who do not are named.
/// The store's host may be the one that froze, so no call here waits on the store for long.
class RollCall {
 public:
  explicit RollCall(Peers peers) : peers_(std::move(peers)) {}

  /// Whether another rank has begun one. A blocked rank calls it often; it asks once a second.
  bool has_begun();

  /// Takes part, and returns the verdict. `symptom` is what this rank saw, if anything.
  [[nodiscard]] std::string hold(const std::string& symptom) const;

 private:
  Peers peers_;
  std::future<bool> question_;
  std::chrono::steady_clock::time_point asked_;
};

}  // namespace shardkit::comm
