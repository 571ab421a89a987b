#include "shardkit/format/tree.h"

#include <unordered_map>
#include <unordered_set>

#include "shardkit/base/fail.h"
#include "shardkit/format/json.h"

namespace shardkit::format {
namespace {

using TensorVisitor = std::function<void(const std::string&, const Value&)>;

/// Calls `visit(path, child)` for the children that are tensors or containers.
template <typename Visit>
void for_each_branch(const Value& node, const std::string& path, const Visit& visit) {
  const auto is_branch = [](const Value& child) { return child.kind() >= Value::Kind::kList; };
  if (node.has_items()) {
    int64_t position = 0;
    for (const Value& item : node.items()) {
      if (is_branch(item)) visit(child_path(path, position), item);
      ++position;
    }
  } else if (node.is(Value::Kind::kDict)) {
    for (const auto& [key, value] : node.as_dict()) {
      if (is_branch(value)) visit(child_path(path, key), value);
    }
  } else if (node.is(Value::Kind::kPerRank)) {
    for (const auto& [rank, value] : node.by_rank()) {
      if (is_branch(value)) visit(child_path(path, rank_key(rank)), value);
    }
  } else if (node.is(Value::Kind::kTagged)) {
    visit(path, node.inner());
  }
}

void visit_tensors(const Value& node, const std::string& path, const TensorVisitor& visit) {
  if (node.is(Value::Kind::kTensor)) visit(path, node);
  for_each_branch(node, path, [&](const std::string& inner_path, const Value& child) {
    visit_tensors(child, inner_path, visit);
  });
}

struct TreePlace {
  size_t tensor_count = 0;
  int depth = 0;
  bool in_key = false;  ///< Or in a set.
  bool in_per_rank = false;
};

void check_node(const Value& node, const std::string& path, TreePlace place) {
  using enum Value::Kind;
  if (node.kind() < kList) return;
  if (place.in_key && (node.is(kTensor) || node.is(kPerRank))) {
    fail(quote(path), " has a ", kind_name(node.kind()),
         " in a key or a set, where only plain values can be saved");
  }
  if (node.is(kTensor)) {
    if (node.tensor_index() < place.tensor_count) return;
    fail(quote(path), " refers to tensor ", node.tensor_index(), " of ", place.tensor_count);
  }
  if (++place.depth > kMaxDepth) {
    fail(quote(path), " is nested deeper than the limit of ", kMaxDepth);
  }
  if (node.is(kPerRank) && std::exchange(place.in_per_rank, true)) {
    fail(quote(path), " is a PerRank inside a PerRank; remove the inner one");
  }
  if (node.is(kDict)) {
    TreePlace key_place = place;
    key_place.in_key = true;
    for (const Dict::Entry& entry : node.as_dict()) check_node(entry.key, path, key_place);
  }
  place.in_key = place.in_key || node.is(kSet) || node.is(kFrozenSet);
  for_each_branch(node, path, [&](const std::string& inner_path, const Value& child) {
    check_node(child, inner_path, place);
  });
}

std::string without_invalid_utf8(std::string name) {
  if (is_utf8(name)) return name;
  for (char& c : name) {
    if (static_cast<unsigned char>(c) >= 0x80) c = '?';
  }
  return name;
}

}  // namespace

std::string child_path(const std::string& path, const Value& key) {
  std::string child = path;
  if (!child.empty()) child += '.';
  if (key.is(Value::Kind::kString)) return child += key.as_string();
  return child += to_string(key);
}

std::string rank_key(const Value& rank) {
  return "rank" + std::to_string(rank.as_int());
}

void for_each_tensor(const Value& tree, const TensorVisitor& visit) {
  visit_tensors(tree, "", visit);
}

void map_tensors(Value& tree, const std::function<size_t(size_t index)>& change) {
  if (tree.is(Value::Kind::kTensor)) {
    tree = Value::tensor(change(tree.tensor_index()));
  } else if (tree.has_items()) {
    for (Value& item : tree.items()) map_tensors(item, change);
  } else if (tree.is(Value::Kind::kDict) || tree.is(Value::Kind::kPerRank)) {
    Dict& entries = tree.is(Value::Kind::kDict) ? tree.as_dict() : tree.by_rank();
    for (size_t i = 0; i < entries.size(); ++i) map_tensors(entries.value_at(i), change);
  } else if (tree.is(Value::Kind::kTagged)) {
    map_tensors(tree.inner(), change);
  }
}

std::vector<size_t> renumber_tensors(Value& tree) {
  std::vector<size_t> before;
  map_tensors(tree, [&](size_t index) {
    before.push_back(index);
    return before.size() - 1;
  });
  return before;
}

std::vector<std::string> name_tensors(const Value& tree) {
  std::vector<std::string> names;
  for_each_tensor(tree, [&](const std::string& path, const Value& /*leaf*/) {
    names.push_back(without_invalid_utf8(path));
  });
  // Paths go first, so that a tensor whose path really ends in "#2" keeps it.
  std::unordered_set<std::string_view> taken{"__metadata__", "__index__", "__checksums__"};
  taken.reserve(names.size());
  std::vector<std::string*> repeats;
  for (std::string& name : names) {
    if (!taken.insert(name).second) repeats.push_back(&name);
  }
  std::unordered_map<std::string, int64_t> last_suffix;
  for (std::string* name : repeats) {
    const std::string path = *name;
    int64_t& suffix = last_suffix.try_emplace(path, 1).first->second;
    while (taken.contains(*name)) *name = concat(path, "#", ++suffix);
    taken.insert(*name);
  }
  return names;
}

void check_tree(const Value& tree, size_t tensor_count) {
  check_node(tree, "", {.tensor_count = tensor_count});
}

}  // namespace shardkit::format
