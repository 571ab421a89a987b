#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkit {

// checksum_kernel.cpp, compiled once for each instruction set. The last two exist on x86-64 only.
uint64_t checksum_baseline(const void* data, size_t size);
uint64_t checksum_avx2(const void* data, size_t size);
uint64_t checksum_avx512(const void* data, size_t size);

}  // namespace shardkit
