#include "shardkit/comm/placement.h"

#include "shardkit/tensor/tensor_map.h"

namespace shardkit::comm {
namespace {

tensor::TensorMap<Placement>& placements() {
  static tensor::TensorMap<Placement> map;
  return map;
}

}  // namespace

void set_placement(const at::Tensor& shard, Placement placement) {
  placements().set(shard, std::move(placement));
}

std::optional<Placement> placement_of(const at::Tensor& tensor) {
  return placements().find(tensor);
}

}  // namespace shardkit::comm
