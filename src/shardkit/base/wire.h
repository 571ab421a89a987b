#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "shardkit/base/fail.h"

namespace shardkit {

/// Builds a message for another rank of the same job. Not a storage format: byte order is native.
class WireWriter {
 public:
  template <typename T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  WireWriter& put(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  WireWriter& put_bytes(std::string_view bytes) {
    put<uint64_t>(bytes.size());
    bytes_.append(bytes);
    return *this;
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Reads what a WireWriter wrote, in the same order. The message must outlive it.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <typename T>
  T get() {
    T value{};
    std::memcpy(&value, next(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view get_bytes() { return next(get<uint64_t>()); }

  [[nodiscard]] bool done() const { return rest_.empty(); }

 private:
  std::string_view next(size_t size) {
    if (size > rest_.size()) fail("a message from another rank is cut short");
    const std::string_view head = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return head;
  }

  std::string_view rest_;
};

}  // namespace shardkit
