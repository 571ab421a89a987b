#include "shardkit/format/python_str.h"

#include <algorithm>

namespace shardkit::format {
namespace {

std::optional<std::string> python_repr(const Value& value) {
  using enum Value::Kind;
  if (value.is(kNone) || value.is(kBool) || value.is(kInt) || value.is(kFloat))
    return to_string(value);
  if (value.is(kString)) {
    const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '\'' && c != '\\'; };
    if (!std::ranges::all_of(value.as_string(), is_plain)) return std::nullopt;
    return "'" + value.as_string() + "'";
  }
  if (!value.is(kTuple)) return std::nullopt;
  std::string text = "(";
  for (const Value& item : value.items()) {
    const std::optional<std::string> part = python_repr(item);
    if (!part) return std::nullopt;
    text.append(text.size() > 1 ? ", " : "").append(*part);
  }
  return text + (value.items().size() == 1 ? ",)" : ")");
}

}  // namespace

std::optional<std::string> python_str(const Value& value) {
  return value.is(Value::Kind::kString) ? value.as_string() : python_repr(value);
}

}  // namespace shardkit::format
