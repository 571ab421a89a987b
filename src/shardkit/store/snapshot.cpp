#include "shardkit/store/snapshot.h"

#include "shardkit/base/checked.h"
#include "shardkit/format/tree.h"

namespace shardkit::store {
namespace {

void check_own_rank(const format::Value& node, int rank) {
  using Kind = format::Value::Kind;
  if (node.is(Kind::kPerRank)) {
    if (node.by_rank().size() == 1 && node.by_rank().find(rank) != nullptr) return;
    fail("a per-rank value must hold this rank's part alone, but is ", format::to_string(node));
  }
  if (node.is(Kind::kDict)) {
    for (const format::Dict::Entry& entry : node.as_dict()) check_own_rank(entry.value, rank);
  } else if (node.has_items()) {
    for (const format::Value& item : node.items()) check_own_rank(item, rank);
  } else if (node.is(Kind::kTagged)) {
    check_own_rank(node.inner(), rank);
  }
}

void check_local_tensor(const LocalTensor& tensor) {
  layout::check_dimensions(tensor.shape.size());
  checked_mul(layout::numel(tensor.shape), dtype_size(tensor.dtype));
  for (const Piece& piece : tensor.pieces) {
    if (piece.box.empty()) continue;
    if (!layout::fits(piece.box, tensor.shape)) {
      fail("the box ", layout::to_string(piece.box), " lies outside the shape ",
           layout::to_string(tensor.shape));
    }
    if (piece.data == nullptr) fail("the box ", layout::to_string(piece.box), " has no data");
  }
}

}  // namespace

void check_snapshot(const Snapshot& snapshot, int rank) {
  format::check_tree(snapshot.tree, snapshot.tensors.size());
  check_own_rank(snapshot.tree, rank);
  format::for_each_tensor(snapshot.tree, [&](const std::string& path, const format::Value& leaf) {
    blaming([&] { return quote(path); },
            [&] { check_local_tensor(snapshot.tensors[leaf.tensor_index()]); });
  });
}

}  // namespace shardkit::store
