#include "shardkit/store/merge_trees.h"

#include <algorithm>

#include "shardkit/format/tree.h"
#include "shardkit/format/value_json.h"

namespace shardkit::store {
namespace {

using format::Dict;
using format::Value;
using Kind = Value::Kind;

/// Adds `higher` to `lower`. Tensor leaves match whatever their indices, which are set afterwards.
void merge_into(Value& lower, const Value& higher, const std::string& path) {
  const bool same_kind = lower.kind() == higher.kind();
  if (same_kind && lower.is(Kind::kDict)) {
    for (const auto& [key, value] : higher.as_dict()) {
      if (Value* present = lower.as_dict().find(key)) {
        merge_into(*present, value, format::child_path(path, key));
      } else {
        lower.as_dict().set(key, value);
      }
    }
  } else if (same_kind && lower.is(Kind::kPerRank)) {
    for (const auto& [rank, value] : higher.by_rank()) lower.by_rank().set(rank, value);
  } else if (same_kind && lower.is_sequence() && lower.items().size() == higher.items().size()) {
    for (int64_t i = 0; i < std::ssize(lower.items()); ++i) {
      if (lower.items()[i] == higher.items()[i]) continue;
      merge_into(lower.items()[i], higher.items()[i], format::child_path(path, i));
    }
  } else if (same_kind && lower.is(Kind::kTagged) && lower.tag() == higher.tag()) {
    merge_into(lower.inner(), higher.inner(), path);
  } else if (!(same_kind && lower.is(Kind::kTensor)) && lower != higher) {
    fail("save: ", quote(path), " is ", format::to_string(lower), " on one rank and ",
         format::to_string(higher), " on another; if it is meant to differ, wrap it in PerRank");
  }
}

std::string merge_tree_messages(std::string_view lower, std::string_view higher) {
  if (lower == higher) return std::string(lower);
  Value tree = format::decode_tree(lower);
  merge_into(tree, format::decode_tree(higher), "");
  return format::encode_tree(tree);
}

/// Walks this rank's tree and the merged one, which contains it, side by side.
void match_leaves(const Value& mine, const Value& merged, const Snapshot& snapshot,
                  std::vector<Leaf>& leaves) {
  if (mine.is(Kind::kTensor)) {
    leaves.push_back(
        {static_cast<int64_t>(merged.tensor_index()), &snapshot.tensors[mine.tensor_index()]});
  } else if (mine.is(Kind::kDict)) {
    for (const auto& [key, value] : mine.as_dict()) {
      match_leaves(value, merged.as_dict().at(key), snapshot, leaves);
    }
  } else if (mine.is(Kind::kPerRank)) {
    for (const auto& [rank, value] : mine.by_rank()) {
      match_leaves(value, merged.by_rank().at(rank), snapshot, leaves);
    }
  } else if (mine.is_sequence()) {
    for (size_t i = 0; i < mine.items().size(); ++i) {
      match_leaves(mine.items()[i], merged.items().at(i), snapshot, leaves);
    }
  } else if (mine.is(Kind::kTagged)) {
    match_leaves(mine.inner(), merged.inner(), snapshot, leaves);
  }
}

}  // namespace

MergedTree merge_trees(const Snapshot& snapshot, Channel& channel) {
  // Numbered in order, equal trees give equal messages, which merge without being parsed.
  MergedTree merged{.tree = snapshot.tree};
  format::renumber_tensors(merged.tree);
  const std::string mine = format::encode_tree(merged.tree);
  const std::string all = channel.combine("save", mine, merge_tree_messages);
  if (all != mine) {
    merged.tree = format::decode_tree(all);
    format::renumber_tensors(merged.tree);
  }
  match_leaves(snapshot.tree, merged.tree, snapshot, merged.leaves);
  std::ranges::sort(merged.leaves, {}, &Leaf::number);
  return merged;
}

}  // namespace shardkit::store
