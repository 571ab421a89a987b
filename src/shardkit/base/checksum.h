#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkit {

/// 64-bit XXH3 with seed 0, on the widest vector unit that this CPU has.
uint64_t checksum(const void* data, size_t size);

inline uint64_t checksum(std::string_view bytes) {
  return checksum(bytes.data(), bytes.size());
}

/// Exactly 16 lower-case hexadecimal digits.
std::string to_hex(uint64_t number);
std::optional<uint64_t> from_hex(std::string_view digits);

}  // namespace shardkit
