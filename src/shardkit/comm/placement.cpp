#include "shardkit/comm/placement.h"

#include "shardkit/tensor/tensor_map.h"

namespace shardkit::comm {
namespace {

tensor::TensorMap<Placement>& placements() {
  static tensor::TensorMap<Placement> map;
  return map;
}

tensor::TensorMap<bool>& ignored() {
  static tensor::TensorMap<bool> map;
  return map;
}

}  // namespace

void set_placement(const at::Tensor& shard, Placement placement) {
  placements().set(shard, std::move(placement));
}

std::optional<Placement> placement_of(const at::Tensor& tensor) {
  return placements().find(tensor);
}

void set_ignored(const at::Tensor& parameter) {
  ignored().set(parameter, true);
}

bool is_ignored(const at::Tensor& parameter) {
  return ignored().find(parameter).has_value();
}

}  // namespace shardkit::comm
