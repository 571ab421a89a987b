#pragma once

// An optimizer's state dict, for both fronts. Nested, it has the layout of PyTorch's getter:
//
//   {"state": {NAME: {KEY: ...}}, "param_groups": [{KEY: ..., "params": [NAME]}]}
//
// Flattened, it has the keys "state.NAME.KEY" and "param_groups.NAME.KEY". Ranks that hold
// different parameters, as pipeline stages do, can merge these where they cannot merge groups.
//
// Nothing here looks into a tensor node, so Python passes any object of its own as one.

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardkit/format/value.h"

namespace shardkit::state {

/// The keys of a group that a load leaves alone: its members, and the choice of kernels.
inline constexpr std::array<std::string_view, 5> kKeptGroupKeys = {
    "params", "param_names", "foreach", "fused", "capturable"};

/// Any number that tells a parameter from all others, such as its address.
using ParameterId = uintptr_t;
/// A model's path in the state, and its parameters. A tied one is listed under each name.
using ModelParameters = std::pair<std::string, std::vector<std::pair<std::string, ParameterId>>>;
/// By group.
using OptimizerParameters = std::vector<std::vector<ParameterId>>;

struct ParameterNames {
  /// The groups of all the optimizers in turn. A parameter that no model has is None.
  std::vector<format::List> groups;
  /// From every name in the models to the one in `groups`, since a tied weight has several.
  format::Dict aliases;
};

/// If two of the optimizers' parameters have the same name in different models, every name begins
/// with its model's path. With no model, the names are positions.
ParameterNames name_parameters(const std::vector<ModelParameters>& models,
                               const std::vector<OptimizerParameters>& optimizers);

format::Dict flatten(const format::Dict& nested);

struct FlatKey {
  bool is_state = false;  ///< Or else an option.
  std::string name;       ///< The longest of the given names that fits; empty if none does.
  std::string key;
};

/// Nothing if `key` is about no parameter. `names` has them as its keys.
std::optional<FlatKey> split_flat_key(const format::Value& key, const format::Dict& names);

/// Which saved options and state each live group and parameter takes.
struct Assignment {
  /// For each group, without the kKeptGroupKeys. None if none of its parameters was saved.
  format::List options;
  /// By name, for the parameters that were saved. None for one that had no state.
  format::Dict states;
  /// The saved entries besides. Its "state" has those that belong to no parameter.
  format::Dict rest;
  std::vector<std::string> problems;
};

/// Whether two options whose nodes differ are equal all the same.
using SameOption = std::function<bool(const format::Value&, const format::Value&)>;

/// `saved` is nested or flattened, and keyed by name or by position. With `strict`, each live group
/// must hold just what one saved group held, or several with the same options. A saved group that
/// has only other parameters of the models is passed over, since it may be another optimizer's.
Assignment assign(format::Dict saved, const ParameterNames& names, bool strict,
                  const SameOption& same_option = {});

}  // namespace shardkit::state
