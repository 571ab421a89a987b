#include "shardkit/base/checksum.h"

#include <iomanip>

#include "shardkit/base/checksum_kernel.h"
#include "shardkit/base/fail.h"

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

}  // namespace

uint64_t checksum(const void* data, size_t size) {
  static const ChecksumKernel kernel = widest_checksum_kernel();
  return kernel(data, size);
}

std::string to_hex(uint64_t number) {
  return concat(std::hex, std::setfill('0'), std::setw(16), number);
}

std::optional<uint64_t> from_hex(std::string_view digits) {
  if (digits.size() != 16 || digits.find_first_not_of("0123456789abcdef") != std::string::npos)
    return std::nullopt;
  return std::stoull(std::string(digits), nullptr, 16);
}

}  // namespace shardkit
