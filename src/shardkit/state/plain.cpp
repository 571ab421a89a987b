#include "shardkit/state/plain.h"

#include <charconv>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"

namespace shardkit::state::plain {

Value from_unsigned(uint64_t number) {
  if (std::in_range<int64_t>(number)) return static_cast<int64_t>(number);
  return Value::integer_from_hex(to_hex(number));
}

std::optional<uint64_t> to_unsigned(const Value& node) {
  if (node.is(Value::Kind::kInt) && node.as_int() >= 0) return node.as_int();
  if (!node.is(Value::Kind::kBigInt)) return std::nullopt;
  const std::string& digits = node.as_hex();
  uint64_t number = 0;
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

void refuse(const Value& node, const std::string& path, std::string_view expected) {
  fail(quote(path), " was saved as ", format::to_string(node), " but is ", expected, " here");
}

void refuse_tensors(const Value& node, const std::string& path) {
  format::for_each_tensor(node,
                          [&](const auto&...) { refuse(node, path, "a value with no tensor"); });
}

std::string path_below(const std::string& path, const Value& key) {
  return format::child_path(path, key);
}

}  // namespace shardkit::state::plain
