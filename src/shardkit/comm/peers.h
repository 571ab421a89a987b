#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace shardkit::comm {

/// How to reach a set of ranks before there is a channel.
struct Peers {
  c10::intrusive_ptr<c10d::Store> store;  ///< Its keys are this set's alone. Null for one rank.
  int rank = 0;
  std::vector<int> job_ranks = {0};  ///< Each member's rank in the job, which errors report.
  std::chrono::milliseconds timeout{0};
  std::string master_host;         ///< The store's host, if it has one.
  bool rank_0_hosts_store = true;  ///< Rank 0 of the job.
  std::string own_address;         ///< Where Gloo listens. `connect` chooses it.

  [[nodiscard]] int size() const { return static_cast<int>(job_ranks.size()); }

  /// The same ranks, or some that include this one, with keys of their own.
  [[nodiscard]] Peers under(const std::string& name) const;
  [[nodiscard]] Peers evenly_spaced(const std::string& name, int first, int count,
                                    int stride) const;

  /// "rank 2", for members of this set.
  [[nodiscard]] std::string name(std::vector<int> members) const;

  /// Waits until every member has called it with this key, or `give_up` returns true. At the
  /// timeout it throws PeerError with those that are absent.
  void wait_for_all(const std::string& key, const std::function<bool()>& give_up = {}) const;

  /// For ranks that are all about to throw: the store's host stays a moment, until the others have
  /// read why.
  void linger() const;
};

}  // namespace shardkit::comm
