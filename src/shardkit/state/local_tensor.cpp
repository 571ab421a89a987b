#include "shardkit/state/local_tensor.h"

#include <ATen/ATen.h>

#include "shardkit/base/fail.h"
#include "shardkit/comm/placement.h"
#include "shardkit/layout/geometry.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::state {

LocalTensor LocalTensor::full(const at::Tensor& tensor, Role role) {
  const layout::Shape shape = tensor.sizes().vec();
  return {tensor, shape, {{layout::Box::whole(shape), layout::Shape(shape.size())}}, false, role};
}

LocalTensor LocalTensor::of(const at::Tensor& tensor, Role role) {
  std::optional<comm::Placement> placement = comm::placement_of(tensor);
  if (!placement) return full(tensor, role);
  const layout::Shape origin(placement->shape.size(), 0);
  return {tensor, std::move(placement->shape), {{std::move(placement->box), origin}}, true, role};
}

LocalTensor LocalTensor::with(at::Tensor other) const {
  return {std::move(other), shape, parts, sharded, Role::kValue, placed_like};
}

at::Tensor LocalTensor::view(const Part& part, const layout::Box& box) const {
  at::Tensor narrowed = local;
  for (int64_t dim = 0; dim < std::ssize(box.sizes); ++dim) {
    if (box.sizes[dim] == narrowed.size(dim)) continue;
    const int64_t start = part.local_offsets[dim] + box.offsets[dim] - part.box.offsets[dim];
    narrowed = narrowed.detach().narrow(dim, start, box.sizes[dim]);
  }
  return narrowed;
}

bool LocalTensor::covers(const LocalTensor& target) const {
  return shape == target.shape && std::ranges::all_of(target.parts, [&](const Part& wanted) {
           int64_t found = 0;
           for (const Part& held : parts) {
             if (const auto both = layout::intersect(wanted.box, held.box)) found += both->numel();
           }
           return found == wanted.box.numel();
         });
}

void LocalTensor::copy_from(const LocalTensor& source) const {
  if (local.is_same(source.local)) return;
  const at::NoGradGuard no_grad;
  for (const Part& wanted : parts) {
    for (const Part& held : source.parts) {
      if (const auto both = layout::intersect(wanted.box, held.box))
        view(wanted, *both).copy_(source.view(held, *both));
    }
  }
}

void LocalTensor::check_storable(const std::string& path) const {
  if (local.layout() != at::kStrided || local.is_nested()) {
    fail(quote(path), " is a sparse or nested tensor; a checkpoint holds dense ones, so save its ",
         "indices and values, or its dense form");
  }
  if (!tensor::to_dtype(local.scalar_type())) {
    fail(quote(path), " has the dtype ", local.scalar_type(), ", which a checkpoint cannot hold");
  }
}

}  // namespace shardkit::state
