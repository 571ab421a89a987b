#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardkit/base/fail.h"

namespace shardkit::format {

/// Takes fields from the front of untrusted bytes, which must outlive it.
class FieldReader {
 public:
  /// `subject` names the bytes in the error for a read past their end.
  FieldReader(std::string_view bytes, std::string_view subject) : rest_(bytes), subject_(subject) {}

  std::string_view bytes(uint64_t size) {
    if (size > rest_.size()) fail(subject_, " is cut short");
    const std::string_view head = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return head;
  }

  /// An unsigned little-endian number of up to 8 bytes.
  uint64_t number(size_t width) {
    const std::string_view field = bytes(width);
    uint64_t value = 0;
    for (size_t i = width; i > 0; --i) value = value << 8 | static_cast<uint8_t>(field[i - 1]);
    return value;
  }

  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
  std::string_view subject_;
};

/// Appends the low `width` bytes of `value`, the least significant first.
inline void append_field(std::string& out, uint64_t value, size_t width) {
  for (size_t i = 0; i < width; ++i) out += static_cast<char>(value >> (8 * i));
}

}  // namespace shardkit::format
