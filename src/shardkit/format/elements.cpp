#include "shardkit/format/elements.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "shardkit/base/fail.h"

namespace shardkit::format {
namespace {

constexpr float kFloatNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kFloatInfinity = std::numeric_limits<float>::infinity();
constexpr uint32_t kFloatInfinityBits = 0x7f800000;

/// A small float's value if it is finite: a sign bit, then the exponent, then the mantissa.
template <int kExponentBits, int kMantissaBits, int kBias>
float finite_small_float(uint32_t bits) {
  constexpr int kSignBit = kExponentBits + kMantissaBits;
  constexpr auto kRebias = std::bit_cast<float>(uint32_t{127 + 127 - kBias} << 23);
  constexpr auto kSmallest = std::bit_cast<float>(uint32_t{128 - kBias - kMantissaBits} << 23);
  const uint32_t rest = bits & ((1U << kSignBit) - 1);
  // Not by way of a subnormal float, which a process that flushes those to zero would lose.
  const float magnitude = rest >> kMantissaBits == 0
                              ? static_cast<float>(rest) * kSmallest
                              : std::bit_cast<float>(rest << (23 - kMantissaBits)) * kRebias;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) | (bits >> kSignBit << 31));
}

float half_to_float(uint16_t bits) {
  const int rest = bits & 0x7fff;
  if (rest < 0x7c00) return finite_small_float<5, 10, 15>(bits);
  if (rest > 0x7c00) return kFloatNan;
  return rest == bits ? kFloatInfinity : -kFloatInfinity;
}

float bfloat_to_float(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

float float8_to_float(DType dtype, uint8_t bits) {
  switch (dtype) {
    case DType::kFloat8E4M3Fn:
      return (bits & 0x7f) == 0x7f ? kFloatNan : finite_small_float<4, 3, 7>(bits);
    case DType::kFloat8E4M3Fnuz:
      return bits == 0x80 ? kFloatNan : finite_small_float<4, 3, 8>(bits);
    case DType::kFloat8E5M2Fnuz:
      return bits == 0x80 ? kFloatNan : finite_small_float<5, 2, 16>(bits);
    case DType::kFloat8E5M2:
      return half_to_float(bits << 8);
    default:
      return bits == 0xff ? kFloatNan : std::ldexp(1.0F, bits - 127);
  }
}

/// Drops the low `count` bits, rounding to the nearest and ties to even.
uint32_t round_off_bits(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

uint16_t float_to_bfloat(float number) {
  return std::isnan(number) ? 0x7fc0 : round_off_bits(std::bit_cast<uint32_t>(number), 16);
}

uint16_t float_to_half(float number) {
  constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  const uint32_t sign = (std::bit_cast<uint32_t>(number) >> 16) & 0x8000;
  const uint32_t rest = std::bit_cast<uint32_t>(number) & 0x7fffffff;
  if (rest > kFloatInfinityBits) return sign | 0x7e00;
  if (rest >= kSmallestNormal) {
    return sign | std::min<uint32_t>(round_off_bits(rest - ((127 - 15) << 23), 13), 0x7c00);
  }
  // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
  return sign | (std::bit_cast<uint32_t>(std::abs(number) + 0.5F) - std::bit_cast<uint32_t>(0.5F));
}

template <typename Stored, typename Real, typename Decode>
void widen_each(const std::byte* elements, int64_t count, Real* numbers, const Decode& decode) {
  for (int64_t i = 0; i < count; ++i) {
    Stored stored;
    std::memcpy(&stored, elements + i * sizeof stored, sizeof stored);
    numbers[i] = static_cast<Real>(decode(stored));
  }
}

/// Counts the finite numbers whose encoding, less its sign, is `infinity`.
template <typename Bits, typename Encode>
int64_t narrow_each(const double* numbers, int64_t count, std::byte* target, Bits infinity,
                    const Encode& encode) {
  int64_t overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    // torch, too, takes a double to 16 bits by way of a float.
    const Bits bits = encode(static_cast<float>(numbers[i]));
    std::memcpy(target + i * sizeof bits, &bits, sizeof bits);
    if ((bits & (std::numeric_limits<Bits>::max() >> 1)) == infinity && std::isfinite(numbers[i])) {
      ++overflows;
    }
  }
  return overflows;
}

int64_t narrow_numbers(const double* numbers, int64_t count, DType to, std::byte* target) {
  switch (to) {
    case DType::kFloat16:
      return narrow_each<uint16_t>(numbers, count, target, 0x7c00,
                                   [](float x) { return float_to_half(x); });
    case DType::kBFloat16:
      return narrow_each<uint16_t>(numbers, count, target, 0x7f80,
                                   [](float x) { return float_to_bfloat(x); });
    case DType::kFloat32:
      return narrow_each(numbers, count, target, kFloatInfinityBits,
                         [](float x) { return std::bit_cast<uint32_t>(x); });
    default:
      std::memcpy(target, numbers, count * sizeof(double));
      return 0;
  }
}

}  // namespace

int64_t numbers_per_element(DType dtype) {
  return is_complex(dtype) || dtype == DType::kFloat4E2M1FnX2 ? 2 : 1;
}

template <typename Real>
void widen_elements(DType dtype, const std::byte* elements, int64_t count, Real* numbers) {
  const auto same = [](auto number) { return number; };
  const int64_t n = count * numbers_per_element(dtype);
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return widen_each<uint8_t>(elements, n, numbers, same);
    case DType::kInt8:
      return widen_each<int8_t>(elements, n, numbers, same);
    case DType::kUInt16:
      return widen_each<uint16_t>(elements, n, numbers, same);
    case DType::kInt16:
      return widen_each<int16_t>(elements, n, numbers, same);
    case DType::kUInt32:
      return widen_each<uint32_t>(elements, n, numbers, same);
    case DType::kInt32:
      return widen_each<int32_t>(elements, n, numbers, same);
    case DType::kUInt64:
      return widen_each<uint64_t>(elements, n, numbers, same);
    case DType::kInt64:
      return widen_each<int64_t>(elements, n, numbers, same);
    case DType::kFloat32:
    case DType::kComplex64:
      return widen_each<float>(elements, n, numbers, same);
    case DType::kFloat64:
    case DType::kComplex128:
      return widen_each<double>(elements, n, numbers, same);
    case DType::kFloat16:
    case DType::kComplex32:
      return widen_each<uint16_t>(elements, n, numbers,
                                  [](uint16_t x) { return half_to_float(x); });
    case DType::kBFloat16:
      return widen_each<uint16_t>(elements, n, numbers,
                                  [](uint16_t x) { return bfloat_to_float(x); });
    case DType::kFloat8E4M3Fn:
    case DType::kFloat8E4M3Fnuz:
    case DType::kFloat8E5M2:
    case DType::kFloat8E5M2Fnuz:
    case DType::kFloat8E8M0Fnu:
      return widen_each<uint8_t>(elements, n, numbers,
                                 [=](uint8_t x) { return float8_to_float(dtype, x); });
    case DType::kFloat4E2M1FnX2:
      for (int64_t i = 0; i < n; ++i) {
        const auto pair = std::to_integer<uint32_t>(elements[i / 2]);
        numbers[i] = finite_small_float<2, 1, 1>(i % 2 == 0 ? pair % 16 : pair / 16);
      }
  }
}

template void widen_elements(DType, const std::byte*, int64_t, double*);
template void widen_elements(DType, const std::byte*, int64_t, long double*);

bool is_cast_target(DType dtype) {
  return is_floating(dtype) && dtype_size(dtype) > 1;
}

int64_t cast_elements(DType from, const std::byte* source, DType to, std::byte* target,
                      int64_t count) {
  if (!is_floating(from) || numbers_per_element(from) != 1 || !is_cast_target(to)) {
    fail("cannot convert ", dtype_name(from), " to ", dtype_name(to));
  }
  std::array<double, 1024> numbers{};
  int64_t overflows = 0;
  for (int64_t at = 0; at < count; at += std::ssize(numbers)) {
    const int64_t step = std::min(count - at, std::ssize(numbers));
    widen_elements(from, source + at * dtype_size(from), step, numbers.data());
    overflows += narrow_numbers(numbers.data(), step, to, target + at * dtype_size(to));
  }
  return overflows;
}

}  // namespace shardkit::format
