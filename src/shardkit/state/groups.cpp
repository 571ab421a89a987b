#include "shardkit/state/groups.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::state {
namespace {

using format::Value;

std::string about(const Value& name, std::string_view what) {
  return concat("the parameter ", quote(format::child_path("", name)), " ", what);
}

layout::Shape sizes_of(const std::vector<format::List>& groups) {
  layout::Shape sizes;
  for (const format::List& group : groups) sizes.push_back(std::ssize(group));
  return sizes;
}

GroupMatch match_by_position(const Groups& groups) {
  if (sizes_of(groups.saved) != sizes_of(groups.live)) {
    return {.problems = {concat("the saved groups hold ", layout::to_string(sizes_of(groups.saved)),
                                " parameters, by position, and the optimizer's hold ",
                                layout::to_string(sizes_of(groups.live)))}};
  }
  GroupMatch match;
  for (const format::List& keys : groups.saved) match.groups.push_back({match.groups.size(), keys});
  return match;
}

class NameMatcher {
 public:
  NameMatcher(const Groups& groups, bool strict)
      : groups_(groups), strict_(strict), is_claimed_(groups.saved.size()) {
    for (size_t group = 0; group < groups.saved.size(); ++group) {
      for (const Value& key : groups.saved[group]) {
        const Value* first_name = groups.aliases.find(key);
        positions_.set(first_name != nullptr ? *first_name : key, std::ssize(members_));
        members_.push_back({&key, group});
      }
    }
  }

  GroupMatch run() && {
    for (const format::List& names : groups_.live) {
      match_.groups.push_back(names.empty() ? next_empty_group() : claim(names));
    }
    for (const auto& [name, position] : positions_) {
      const Member& member = members_[position.as_int()];
      if (!member.is_claimed &&
          (is_claimed_[member.group] || groups_.aliases.find(name) == nullptr)) {
        object(name, "was saved, but is not in the optimizer; without strict it is passed over");
      }
    }
    return std::move(match_);
  }

 private:
  struct Member {
    const Value* key;
    size_t group;
    bool is_claimed = false;
  };

  void object(const Value& name, std::string_view what) {
    if (strict_) match_.problems.push_back(about(name, what));
  }

  GroupMatch::Group next_empty_group() {
    for (size_t group = 0; group < groups_.saved.size(); ++group) {
      if (!groups_.saved[group].empty() || is_claimed_[group]) continue;
      is_claimed_[group] = true;
      return {group};
    }
    return {};
  }

  GroupMatch::Group claim(const format::List& names) {
    GroupMatch::Group found;
    for (const Value& name : names) {
      const Value* position = positions_.find(name);
      if (position == nullptr) {
        object(name, "was not in the saved optimizer; without strict it is left as it is");
        found.keys.emplace_back();
        continue;
      }
      Member& member = members_[position->as_int()];
      member.is_claimed = true;
      is_claimed_[member.group] = true;
      found.keys.push_back(*member.key);
      const size_t first = found.options.value_or(member.group);
      found.options = first;
      if (strict_ && member.group != first && !groups_.have_same_options(member.group, first)) {
        object(name, "was saved with other options than the rest of its group");
      }
    }
    return found;
  }

  const Groups& groups_;
  bool strict_;
  std::vector<bool> is_claimed_;  ///< By saved group.
  std::vector<Member> members_;
  format::Dict positions_;  ///< In `members_`, by first name.
  GroupMatch match_;
};

}  // namespace

GroupMatch match_groups(const Groups& groups, bool strict) {
  auto keys = std::views::join(groups.saved);
  const auto is_position = [](const Value& key) { return key.is(Value::Kind::kInt); };
  if (keys.begin() == keys.end()) return NameMatcher(groups, strict).run();
  if (std::ranges::all_of(keys, is_position)) return match_by_position(groups);
  if (groups.aliases.empty()) {
    return {.problems = {"its state was saved by parameter name, so pass the model too"}};
  }
  return NameMatcher(groups, strict).run();
}

}  // namespace shardkit::state
