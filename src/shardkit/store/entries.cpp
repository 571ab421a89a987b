#include "shardkit/store/entries.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_tags.h"

namespace shardkit::store {
namespace {

bool has_structure(const format::Value& value) {
  using Kind = format::Value::Kind;
  const format::Value& bare = without_tags(value);
  if (bare.is_sequence()) return std::ranges::any_of(bare.items(), has_structure);
  return bare.is(Kind::kTensor) || bare.is(Kind::kDict) || bare.is(Kind::kPerRank);
}

void append_entries(const format::Value& value, const std::string& key, std::vector<Entry>& out) {
  const std::vector<Branch> branches = branches_of(value);
  const format::Value& bare = without_tags(value);
  if (branches.empty())
    out.push_back({key, bare.is(format::Value::Kind::kTensor) ? &bare : &value});
  for (const Branch& branch : branches)
    append_entries(*branch.value, format::child_path(key, branch.key), out);
}

class Selector {
 public:
  explicit Selector(const Selection& selection) : selection_(selection) {
    unmatched.insert(selection.include.begin(), selection.include.end());
    unmatched.insert(selection.exclude.begin(), selection.exclude.end());
    if (!selection.strip_prefix.empty()) unmatched.insert(selection.strip_prefix);
  }

  /// Nothing if no entry at or below `value` is kept.
  std::optional<format::Value> filter(const format::Value& value, const std::string& key) {
    const std::vector<Branch> branches = branches_of(value);
    if (branches.empty()) return keeps(key) ? std::optional(value) : std::nullopt;
    if (value.is(Kind::kTagged)) {
      std::optional<format::Value> inner = filter(value.inner(), key);
      if (!inner) return std::nullopt;
      // What is left of a deque is a mapping from positions, like what is left of a list.
      if (value.tag() == format::tags::kDeque && *inner != value.inner()) return inner;
      return format::Value::tagged(value.tag(), std::move(*inner));
    }
    format::Dict kept;
    for (size_t i = 0; i < branches.size(); ++i) {
      const Branch& branch = branches[i];
      if (auto child = filter(*branch.value, format::child_path(key, branch.key))) {
        kept.set(value.is(Kind::kPerRank) ? value.by_rank().begin()[i].key : branch.key,
                 std::move(*child));
      }
    }
    if (kept.empty()) return std::nullopt;
    if (value.is(Kind::kPerRank)) return format::Value::per_rank(std::move(kept));
    if (!value.is_sequence() || kept.size() < branches.size()) return kept;
    format::List items;
    for (size_t i = 0; i < kept.size(); ++i) items.push_back(std::move(kept.value_at(i)));
    return value.is(Kind::kList) ? format::Value::list(std::move(items))
                                 : format::Value::tuple(std::move(items));
  }

  /// Moves the branches whose keys go on from `prefix`, which ends in a dot, into `root`. Returns
  /// the other branches.
  format::Dict lift(const format::Value& value, std::string_view prefix, format::Dict& root) {
    format::Dict others;
    for (const Branch& branch : branches_of(value)) {
      const std::string name = format::child_path("", branch.key);
      if (name.starts_with(prefix)) {
        add(root, prefix.empty() ? branch.key : name.substr(prefix.size()), *branch.value);
        unmatched.erase(selection_.strip_prefix);
        continue;
      }
      const size_t lifted = root.size();
      format::Dict rest;
      if (prefix.starts_with(name + "."))
        rest = lift(*branch.value, prefix.substr(name.size() + 1), root);
      if (root.size() == lifted) {
        others.set(branch.key, *branch.value);
      } else if (!rest.empty()) {
        others.set(branch.key, std::move(rest));
      }
    }
    return others;
  }

  void add(format::Dict& root, const format::Value& key, const format::Value& value) const {
    if (root.find(key) != nullptr) {
      fail("without the prefix ", quote(selection_.strip_prefix), ", two entries have the key ",
           to_string(key, 200), "; exclude one");
    }
    root.set(key, value);
  }

  std::set<std::string> unmatched;

 private:
  using Kind = format::Value::Kind;

  bool keeps(const std::string& key) {
    const bool included = matches_any(selection_.include, key) || selection_.include.empty();
    return !matches_any(selection_.exclude, key) && included;
  }

  bool matches_any(const std::vector<std::string>& patterns, const std::string& key) {
    bool matched = false;
    for (const std::string& pattern : patterns) {
      const std::string below = pattern + (pattern.ends_with('.') ? "*" : ".*");
      if (fnmatch(pattern.c_str(), key.c_str(), 0) == 0 ||
          fnmatch(below.c_str(), key.c_str(), 0) == 0) {
        unmatched.erase(pattern);
        matched = true;
      }
    }
    return matched;
  }

  const Selection& selection_;
};

}  // namespace

const format::Value& without_tags(const format::Value& value) {
  const format::Value* bare = &value;
  while (bare->is(format::Value::Kind::kTagged)) bare = &bare->inner();
  return *bare;
}

std::vector<Branch> branches_of(const format::Value& value) {
  const format::Value& bare = without_tags(value);
  std::vector<Branch> branches;
  if (bare.is(format::Value::Kind::kDict)) {
    for (const auto& [key, child] : bare.as_dict()) branches.push_back({key, &child});
  } else if (bare.is(format::Value::Kind::kPerRank)) {
    for (const auto& [rank, child] : bare.by_rank())
      branches.push_back({format::rank_key(rank), &child});
  } else if (bare.is_sequence() && has_structure(bare)) {
    for (const format::Value& item : bare.items())
      branches.push_back({std::ssize(branches), &item});
  }
  return branches;
}

std::vector<Entry> list_entries(const format::Value& tree) {
  std::vector<Entry> entries;
  const bool holds_nothing = tree.is(format::Value::Kind::kDict) && tree.as_dict().empty();
  if (!holds_nothing) append_entries(tree, "", entries);
  return entries;
}

Selected select(const format::Value& tree, const Selection& selection) {
  Selector selector(selection);
  format::Value kept = selector.filter(tree, "").value_or(format::Dict());
  if (const std::string& prefix = selection.strip_prefix; !prefix.empty()) {
    format::Dict root;
    const format::Dict others =
        selector.lift(kept, prefix.ends_with('.') ? prefix : prefix + ".", root);
    if (!root.empty()) {
      for (const auto& [key, value] : others) selector.add(root, key, value);
      kept = std::move(root);
    }
  }
  return {std::move(kept), std::move(selector.unmatched)};
}

}  // namespace shardkit::store
