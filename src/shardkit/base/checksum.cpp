#include "shardkit/base/checksum.h"

#include "shardkit/base/checksum_kernel.h"

namespace shardkit {
namespace {

using ChecksumKernel = uint64_t (*)(const void*, size_t);

ChecksumKernel widest_checksum_kernel() {
#ifdef SHARDKIT_X86_KERNELS
  if (__builtin_cpu_supports("avx512f")) return checksum_avx512;
  if (__builtin_cpu_supports("avx2")) return checksum_avx2;
#endif
  return checksum_baseline;
}

constexpr std::string_view kHexDigits = "0123456789abcdef";

}  // namespace

uint64_t checksum(const void* data, size_t size) {
  static const ChecksumKernel kernel = widest_checksum_kernel();
  return kernel(data, size);
}

std::string to_hex(uint64_t number) {
  std::string digits(16, '0');
  for (size_t i = digits.size(); i-- > 0; number /= 16) digits[i] = kHexDigits[number % 16];
  return digits;
}

std::optional<uint64_t> from_hex(std::string_view digits) {
  if (digits.size() != 16) return std::nullopt;
  uint64_t number = 0;
  for (const char c : digits) {
    const size_t digit = kHexDigits.find(c);
    if (digit == std::string_view::npos) return std::nullopt;
    number = (number * 16) + digit;
  }
  return number;
}

}  // namespace shardkit
