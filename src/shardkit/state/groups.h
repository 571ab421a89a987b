#pragma once

// Which of a saved optimizer's groups and parameters belong to which of a live one's. Both fronts
// follow these rules.

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/format/value.h"

namespace shardkit::state {

/// The keys of a group that a load leaves alone: its members, and the choice of kernels.
inline constexpr std::array<std::string_view, 5> kKeptGroupKeys = {
    "params", "param_names", "foreach", "fused", "capturable"};

inline bool is_restored_option(const format::Value& key) {
  return !key.is(format::Value::Kind::kString) ||
         std::ranges::count(kKeptGroupKeys, key.as_string()) == 0;
}

struct Groups {
  /// The names of each group's parameters, or with no model their positions.
  std::vector<format::List> live;
  /// Names, or the positions that PyTorch's `optimizer.state_dict()` has.
  std::vector<format::List> saved;
  /// From every name in the models to the first of that parameter's, since a tied one has several.
  format::Dict aliases;
  /// Of two saved groups.
  std::function<bool(size_t, size_t)> have_same_options;
};

struct GroupMatch {
  struct Group {
    std::optional<size_t> options;  ///< The saved group that it takes them from.
    format::List keys;              ///< What each parameter was saved as; None if it was not.
  };

  std::vector<Group> groups;  ///< One for each live group, unless there is a problem.
  std::vector<std::string> problems;
};

/// With `strict`, each live group must hold just what one saved group held, or several with the
/// same options. A saved group that has only other parameters of the models is passed over, since
/// it may be another optimizer's.
GroupMatch match_groups(const Groups& groups, bool strict);

}  // namespace shardkit::state
