#include "shardkit/fsdp/param_group.h"

#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "shardkit/fsdp/internal_scope.h"

namespace shardkit::fsdp {

void ParamGroup::set_params(const ParamList& list, size_t first_flag) {
  const InternalScope internal;
  unsharded.apply_local_writes();
  unsharded.end_hold();
  unsharded.drop();
  shards.set_params(list);
  unsharded.set_params(list);
  gradients.set_params(list, first_flag + kOwnFlags);
  first_flag_ = first_flag;
  for (size_t i = 0; i < size(); ++i) {
    if (list.entries[i].previous) continue;
    unsharded[i].sink = std::make_shared<const GradientSink>(
        [weak = weak_from_this(), weak_part = std::weak_ptr(gradients[i])](at::Tensor gradient) {
          const auto group = weak.lock();
          const auto part = weak_part.lock();
          if (group && part) group->collect_(*group, *part, std::move(gradient));
        });
  }
  set_name(name());
}

void ParamGroup::set_name(const std::string& name) {
  shards.set_name(name);
  for (size_t i = 0; i < size(); ++i) unsharded[i].rename();
}

ShardStore::Changes ParamGroup::inspect(std::string& signature) {
  unsharded.apply_local_writes();
  unsharded.sync_requires_grad();
  gradients.begin_forward(signature);
  ShardStore::Changes found = shards.inspect(signature);
  // An optimizer of any kind may have stepped. On a CPU it costs little to make sure.
  found.edited = found.edited || (unsharded.is_kept() && shards.mesh().device.is_cpu() &&
                                  unsharded.differ_from_shards(/*all=*/true));
  return found;
}

void ParamGroup::adopt() {
  const InternalScope internal;
  unsharded.drop();
  shards.update_specs();
  unsharded.make_tensors();
  shards.adopt();
}

void ParamGroup::note_step(const std::vector<size_t>& params) {
  gradients.check_synced(params);
  for (const size_t i : params) {
    shards[i].note_step();
    // Foreach operators leave a DTensor's version alone, and autograd must refuse an older graph.
    const at::Tensor& sharded = shards[i].tensor();
    if (sharded.grad().defined()) torch::autograd::impl::bump_version(sharded);
  }
}

std::unique_ptr<comm::Gather> ParamGroup::start_gather(comm::GatherFor purpose) {
  ++costs.gathers;
  if (!shards.gathers_locally()) costs.bytes_gathered += unsharded.foreign_bytes();
  return shards.start_gather(purpose);
}

UnitSummary ParamGroup::summary(bool reset) {
  UnitSummary summary = reset ? std::exchange(costs, {}) : costs;
  summary.name = name();
  summary.whole_bytes = unsharded.bytes();
  for (size_t i = 0; i < size(); ++i) {
    const at::Tensor& shard = shards[i].values();
    if (shard.defined()) summary.shard_bytes += static_cast<int64_t>(shard.nbytes());
  }
  return summary;
}

}  // namespace shardkit::fsdp
