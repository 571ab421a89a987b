#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "shardkit/fsdp/shard.h"
#include "shardkit/fsdp/write.h"

namespace shardkit::fsdp {

/// The full-size tensor that modules compute with, and its memory.
///
/// The gathered memory is lent copy-on-write. So a write by any route, `.data` and custom kernels
/// included, is noticed, stays private to this rank, and can be compared with what was gathered.
class Whole {
 public:
  Whole() = default;
  Whole(const Whole&) = delete;
  Whole& operator=(const Whole&) = delete;
  ~Whole();

  /// Makes the tensor, released, unless it is as asked already.
  void make(const Shard& shard, at::ScalarType dtype, at::Device device);
  /// What a touch of the released tensor throws.
  void set_message(std::string message);

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  /// A plain, contiguous tensor over the same storage, in memory order.
  [[nodiscard]] const at::Tensor& values() const { return values_; }
  [[nodiscard]] bool is_filled() const { return state_ != State::kReleased; }

  // Neither gives up a write.
  void fill(at::DataPtr memory);
  void release();

  /// Takes in the values of `weight.data = other`, which gives the tensor other memory. Returns
  /// false if they have another shape, and are lost.
  bool follow_assignment(const Shard& shard);
  /// A transport must not change the gathered memory between a write and this call.
  bool is_written();
  /// What the program has changed since `fill`.
  [[nodiscard]] std::optional<Write> find_write();
  /// Makes the gathered values, with `write` if there is one, its values.
  void settle(const std::optional<Write>& write);

  /// Whether the gathered rows of this rank are still what its shard holds.
  [[nodiscard]] bool matches(const Shard& shard, const tensor::Split& split, int part) const;

 private:
  enum class State : uint8_t { kReleased, kFilled, kWritten };

  [[nodiscard]] at::Tensor gathered() const;
  [[nodiscard]] bool must_keep();
  /// Gives the tensor another storage, with the gathered values, and leaves the old one's memory to
  /// whoever else holds it.
  void leave_storage();
  void lend(const at::DataPtr& memory);

  State state_ = State::kReleased;
  tensor::DimOrder order_;
  at::Tensor tensor_;
  at::Tensor local_;  ///< The plain tensor inside it, or the same.
  at::Tensor values_;
  at::DataPtr gathered_;
  std::string message_;
};

}  // namespace shardkit::fsdp
