#include "shardkit/fsdp/group_registry.h"

#include <ATen/Context.h>

#include <algorithm>
#include <utility>

#include "shardkit/base/checksum.h"
#include "shardkit/fsdp/internal_scope.h"

namespace shardkit::fsdp {

std::shared_ptr<ParamGroup> GroupRegistry::make(MeshContext mesh, const std::string& name,
                                                const ParamList& list, const GroupOptions& options,
                                                ParamGroup::Collect collect) {
  if (std::ranges::count(transports_, mesh.transport) == 0) transports_.push_back(mesh.transport);
  mesh.pool = pool_.lock();
  if (!mesh.pool) pool_ = mesh.pool = std::make_shared<tensor::Pool>();
  auto group = std::make_shared<ParamGroup>(next_id_++, mesh, options, std::move(collect));
  group->set_name(name);
  set_params(group, list);
  random_state_ = random_state();
  if (group->size() > 0 && !group->shards.is_on_meta()) group->adopt();
  group->shards.await_first_pass();
  return group;
}

void GroupRegistry::set_params(const std::shared_ptr<ParamGroup>& group, const ParamList& list) {
  const size_t flags = ParamGroup::kOwnFlags + list.entries.size();
  group->set_params(list, std::exchange(next_flag_, next_flag_ + flags));
  groups_.erase(group->id());
  if (group->size() > 0) groups_.emplace(group->id(), group);
}

Groups GroupRegistry::living() {
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
  Groups groups;
  for (const auto& [id, weak] : groups_) {
    if (auto group = weak.lock()) groups.push_back(std::move(group));
  }
  return groups;
}

std::shared_ptr<ParamGroup> GroupRegistry::find(uint32_t id) const {
  const auto found = groups_.find(id);
  return found == groups_.end() ? nullptr : found->second.lock();
}

uint64_t GroupRegistry::random_state() const {
  const InternalScope internal;
  uint64_t digest = 0;
  for (const at::Device device : {at::Device(at::kCPU), mesh_.device}) {
    const at::Tensor state = at::globalContext().defaultGenerator(device).get_state();
    digest = 31 * digest + checksum(state.const_data_ptr(), state.nbytes());
  }
  return digest;
}

void flag_writes(const Groups& groups, PassFlags& flags) {
  for (const auto& group : groups) {
    flags[group->flag(ParamGroup::kUnshardedWritten)] = group->unsharded.find_writes();
  }
}

void merge_writes(const Groups& groups, const PassFlags& flags) {
  if (flags[GroupRegistry::kFailedFlag]) {  // That rank takes no further part.
    for (const auto& group : groups) group->unsharded.undo_writes_of_pass();
    return;
  }
  try {
    for (const auto& group : groups) {
      if (flags[group->flag(ParamGroup::kUnshardedWritten)]) group->unsharded.merge_writes();
    }
  } catch (...) {
    for (const auto& group : groups) group->unsharded.discard_writes();
    throw;
  }
}

}  // namespace shardkit::fsdp
