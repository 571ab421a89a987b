#pragma once

// C++ values as nodes of a state tree, and back. It serves the templates of State, and is not part
// of the interface.

#include <concepts>
#include <functional>
#include <limits>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "shardkit/state/state_dict.h"

namespace shardkit::state::plain {

template <typename T>
concept Mapping = std::ranges::range<T> && requires { typename T::mapped_type; };
template <typename T>
concept Sequence =
    std::ranges::range<T> && !Mapping<T> && !std::same_as<T, std::string> &&
    requires(T items, typename T::value_type item) { items.insert(items.end(), item); };
template <typename T>
concept Tuple = requires { std::tuple_size<T>::value; };
template <typename T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

/// Numbers, strings, tensors, and standard containers of them to any depth.
template <typename T>
concept Plain = std::is_arithmetic_v<T> || std::same_as<T, std::string> || std::same_as<T, Value> ||
                std::same_as<T, at::Tensor> || Mapping<T> || Sequence<T> || Tuple<T> || Optional<T>;

Value from_unsigned(uint64_t number);
/// Nothing if `node` is not an integer from 0 to 2^64 - 1.
std::optional<uint64_t> to_unsigned(const Value& node);
[[noreturn]] void refuse(const Value& node, const std::string& path, std::string_view expected);
void refuse_tensors(const Value& node, const std::string& path);
std::string path_below(const std::string& path, const Value& key);

template <Plain T>
Value encode(const T& value, StateDict& out) {
  if constexpr (std::same_as<T, bool> || std::same_as<T, std::string> || std::same_as<T, Value>) {
    return value;
  } else if constexpr (std::floating_point<T>) {
    return static_cast<double>(value);
  } else if constexpr (std::signed_integral<T>) {
    return static_cast<int64_t>(value);
  } else if constexpr (std::unsigned_integral<T>) {
    return from_unsigned(value);
  } else if constexpr (std::same_as<T, at::Tensor>) {
    return value.defined() ? out.add(LocalTensor::of(value)) : Value();
  } else if constexpr (Optional<T>) {
    return value ? encode(*value, out) : Value();
  } else if constexpr (Mapping<T>) {
    Dict entries;
    for (const auto& [key, item] : value) entries.set(encode(key, out), encode(item, out));
    return entries;
  } else if constexpr (Tuple<T>) {
    return std::apply([&](const auto&... items) { return Value::tuple({encode(items, out)...}); },
                      value);
  } else {
    format::List items;
    for (const typename T::value_type& item : value) items.push_back(encode(item, out));
    return requires { typename T::key_type; } ? Value::set(std::move(items))
                                              : Value::list(std::move(items));
  }
}

template <std::integral T>
T decode_integer(const Value& node, const std::string& path) {
  using Limits = std::numeric_limits<T>;
  if constexpr (Limits::is_signed) {
    if (node.is(Value::Kind::kInt) && node.as_int() >= Limits::min() &&
        node.as_int() <= Limits::max()) {
      return static_cast<T>(node.as_int());
    }
  } else if (const auto number = to_unsigned(node); number && *number <= Limits::max()) {
    return static_cast<T>(*number);
  }
  refuse(
      node, path,
      "an integer from " + std::to_string(Limits::min()) + " to " + std::to_string(Limits::max()));
}

/// Throws, naming `path`, if a T cannot hold the node.
template <Plain T>
T decode(const Value& node, const StateDict& in, const std::string& path) {
  using enum Value::Kind;
  const auto expect = [&](bool fits, std::string_view expected) {
    if (!fits) refuse(node, path, expected);
  };
  T result{};
  if constexpr (std::same_as<T, Value>) {
    refuse_tensors(node, path);
    result = node;
  } else if constexpr (std::same_as<T, bool>) {
    expect(node.is(kBool), "a bool");
    result = node.as_bool();
  } else if constexpr (std::integral<T>) {
    result = decode_integer<T>(node, path);
  } else if constexpr (std::floating_point<T>) {
    expect(node.is(kFloat) || node.is(kInt), "a number");
    result = node.is(kInt) ? static_cast<T>(node.as_int()) : static_cast<T>(node.as_float());
  } else if constexpr (std::same_as<T, std::string>) {
    expect(node.is(kString) || node.is(kBytes), "a string");
    result = node.is(kString) ? node.as_string() : node.as_bytes();
  } else if constexpr (std::same_as<T, at::Tensor>) {
    expect(node.is(kTensor) || node.is(kNone), "a tensor");
    if (node.is(kTensor)) result = in.leaf(node).local;
  } else if constexpr (Optional<T>) {
    if (!node.is(kNone)) result = decode<typename T::value_type>(node, in, path);
  } else if constexpr (Mapping<T>) {
    expect(node.is(kDict), "a mapping");
    for (const auto& [key, item] : node.as_dict()) {
      const std::string below = path_below(path, key);
      result.emplace(decode<typename T::key_type>(key, in, below),
                     decode<typename T::mapped_type>(item, in, below));
    }
  } else if constexpr (Tuple<T>) {
    expect(node.has_items() && node.items().size() == std::tuple_size_v<T>,
           "a tuple of " + std::to_string(std::tuple_size_v<T>));
    int64_t at = 0;
    const auto next = [&]<typename Item>(Item& item) {
      item = decode<Item>(node.items()[at], in, path_below(path, at));
      ++at;
    };
    std::apply([&](auto&... items) { (next(items), ...); }, result);
  } else {
    expect(node.has_items(), "a list");
    int64_t at = 0;
    for (const Value& item : node.items()) {
      result.insert(result.end(), decode<typename T::value_type>(item, in, path_below(path, at++)));
    }
  }
  return result;
}

/// A value of any Plain type.
struct Access {
  std::function<Value(StateDict& out)> encode;
  /// Checks a loaded node, and returns what assigns it. A constant or a temporary has none.
  std::function<std::function<void()>(const Value& node, const StateDict& in,
                                      const std::string& path)>
      decode;
};

/// Copies a temporary, and refers to anything else.
template <typename T>
Access access(T&& value) {
  if constexpr (std::is_lvalue_reference_v<T> && !std::is_const_v<std::remove_reference_t<T>>) {
    return {[&value](StateDict& out) { return encode(value, out); },
            [&value](const Value& node, const StateDict& in, const std::string& path) {
              return [&value, loaded = decode<std::remove_reference_t<T>>(node, in, path)] {
                value = loaded;
              };
            }};
  } else if constexpr (std::is_lvalue_reference_v<T>) {
    return {[&value](StateDict& out) { return encode(value, out); }, nullptr};
  } else {
    return {[copy = std::forward<T>(value)](StateDict& out) { return encode(copy, out); }, nullptr};
  }
}

}  // namespace shardkit::state::plain
