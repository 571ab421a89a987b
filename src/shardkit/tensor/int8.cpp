#include "shardkit/tensor/int8.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/memory.h"

// The loader picks the widest that the processor has.
#ifdef __x86_64__
#define SHARDKIT_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define SHARDKIT_WIDE_VECTORS
#endif

namespace shardkit::tensor {
namespace {

constexpr float kLargestCode = 127;
constexpr float kSmallestScale = std::numeric_limits<float>::min();

struct Int8Block {
  float scale;
  std::array<int8_t, kInt8Block> codes;
};
static_assert(sizeof(Int8Block) == kInt8BlockBytes);

using Floats = std::array<float, kInt8Block>;

SHARDKIT_WIDE_VECTORS void encode_block(const float* __restrict values, Int8Block* __restrict block,
                                        std::optional<uint32_t> seed) {
  int32_t largest = 0;  // As bits, in which a NaN is larger than all else.
  for (int i = 0; i < kInt8Block; ++i) {
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  }
  block->scale = std::max(std::bit_cast<float>(largest) / kLargestCode, kSmallestScale);
  if (!std::isfinite(block->scale)) return block->codes.fill(0);
  const float inverse = 1 / block->scale;
  // With 128 added, truncation rounds down. A float then has 16 bits for the fraction.
  if (!seed) {
    for (int i = 0; i < kInt8Block; ++i) {
      block->codes[i] =
          static_cast<int8_t>(static_cast<int32_t>(values[i] * inverse + 128.5F) - 128);
    }
    return;
  }
  for (uint32_t i = 0, state = *seed; i < kInt8Block; ++i, state += 0x9e3779b9U) {
    const auto bits = static_cast<int32_t>((state ^ state >> 15) * 0x85ebca6bU >> 17);
    const float dither = static_cast<float>(bits) * 0x1p-15F + (128 + 0x1p-16F);
    const int32_t code = static_cast<int32_t>(values[i] * inverse + dither) - 128;
    block->codes[i] = static_cast<int8_t>(std::min(std::max(code, -127), 127));
  }
}

SHARDKIT_WIDE_VECTORS void decode_block(const Int8Block* __restrict block,
                                        float* __restrict values) {
  for (int i = 0; i < kInt8Block; ++i)
    values[i] = static_cast<float>(block->codes[i]) * block->scale;
}

/// `sum` may be `values`.
SHARDKIT_WIDE_VECTORS void add_block(const Int8Block* __restrict block, const float* values,
                                     float* sum, int64_t size) {
  for (int64_t i = 0; i < size; ++i)
    sum[i] = values[i] + static_cast<float>(block->codes[i]) * block->scale;
}

template <typename T>
void encode_row(const T* values, int64_t count, Int8Block* block, std::optional<uint32_t> seed) {
  Floats floats;
  for (int64_t at = 0; at < count; at += kInt8Block, ++block) {
    const int64_t size = std::min(kInt8Block, count - at);
    const float* source = floats.data();
    if constexpr (std::same_as<T, float>) source = size == kInt8Block ? values + at : source;
    if (source == floats.data())
      std::fill(std::copy_n(values + at, size, floats.begin()), floats.end(), 0);
    if (seed) *seed = *seed * 1664525U + 1013904223U;
    encode_block(source, block, seed);
  }
}

template <typename T>
void decode_row(const Int8Block* block, T* values, int64_t count) {
  Floats floats;
  for (int64_t at = 0; at < count; at += kInt8Block, ++block) {
    const int64_t size = std::min(kInt8Block, count - at);
    float* target = floats.data();
    if constexpr (std::same_as<T, float>) target = size == kInt8Block ? values + at : target;
    decode_block(block, target);
    if (target == floats.data()) std::copy_n(floats.begin(), size, values + at);
  }
}

template <typename Visit>
void with_float_type(at::ScalarType dtype, const Visit& visit) {
  if (dtype == at::kFloat) return visit(float{});
  if (dtype == at::kBFloat16) return visit(at::BFloat16{});
  if (dtype == at::kHalf) return visit(at::Half{});
  fail(type_name(dtype), " cannot be compressed");
}

const Int8Block* blocks_in(const at::Tensor& wire, int64_t row) {
  return reinterpret_cast<const Int8Block*>(wire.const_data_ptr<uint8_t>() + row * wire.stride(0));
}

// On an accelerator: views of [rows, blocks, 1] and [rows, blocks, 256].

at::Tensor scales_in(const at::Tensor& wire, int64_t count) {
  return reinterpret(wire, at::kFloat, {wire.size(0), int8_blocks(count), 1},
                     {wire.stride(0) / 4, kInt8BlockBytes / 4, 1}, 0);
}

at::Tensor codes_in(const at::Tensor& wire, int64_t count) {
  return reinterpret(wire, at::kChar, {wire.size(0), int8_blocks(count), kInt8Block},
                     {wire.stride(0), kInt8BlockBytes, 1}, sizeof(float));
}

/// Multiples of an irrational number, from a random start. Each fraction is uniform.
at::Tensor fractions(int64_t count, double start, double step, at::Device device) {
  return at::arange(count, at::dtype(at::kDouble).device(device))
      .mul_(step)
      .add_(start)
      .frac_()
      .to(at::kFloat);
}

void encode_on_device(const at::Tensor& values, const at::Tensor& wire,
                      std::optional<uint32_t> seed) {
  const int64_t rows = values.size(0);
  const int64_t count = values.size(1);
  const int64_t blocks = int8_blocks(count);
  const at::Tensor x =
      at::zeros({rows, blocks, kInt8Block}, at::dtype(at::kFloat).device(wire.device()));
  x.view({rows, -1}).narrow(1, 0, count).copy_(values, /*non_blocking=*/true);
  const at::Tensor scales = at::linalg_vector_norm(x, INFINITY, 2, /*keepdim=*/true)
                                .div_(kLargestCode)
                                .clamp_min_(kSmallestScale);
  x.div_(scales);
  if (seed) {
    const at::Tensor starts =
        fractions(rows * blocks, *seed * 0x1p-32, std::numbers::phi, x.device());
    x.add_(
        (starts.view({rows, blocks, 1}) + fractions(kInt8Block, 0, std::numbers::sqrt2, x.device()))
            .frac_());
  }
  codes_in(wire, count)
      .copy_((seed ? x.floor_() : x.round_()).nan_to_num_().clamp_(-kLargestCode, kLargestCode));
  scales_in(wire, count).copy_(scales);
}

void decode_on_device(const at::Tensor& wire, const at::Tensor& values) {
  const int64_t count = values.size(1);
  const auto decode = [&](int64_t first, int64_t blocks, int64_t size) {
    if (blocks == 0 || size == 0) return;
    at::Tensor out =
        values.narrow(1, first * kInt8Block, blocks * size).unflatten(1, {blocks, size});
    at::mul_out(out, codes_in(wire, count).narrow(1, first, blocks).narrow(2, 0, size),
                scales_in(wire, count).narrow(1, first, blocks));
  };
  decode(0, count / kInt8Block, kInt8Block);
  decode(count / kInt8Block, 1, count % kInt8Block);
}

}  // namespace

uint32_t RoundingSeeds::next() {
  ++count_;
  return static_cast<uint32_t>(checksum(&count_, sizeof(count_)));
}

void encode_int8(const at::Tensor& values, const at::Tensor& wire, std::optional<uint32_t> seed) {
  if (values.numel() == 0) return;
  if (!wire.is_cpu()) return encode_on_device(values, wire, seed);
  with_float_type(values.scalar_type(), [&]<typename T>(T) {
    for (int64_t row = 0; row < values.size(0); ++row) {
      encode_row(
          values.const_data_ptr<T>() + row * values.stride(0), values.size(1),
          reinterpret_cast<Int8Block*>(wire.mutable_data_ptr<uint8_t>() + row * wire.stride(0)),
          seed);
      if (seed) *seed += 0x9e3779b9U;
    }
  });
}

void decode_int8(const at::Tensor& wire, const at::Tensor& values) {
  if (!wire.is_cpu()) return decode_on_device(wire, values);
  with_float_type(values.scalar_type(), [&]<typename T>(T) {
    for (int64_t row = 0; row < values.size(0); ++row) {
      decode_row(blocks_in(wire, row), values.mutable_data_ptr<T>() + row * values.stride(0),
                 values.size(1));
    }
  });
}

void sum_int8(const at::Tensor& first, const at::Tensor& wire, const at::Tensor& sum) {
  const int64_t count = sum.numel();
  if (!wire.is_cpu()) {
    const at::Tensor terms = at::empty({wire.size(0), count}, sum.options());
    decode_on_device(wire, terms);
    at::Tensor out = sum;
    at::sum_out(out, terms, 0).add_(first);
    return;
  }
  std::vector<const Int8Block*> rows;
  for (int64_t row = 0; row < wire.size(0); ++row) rows.push_back(blocks_in(wire, row));
  const auto* own = first.const_data_ptr<float>();
  auto* out = sum.mutable_data_ptr<float>();
  if (rows.empty()) std::copy_n(own, count, out);
  for (int64_t at = 0; at < count; at += kInt8Block) {
    const float* so_far = own + at;
    for (const Int8Block*& block : rows) {
      add_block(block++, std::exchange(so_far, out + at), out + at,
                std::min(kInt8Block, count - at));
    }
  }
}

void round_to_int8(const at::Tensor& values, std::optional<uint32_t> seed) {
  const at::Tensor row = values.view({1, values.numel()});
  const at::Tensor wire = at::empty({1, int8_bytes(row.numel())}, row.options().dtype(at::kByte));
  encode_int8(row, wire, seed);
  decode_int8(wire, row);
}

}  // namespace shardkit::tensor
