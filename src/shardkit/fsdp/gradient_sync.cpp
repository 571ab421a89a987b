#include "shardkit/fsdp/gradient_sync.h"

#include <algorithm>
#include <utility>

namespace shardkit::fsdp {

void GradientSync::set_params(const ParamList& list, size_t first_flag) {
  list.rearrange(parts_, [&](size_t i) { return std::make_shared<Gradient>(unsharded_[i]); });
  first_flag_ = first_flag;
}

void GradientSync::begin_forward(std::string& signature) {
  for (const auto& part : parts_) {
    part->begin_forward();
    signature += static_cast<char>(part->is_in_reductions());
  }
}

bool GradientSync::has_pending() const {
  return state_ != State::kSynced && std::ranges::any_of(parts_, &Gradient::is_pending);
}

void GradientSync::check_synced(const std::vector<size_t>& params) const {
  if (state_ == State::kSynced) return;
  for (const size_t i : params) {
    if (!parts_.at(i)->is_pending() || parts_[i]->status() == GradStatus::kCleared) continue;
    fail("the gradient of ", shards_[i].full_name, " is incomplete, since the last backward ran ",
         "without sync. Turn sync and the all-reduce on for the last backward before you clip or "
         "step, or drop what has been accumulated with zero_grad()");
  }
}

void GradientSync::flag_cleared(PassFlags& flags) const {
  if (state_ == State::kSynced) return;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const GradStatus status = parts_[i]->status();
    if (status == GradStatus::kEdited) {
      fail("the gradient of ", shards_[i].full_name,
           " was edited in place while a part of it was not ",
           "yet synced. Clip and scale only after a backward with sync; zero_grad() starts afresh");
    }
    if (status == GradStatus::kLost) {
      fail("the gradient of ", shards_[i].full_name,
           " is incomplete, since a backward failed while ",
           "earlier ones were not yet synced; zero_grad() starts afresh");
    }
    flags[first_flag_ + i] = status == GradStatus::kCleared;
  }
}

void GradientSync::begin_backward(const PassFlags& cleared) {
  if (state_ == State::kSynced) return;
  for (size_t i = 0; i < parts_.size(); ++i) parts_[i]->begin_backward(cleared[first_flag_ + i]);
}

void GradientSync::collect_copy(size_t param, const at::Tensor& gradient) {
  const at::ScalarType dtype = shards_[param].spec.reduce_dtype;
  parts_[param]->collect(
      shards_.mesh().pool->empty(gradient.sizes(), dtype, gradient.device()).copy_(gradient));
}

bool GradientSync::reduces_across_replicas() const {
  return settings.across_replicas || shards_.mesh().position.replicas == 1;
}

bool GradientSync::has_collected_all() const {
  return std::ranges::all_of(parts_,
                             [](auto& p) { return p->was_collected() || !p->is_in_reductions(); });
}

bool GradientSync::needs_reduce() {
  if (!shards_.is_allocated()) return false;
  bool needed = false;
  for (const auto& part : parts_) needed |= part->needs_reduce(reduces_across_replicas());
  // The program's own reduction cannot stop at the replica, so the gradients wait here.
  return needed && settings.sync &&
         (reduces_across_replicas() || !shards_.binding().custom_reduce());
}

int64_t GradientSync::start_reduce(bool across_replicas, bool contribute) {
  const MeshContext& mesh = shards_.mesh();
  comm::Reduction reduction{.scale = 1 / settings.divide_factor.value_or(mesh.position.size()),
                            .across_replicas = across_replicas};
  reduction.items.reserve(parts_.size());
  int64_t bytes = 0;
  shards_.binding().batched([&] {
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (!parts_[i]->is_in_reductions()) continue;
      reduction.items.push_back(contribute ? parts_[i]->take(*mesh.pool, across_replicas)
                                           : comm::Reduction::Item());
      reduction.items.back().param = i;
      bytes += mesh.transport->bytes_sent(shards_[i].spec, across_replicas);
    }
  });
  shards_.start_reduce(std::move(reduction));
  return bytes;
}

void GradientSync::flag_used(PassFlags& flags) const {
  for (size_t i = 0; i < parts_.size(); ++i) flags[first_flag_ + i] = parts_[i]->was_collected();
}

void GradientSync::flag_zeros_for_unused(PassFlags& flags) const {
  if (!settings.zeros_for_unused || !settings.sync || !shards_.is_allocated()) return;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (parts_[i]->is_in_reductions()) flags[first_flag_ + i] = true;
  }
}

bool GradientSync::commit(const PassFlags& used, Gradient::Hooks& hooks) {
  const bool synced = settings.sync && reduces_across_replicas();
  // Every rank sees the same flags, so all decide alike whether this backward reached the unit.
  const auto first = used.begin() + static_cast<ptrdiff_t>(first_flag_);
  const auto last = first + static_cast<ptrdiff_t>(parts_.size());
  const bool reached = std::find(first, last, true) != last;
  if (!synced) state_ = State::kMayBePending;
  shards_.binding().batched([&] {
    for (size_t i = parts_.size(); i-- > 0;) {
      parts_[i]->commit(used[first_flag_ + i], synced, hooks);
      if (reached) parts_[i]->end_graph(used[first_flag_ + i]);
    }
  });
  if (synced) state_ = State::kSynced;
  return reached;
}

void GradientSync::abandon() {
  if (!shards_.is_allocated()) return;
  for (const auto& part : parts_) part->abandon();
}

}  // namespace shardkit::fsdp
