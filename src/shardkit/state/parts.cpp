#include "shardkit/state/parts.h"

#include <ATen/ATen.h>

#include "shardkit/tensor/dtype.h"

namespace shardkit::state {
namespace {

/// The view of `region`, which lies in the part's box.
at::Tensor view_of_region(const Leaf& leaf, const Part& part, const layout::Box& region) {
  at::Tensor view = leaf.local;
  for (int64_t dim = 0; dim < std::ssize(region.sizes); ++dim) {
    if (region.sizes[dim] == view.size(dim)) continue;
    const int64_t start = part.local_offsets[dim] + region.offsets[dim] - part.box.offsets[dim];
    view = view.detach().narrow(dim, start, region.sizes[dim]);
  }
  return view;
}

}  // namespace

at::Tensor view_of(const Leaf& leaf, const Part& part) {
  return view_of_region(leaf, part, part.box);
}

Leaf cut_as(const Leaf& pattern, at::Tensor other) {
  return {std::move(other), pattern.shape, pattern.parts, pattern.sharded, Role::kValue};
}

void check_storable(const at::Tensor& tensor, const std::string& path) {
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    fail(quote(path), " is a sparse or nested tensor; a checkpoint holds dense ones, so save its ",
         "indices and values, or its dense form");
  }
  if (!tensor::to_dtype(tensor.scalar_type())) {
    fail(quote(path), " has the dtype ", tensor.scalar_type(), ", which a checkpoint cannot hold");
  }
}

bool holds_parts_of(const Leaf& source, const Leaf& target) {
  for (const Part& wanted : target.parts) {
    int64_t found = 0;
    for (const Part& held : source.parts) {
      if (const auto shared = layout::intersect(wanted.box, held.box)) found += shared->numel();
    }
    if (found != wanted.box.numel()) return false;
  }
  return true;
}

void copy_parts(const Leaf& target, const Leaf& source) {
  if (target.local.is_same(source.local)) return;
  const at::NoGradGuard no_grad;
  for (const Part& wanted : target.parts) {
    for (const Part& held : source.parts) {
      if (const auto shared = layout::intersect(wanted.box, held.box)) {
        view_of_region(target, wanted, *shared).copy_(view_of_region(source, held, *shared));
      }
    }
  }
}

}  // namespace shardkit::state
