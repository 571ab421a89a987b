#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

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

  /// For items that have no padding.
  template <typename T>
    requires std::has_unique_object_representations_v<T>
  WireWriter& put(const std::vector<T>& items) {
    return put_bytes({reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)});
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

  template <typename T = int64_t>
  std::vector<T> get_list() {
    const std::string_view bytes = get_bytes();
    std::vector<T> items(bytes.size() / sizeof(T));
    bytes.copy(reinterpret_cast<char*>(items.data()), items.size() * sizeof(T));
    return items;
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
