#pragma once

// Floating-point values as blocks of 256 int8 codes, each block after its float32 scale. A block
// that has an infinity or a NaN decodes to NaNs.
//
// `values` is [rows, count] with contiguous rows, in float32, bfloat16 or float16. `wire` is
// [rows, int8_bytes(count) or more] bytes, aligned to 4. Each row is cut into blocks by itself.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace shardkit::tensor {

constexpr int64_t kInt8Block = 256;
constexpr int64_t kInt8BlockBytes = kInt8Block + sizeof(float);

constexpr int64_t int8_blocks(int64_t count) {
  return (count + kInt8Block - 1) / kInt8Block;
}
constexpr int64_t int8_bytes(int64_t count) {
  return int8_blocks(count) * kInt8BlockBytes;
}

/// Seeds for stochastic rounding, which differ by rank and by call. No generator of torch's is
/// used.
class RoundingSeeds {
 public:
  explicit RoundingSeeds(int rank) : count_(static_cast<uint64_t>(rank) << 40) {}
  uint32_t next();

 private:
  uint64_t count_;
};

/// Rounds to the nearest code; with a seed, up or down at random, so that the error's mean is zero.
void encode_int8(const at::Tensor& values, const at::Tensor& wire,
                 std::optional<uint32_t> seed = {});
/// It allocates nothing.
void decode_int8(const at::Tensor& wire, const at::Tensor& values);
/// sum = first + all rows of `wire`. The other two are flat and float32.
void sum_int8(const at::Tensor& first, const at::Tensor& wire, const at::Tensor& sum);
/// Encodes and decodes a contiguous tensor in place, as one row.
void round_to_int8(const at::Tensor& values, std::optional<uint32_t> seed = {});

}  // namespace shardkit::tensor
