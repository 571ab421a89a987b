#include "shardkit/store/merge_trees.h"

#include <algorithm>

#include "shardkit/format/tree.h"
#include "shardkit/format/value_json.h"

namespace shardkit::store {
namespace {

using format::Dict;
using format::Value;
using Kind = Value::Kind;

bool has_no_tensor(const Value& value) {
  bool found = false;
  format::for_each_tensor(value, [&](const std::string&, const Value&) { found = true; });
  return !found;
}

/// Whether two nodes merge by merging what is in them.
bool are_alike(const Value& a, const Value& b) {
  if (a.kind() != b.kind()) return false;
  if (a.is_sequence()) return a.items().size() == b.items().size();
  if (a.is(Kind::kTagged)) return a.tag() == b.tag();
  return a.is(Kind::kDict) || a.is(Kind::kPerRank) || a.is(Kind::kTensor);
}

/// Adds `higher` to `lower`. Tensor leaves match whatever their indices, which are set afterwards.
void merge_into(Value& lower, const Value& higher, const std::string& path, bool may_differ) {
  if (!are_alike(lower, higher)) {
    if (lower == higher || (may_differ && has_no_tensor(lower) && has_no_tensor(higher))) return;
    fail("save: ", quote(path), " is ", format::to_string(lower), " on one rank and ",
         format::to_string(higher), " on another; if it is meant to differ, wrap it in PerRank");
  }
  if (lower.is(Kind::kDict)) {
    for (const auto& [key, value] : higher.as_dict()) {
      if (Value* present = lower.as_dict().find(key)) {
        merge_into(*present, value, format::child_path(path, key), may_differ);
      } else {
        lower.as_dict().set(key, value);
      }
    }
  } else if (lower.is(Kind::kPerRank)) {
    for (const auto& [rank, value] : higher.by_rank()) lower.by_rank().set(rank, value);
  } else if (lower.is_sequence()) {
    for (int64_t i = 0; i < std::ssize(lower.items()); ++i) {
      if (lower.items()[i] == higher.items()[i]) continue;
      merge_into(lower.items()[i], higher.items()[i], format::child_path(path, i), may_differ);
    }
  } else if (lower.is(Kind::kTagged)) {
    merge_into(lower.inner(), higher.inner(), path, may_differ);
  }
}

/// Walks this rank's tree and the merged one side by side, to find its tensors and its own values.
class LeafMatcher {
 public:
  explicit LeafMatcher(const Snapshot& snapshot) : snapshot_(snapshot) {}

  std::vector<Leaf> leaves;
  format::List own_values;  ///< Each is a path and a value.

  void visit(const Value& mine, const Value& merged) {
    if (!are_alike(mine, merged)) {
      if (snapshot_.values_may_differ && mine != merged) note(mine);
    } else if (mine.is(Kind::kTensor)) {
      leaves.push_back(
          {static_cast<int64_t>(merged.tensor_index()), &snapshot_.tensors[mine.tensor_index()]});
    } else if (mine.is(Kind::kDict)) {
      for (const auto& [key, value] : mine.as_dict()) descend(key, value, merged.as_dict().at(key));
    } else if (mine.is(Kind::kPerRank)) {
      for (const auto& [rank, value] : mine.by_rank()) visit(value, merged.by_rank().at(rank));
    } else if (mine.is_sequence()) {
      for (int64_t i = 0; i < std::ssize(mine.items()); ++i)
        descend(i, mine.items()[i], merged.items()[i]);
    } else if (!has_no_tensor(mine)) {
      visit(mine.inner(), merged.inner());
    } else if (snapshot_.values_may_differ && mine != merged) {
      note(mine);
    }
  }

 private:
  void descend(const Value& step, const Value& mine, const Value& merged) {
    path_.push_back(&step);
    visit(mine, merged);
    path_.pop_back();
  }

  void note(const Value& value) {
    format::List path;
    for (const Value* step : path_) path.push_back(*step);
    own_values.push_back(Value::list({Value::list(std::move(path)), value}));
  }

  const Snapshot& snapshot_;
  std::vector<const Value*> path_;
};

std::vector<format::RankValue> gather_rank_values(format::List own, Channel& channel) {
  std::vector<format::RankValue> all;
  if (!channel.any("save", !own.empty())) return all;
  int rank = 0;
  for (const std::string& message :
       channel.all_gather("save", format::encode_tree(Value::list(std::move(own))))) {
    const Value entries = format::decode_tree(message);
    for (const Value& entry : entries.items())
      all.push_back({rank, entry.items()[0].items(), entry.items()[1]});
    ++rank;
  }
  return all;
}

}  // namespace

MergedTree merge_trees(const Snapshot& snapshot, Channel& channel) {
  // Numbered in order, equal trees give equal messages, which merge without being parsed.
  MergedTree merged{.tree = snapshot.tree};
  format::renumber_tensors(merged.tree);
  const std::string mine = format::encode_tree(merged.tree);
  const std::string all =
      channel.combine("save", mine, [&](std::string_view lower, std::string_view higher) {
        if (lower == higher) return std::string(lower);
        Value tree = format::decode_tree(lower);
        merge_into(tree, format::decode_tree(higher), "", snapshot.values_may_differ);
        return format::encode_tree(tree);
      });
  if (all != mine) {
    merged.tree = format::decode_tree(all);
    format::renumber_tensors(merged.tree);
  }
  LeafMatcher matcher(snapshot);
  matcher.visit(snapshot.tree, merged.tree);
  merged.leaves = std::move(matcher.leaves);
  if (snapshot.values_may_differ)
    merged.rank_values = gather_rank_values(std::move(matcher.own_values), channel);
  std::ranges::sort(merged.leaves, {}, &Leaf::number);
  return merged;
}

}  // namespace shardkit::store
