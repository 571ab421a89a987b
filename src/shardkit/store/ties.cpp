#include "shardkit/store/ties.h"

#include <unordered_map>

#include "shardkit/base/wire.h"
#include "shardkit/format/tree.h"

namespace shardkit::store {
namespace {

/// What some ranks know of one leaf.
struct Tie {
  int64_t holders = 0;
  int64_t first = -1;  ///< The first leaf with its tensor; -1 if the holders disagree.
};

std::string merge_ties(std::string_view lower, std::string_view higher) {
  std::vector<Tie> ties = WireReader(lower).get_list<Tie>();
  const std::vector<Tie> others = WireReader(higher).get_list<Tie>();
  for (size_t i = 0; i < ties.size(); ++i) {
    if (ties[i].holders == 0) ties[i].first = others[i].first;
    if (others[i].holders > 0 && others[i].first != ties[i].first) ties[i].first = -1;
    ties[i].holders += others[i].holders;
  }
  return WireWriter().put(ties).take();
}

}  // namespace

void share_tied_tensors(MergedTree& merged, std::vector<std::string>& names, Channel& channel) {
  std::vector<Tie> ties(names.size());
  std::unordered_map<const LocalTensor*, int64_t> firsts(merged.leaves.size());
  for (const Leaf& leaf : merged.leaves)
    ties[leaf.number] = {1, firsts.try_emplace(leaf.tensor, leaf.number).first->second};
  if (!channel.any("save", firsts.size() < merged.leaves.size())) return;
  ties = WireReader(channel.combine("save", WireWriter().put(ties).take(), merge_ties))
             .get_list<Tie>();

  std::vector<int64_t> numbers(names.size());
  std::vector<bool> is_tied(names.size());
  std::vector<std::string> kept;
  for (int64_t leaf = 0; leaf < std::ssize(names); ++leaf) {
    const auto [holders, first] = ties[leaf];
    is_tied[leaf] = first >= 0 && first < leaf && ties[first].holders == holders;
    numbers[leaf] = is_tied[leaf] ? numbers[first] : std::ssize(kept);
    if (!is_tied[leaf]) kept.push_back(std::move(names[leaf]));
  }
  names = std::move(kept);
  format::map_tensors(merged.tree, [&](size_t leaf) { return numbers[leaf]; });
  std::erase_if(merged.leaves, [&](const Leaf& leaf) { return is_tied[leaf.number]; });
  for (Leaf& leaf : merged.leaves) leaf.number = numbers[leaf.number];
}

}  // namespace shardkit::store
