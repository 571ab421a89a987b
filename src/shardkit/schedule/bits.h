#pragma once

// Sets of flags as they travel between ranks. Bits past the end of a string are not set.

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardkit::schedule {

inline std::string union_of(std::string_view a, std::string_view b) {
  if (a.size() < b.size()) std::swap(a, b);
  std::string out(a);
  for (size_t i = 0; i < b.size(); ++i) out[i] = static_cast<char>(out[i] | b[i]);
  return out;
}

inline void set_bit(std::string& bits, size_t index) {
  if (bits.size() <= index / 8) bits.resize(index / 8 + 1);
  bits[index / 8] = static_cast<char>(bits[index / 8] | 1 << (index % 8));
}

inline bool has_bit(const std::string& bits, size_t index) {
  return index / 8 < bits.size() && (bits[index / 8] >> (index % 8) & 1) != 0;
}

inline void set_bits(std::string& bits, size_t first, const std::vector<bool>& flags) {
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i]) set_bit(bits, first + i);
  }
}

inline std::vector<bool> get_bits(const std::string& bits, size_t first, size_t count) {
  std::vector<bool> flags(count);
  for (size_t i = 0; i < count; ++i) flags[i] = has_bit(bits, first + i);
  return flags;
}

}  // namespace shardkit::schedule
