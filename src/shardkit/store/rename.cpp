#include "shardkit/store/rename.h"

#include <algorithm>
#include <vector>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"

namespace shardkit::store {
namespace {

std::string_view without_final_dot(std::string_view name) {
  return name.ends_with('.') ? name.substr(0, name.size() - 1) : name;
}

std::string join_keys(std::string_view first, std::string_view second) {
  return concat(first, first.empty() || second.empty() ? "" : ".", second);
}

/// What follows `prefix` and its dot; nothing if the key does not begin so.
std::optional<std::string> after_prefix(const std::string& key, const std::string& prefix) {
  if (prefix.empty()) return key;
  if (key == prefix) return "";
  return key.starts_with(prefix + ".") ? std::optional(key.substr(prefix.size() + 1))
                                       : std::nullopt;
}

bool is_branch(const format::Value& node) {
  return node.is(format::Value::Kind::kDict) && !node.as_dict().empty();
}

class Renamer {
 public:
  explicit Renamer(const Rename& rename) : rename_(rename) {}

  format::Value run(const format::Value& tree) && {
    note_new_keys(tree, "");
    format::Value renamed = keep_in_place(tree, "", "");
    // Outer mappings first, so that inner ones find them.
    std::ranges::stable_sort(moved_, {}, [](const auto& entry) { return entry.first.size(); });
    for (auto& [key, value] : moved_) insert(renamed.as_dict(), key, std::move(value));
    return renamed;
  }

 private:
  /// A mapping has a new key if all below it moves together. So an optimizer's state for a
  /// parameter stays one mapping.
  std::optional<std::string> note_new_keys(const format::Value& node, const std::string& path) {
    std::optional<std::string> target;
    if (is_branch(node)) {
      bool together = true;
      for (const auto& [key, child] : node.as_dict()) {
        const std::optional<std::string> moved =
            note_new_keys(child, format::child_path(path, key));
        const std::string name = format::child_path("", key);
        const bool keeps_name = moved && (*moved == name || moved->ends_with("." + name));
        const std::string parent =
            keeps_name
                ? std::string(without_final_dot(moved->substr(0, moved->size() - name.size())))
                : "";
        // An optimizer's states must stay under this key, so they then move one by one.
        if (name == "state" && !keeps_name && node.as_dict().find("param_groups") != nullptr)
          targets_.erase(&child);
        together = together && keeps_name && target.value_or(parent) == parent;
        target = parent;
      }
      if (!together) return std::nullopt;
    } else if (target = rename_(path); target) {
      const auto [other, is_new] = sources_.try_emplace(*target, path);
      if (!is_new && other->second != path)
        fail("rename gives ", quote(other->second), " and ", quote(path), " the key ",
             quote(*target));
      if (target->empty()) fail("rename gives ", quote(path), " an empty key");
      format::for_each_tensor(node, [&](const std::string& inner, const format::Value& /*leaf*/) {
        if (!inner.empty() && rename_(join_keys(path, inner)) != join_keys(*target, inner))
          fail("rename cannot move ", quote(join_keys(path, inner)), " by itself, but only all of ",
               quote(path));
      });
    }
    if (target) targets_[&node] = *target;
    return target;
  }

  /// A mapping without what leaves it. It was at `path`, and will be at `new_path`.
  format::Value keep_in_place(const format::Value& node, const std::string& path,
                              const std::string& new_path) {
    if (!is_branch(node)) return node;
    format::Dict kept;
    for (const auto& [key, child] : node.as_dict()) {
      const std::string staying = format::child_path(new_path, key);
      const auto target = targets_.find(&child);
      if (target == targets_.end() && !is_branch(child)) continue;
      const std::string& going = target == targets_.end() ? staying : target->second;
      format::Value value = keep_in_place(child, format::child_path(path, key), going);
      if (key == format::Value("param_groups"))
        rename_parameters(value, join_keys(path, "state"), join_keys(new_path, "state"));
      if (going != staying) {
        moved_.emplace_back(going, std::move(value));
      } else if (is_branch(value) || !is_branch(child) || key == format::Value("state")) {
        kept.set(key, std::move(value));
      }
    }
    return kept;
  }

  void rename_parameters(format::Value& groups, const std::string& states,
                         const std::string& new_states) const {
    if (!groups.is_sequence()) return;
    for (format::Value& group : groups.items()) {
      format::Value* names = is_branch(group) ? group.as_dict().find("params") : nullptr;
      if (names == nullptr || !names->is_sequence()) continue;
      for (format::Value& name : names->items()) {
        if (!name.is(format::Value::Kind::kString)) continue;
        const std::string key = rename_(join_keys(states, name.as_string())).value_or("");
        if (const auto new_name = after_prefix(key, new_states)) name = *new_name;
      }
    }
  }

  /// Under the deepest mapping that its key leads through.
  static void insert(format::Dict& mapping, const std::string& key, format::Value value) {
    for (size_t end = key.find('.'); !key.empty(); end = key.find('.', end + 1)) {
      format::Value* inner = mapping.find(key.substr(0, end));
      if (inner != nullptr && inner->is(format::Value::Kind::kDict)) {
        const std::string rest = end == std::string::npos ? "" : key.substr(end + 1);
        if (!rest.empty() || is_branch(value))
          return insert(inner->as_dict(), rest, std::move(value));
      }
      if (end != std::string::npos) continue;
      if (inner != nullptr) fail("rename gives a value and a mapping the key ", quote(key));
      return static_cast<void>(mapping.set(key, std::move(value)));
    }
    for (const auto& [name, child] : value.as_dict()) {
      name.is(format::Value::Kind::kString) ? insert(mapping, name.as_string(), child)
                                            : static_cast<void>(mapping.set(name, child));
    }
  }

  const Rename& rename_;
  std::map<const format::Value*, std::string> targets_;
  std::map<std::string, std::string> sources_;  ///< By new key.
  std::vector<std::pair<std::string, format::Value>> moved_;
};

}  // namespace

Rename rename_by_prefix(const std::map<std::string, std::string>& names) {
  std::map<std::string, std::string> bare;
  for (const auto& [from, to] : names) bare.emplace(without_final_dot(from), without_final_dot(to));
  return [bare = std::move(bare)](const std::string& key) {
    for (std::string prefix = key;;) {
      if (const auto found = bare.find(prefix); found != bare.end())
        return join_keys(found->second, after_prefix(key, prefix).value_or(""));
      if (prefix.empty()) return key;
      const size_t dot = prefix.rfind('.');
      prefix.resize(dot == std::string::npos ? 0 : dot);
    }
  };
}

format::Value rename_entries(const format::Value& tree, const Rename& rename) {
  return is_branch(tree) ? Renamer(rename).run(tree) : tree;
}

}  // namespace shardkit::store
