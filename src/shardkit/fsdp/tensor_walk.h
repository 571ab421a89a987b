#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <ranges>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace shardkit::fsdp {

template <typename T>
inline constexpr bool kIsVariant = false;
template <typename... Ts>
inline constexpr bool kIsVariant<std::variant<Ts...>> = true;

/// Whether an argument of this type is tensors, held by value in the standard containers.
template <typename T>
inline constexpr bool kIsCastable = std::is_same_v<T, at::Tensor>;
template <typename T>
inline constexpr bool kIsCastable<std::optional<T>> = kIsCastable<T>;
template <typename T>
inline constexpr bool kIsCastable<std::vector<T>> = kIsCastable<T>;
template <typename A, typename B>
inline constexpr bool kIsCastable<std::pair<A, B>> = kIsCastable<A> || kIsCastable<B>;
template <typename... Ts>
inline constexpr bool kIsCastable<std::tuple<Ts...>> = (kIsCastable<Ts> || ...);

/// Calls `visit` on each tensor in `value`: through tuples, pairs, ranges, optionals, variants and
/// types with a member `tensors()`. Returns false if it met something that it cannot look into.
template <typename T, typename Visit>
bool walk_tensors(T&& value, const Visit& visit) {
  using Plain = std::remove_cvref_t<T>;
  const auto walk = [&](auto&& inner) { return walk_tensors(inner, visit); };
  if constexpr (std::is_same_v<Plain, at::Tensor>) {
    visit(value);
    return true;
  } else if constexpr (std::is_arithmetic_v<Plain> || std::is_enum_v<Plain> ||
                       std::is_empty_v<Plain> || std::is_convertible_v<Plain, std::string_view>) {
    return true;
  } else if constexpr (requires { value.tensors(); }) {
    return walk(value.tensors());
  } else if constexpr (std::ranges::range<Plain>) {
    bool seen_all = true;
    for (auto&& item : value) seen_all &= walk(item);
    return seen_all;
  } else if constexpr (requires { std::tuple_size<Plain>::value; }) {
    return std::apply(
        [&](auto&... items) { return (static_cast<int>(walk(items)) & ... & 1) != 0; }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    return !value.has_value() || walk(*value);
  } else if constexpr (kIsVariant<Plain>) {
    return std::visit(walk, value);
  } else {
    return false;
  }
}

/// Replaces the floating-point tensors in `value` that can be replaced.
template <typename T>
void cast_floating(T& value, at::ScalarType dtype) {
  walk_tensors(value, [&]<typename Tensor>(Tensor& tensor) {
    if constexpr (!std::is_const_v<Tensor>) {
      if (tensor.defined() && tensor.is_floating_point()) tensor = tensor.to(dtype);
    }
  });
}

}  // namespace shardkit::fsdp
