#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "shardkit/comm/shm_channel.h"

namespace shardkit::comm {

/// Carries gradients between the ranks of a host. Each ordered pair of ranks has a lane: a ring of
/// bytes with one writer and one reader. A rank writes each peer the rows that the peer owns, and
/// sums its own rows once all lanes have them. Its size does not depend on the model: what is
/// larger streams through, and what is smaller lets a rank run ahead of a slower one.
class ShmRing {
 public:
  /// One parameter's gradient. All ranks submit the same sizes in the same order.
  struct Transfer {
    struct Row {
      int64_t offset = 0;  ///< In bytes, within `source`.
      int64_t bytes = 0;
    };

    at::Tensor source;  ///< Contiguous, in `dtype`. Undefined stands for zeros.
    at::ScalarType dtype = at::kFloat;
    std::vector<Row> rows;  ///< What each rank is to get.
    at::Tensor target;      ///< If undefined, the sum is dropped.
    bool accumulate = false;
    double scale = 1;
  };

  /// Every rank must call it.
  explicit ShmRing(std::shared_ptr<ShmChannel> channel);

  /// Returns once the peers' rows are in their lanes. Own rows are summed as they become ready.
  void submit(std::vector<Transfer> transfers);
  /// Returns once all that was submitted has been summed.
  void drain();
  void forget_targets();

 private:
  /// Bytes that have passed since the start.
  struct Counters {
    alignas(64) std::atomic<int64_t> written;
    alignas(64) std::atomic<int64_t> read;
  };

  /// How far a peer's rows of one submission have been written.
  struct Cursor {
    size_t transfer = 0;
    int64_t done = 0;
  };

  [[nodiscard]] Counters& counters(int from, int to) const;
  [[nodiscard]] std::byte* lane(int from, int to) const;
  [[nodiscard]] int64_t room_for(int to) const;
  [[nodiscard]] int64_t arrived_from(int from) const;
  [[nodiscard]] int64_t arrived_from_all() const;

  /// Each moves one piece, if it can.
  bool write_piece(int to, const std::vector<Transfer>& transfers, Cursor& cursor);
  bool sum_piece();
  /// Sums what has arrived, and waits for more until at most `bytes_left` are outstanding.
  void sum_until(int64_t bytes_left);

  std::shared_ptr<ShmChannel> channel_;
  int64_t lane_bytes_;
  std::shared_ptr<std::byte> memory_;
  std::deque<Transfer> unsummed_;
  int64_t front_done_ = 0;  ///< Bytes of the first of them that have been summed.
  int64_t read_ = 0;        ///< The same in all incoming lanes.
  int64_t expected_ = 0;    ///< What `read_` will be when all that was submitted is summed.
  std::vector<const std::byte*> sources_;
};

}  // namespace shardkit::comm
