#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "shardkit/format/value.h"

/// A request is a tree of state that says what a load must fill. Unmarked, it is read so:
///
/// - A mapping asks for its own keys, all of which must be saved, and passes over others.
/// - A tensor is filled in place, and must have the saved shape.
/// - A list comes back at its saved length.
/// - A plain value, None and an empty mapping ask for whatever was saved there.
///
/// The marks below change that for what lies under them.
namespace shardkit::state::request {

inline constexpr std::string_view kAsSaved = "shardkit.as_saved";
inline constexpr std::string_view kExact = "shardkit.exact";
inline constexpr std::string_view kOptimizer = "shardkit.optimizer";
inline constexpr std::string_view kOfParameter = "shardkit.of_parameter";
inline constexpr std::string_view kByPrefix = "shardkit.by_prefix";
inline constexpr std::string_view kNothing = "shardkit.nothing";

/// Comes back with the saved keys and shapes. Its tensors are filled in place where they fit.
inline format::Value as_saved(format::Value fresh) {
  return format::Value::tagged(std::string(kAsSaved), std::move(fresh));
}

/// Undoes `as_saved`, for a model's state inside another object's.
inline format::Value exact(format::Value wanted) {
  return format::Value::tagged(std::string(kExact), std::move(wanted));
}

/// An optimizer's {"state", "param_groups"}: as saved, and it must have been saved.
inline format::Value optimizer(format::Value fresh) {
  return format::Value::tagged(std::string(kOptimizer), std::move(fresh));
}

/// An optimizer's state for one parameter: as saved, perhaps absent, and with the tensors that have
/// the parameter's shape cut as it is. With `elementwise`, all but scalars must have that shape,
/// and they take the parameter's dtype.
inline format::Value of_parameter(format::Value parameter, bool elementwise, format::Value fresh) {
  return format::Value::tagged(
      std::string(kOfParameter),
      format::Value::tuple({std::move(parameter), elementwise, std::move(fresh)}));
}

/// A flattened mapping. Saved keys that begin with a prefix and a dot come back as saved, those of
/// other parameters are passed over, and the rest follow the usual rules. `prefixes` maps each
/// prefix to an `of_parameter` mark, or to None if some saved key must have it.
inline format::Value by_prefix(format::Dict prefixes, format::Value fresh) {
  return format::Value::tagged(std::string(kByPrefix),
                               format::Value::tuple({std::move(prefixes), std::move(fresh)}));
}

/// Comes back as an empty mapping: what other ranks ask of a state that rank 0 alone holds.
inline format::Value nothing() {
  return format::Value::tagged(std::string(kNothing), {});
}

}  // namespace shardkit::state::request
