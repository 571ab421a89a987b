#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/fail.h"

namespace shardkit {

/// A rank died, froze or cannot be reached. The channel or transport that threw it is unusable.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// Lets the ranks of a job agree on small things, on the CPU. Every rank must make every call, in
/// the same order, from one thread at a time.
///
/// `operation` says what the caller is doing ("save"). Ranks that arrive with different operations
/// all get an error that names both, so calls never pair wrongly, and the channel stays usable.
class Channel {
 public:
  /// Joins the messages of two adjacent runs of ranks. It must be associative and deterministic,
  /// and may run on any rank. What it throws is thrown, as an Error, on every rank.
  using Merge = std::function<std::string(std::string_view lower, std::string_view higher)>;

  Channel(int rank, int size) : rank_(rank), size_(size) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// All ranks' messages merged in rank order. Between hosts it takes 2 log2(size) hops, so a merge
  /// that keeps messages small keeps the call cheap on thousands of ranks.
  std::string combine(std::string_view operation, std::string_view mine, const Merge& merge);

  std::vector<std::string> all_gather(std::string_view operation, std::string_view mine);
  std::string broadcast(std::string_view operation, std::string_view bytes, int root = 0);
  void barrier(std::string_view operation);
  /// Whether any rank passed true.
  bool any(std::string_view operation, bool mine);
  /// Whether all ranks passed the same text, and it is not empty.
  bool all_equal(std::string_view operation, std::string_view mine);

  /// Runs `work` here. If it threw on any rank, all throw "OPERATION: rank R: REASON" for the
  /// lowest such rank.
  void fail_together(std::string_view operation, const std::function<void()>& work);

 protected:
  /// `combine` for a merge that does not throw.
  virtual std::string fold(std::string mine, const Merge& merge) = 0;

 private:
  int rank_;
  int size_;
};

/// The channel of a job with one rank, or with others that are only simulated and always agree.
class SoloChannel final : public Channel {
 public:
  explicit SoloChannel(int rank = 0, int size = 1) : Channel(rank, size) {}

 private:
  std::string fold(std::string mine, const Merge& /*merge*/) override { return mine; }
};

/// A merge that keeps the message of the lowest rank that has one.
std::string first_present(std::string_view lower, std::string_view higher);

}  // namespace shardkit
