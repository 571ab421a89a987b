#include "shardkit/fsdp/unsharded_params.h"

#include <algorithm>

#include "shardkit/base/checksum.h"
#include "shardkit/fsdp/internal_scope.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {

void UnshardedParams::set_params(const ParamList& list) {
  list.rearrange(params_, [&](size_t i) { return std::make_unique<UnshardedParam>(shards_[i]); });
  bytes_ = foreign_bytes_ = 0;
}

void UnshardedParams::make_tensors() {
  bytes_ = foreign_bytes_ = 0;
  for (const auto& param : params_) {
    param->make(shards_.mesh().device, shards_.has_subclasses());
    const at::Tensor& values = param->values();
    bytes_ += static_cast<int64_t>(values.nbytes());
    const int64_t own = param->shard().split().numel(shards_.mesh().position.shard());
    foreign_bytes_ += param->shard().spec.gathered_bytes(values.numel() - own);
  }
}

bool UnshardedParams::is_aliased_by(const at::Tensor& tensor) const {
  return !shards_.has_subclasses() && tensor.defined() && tensor.has_storage() &&
         std::ranges::any_of(params_, [&](auto& p) { return tensor.is_alias_of(p->values()); });
}

bool UnshardedParams::is_kept() const {
  return is_gathered() &&
         (is_held() || resting_view_ == View::kUnshardedAttributes || !reshard_after_backward);
}

void UnshardedParams::fill(comm::Gather& gather) {
  std::vector<at::DataPtr> memory = gather.take();
  for (size_t i = 0; i < memory.size(); ++i) params_[i]->fill(std::move(memory[i]));
  state_ = State::kGathered;
}

std::vector<at::Tensor> UnshardedParams::copies(comm::Gather* gather) const {
  std::vector<at::DataPtr> memory = gather ? gather->take() : std::vector<at::DataPtr>();
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < params_.size(); ++i) {
    const at::Tensor& values = params_[i]->values();
    const at::Tensor copy =
        gather && !params_[i]->is_written()
            ? tensor::over(std::move(memory[i]), values.sizes(), values.scalar_type())
            : values.clone();
    // The compiler chooses the layouts in its graph.
    tensors.push_back(shards_[i].order().from_memory(copy).contiguous());
  }
  return tensors;
}

void UnshardedParams::release() {
  if (pins_ == 0 && !is_held() && resting_view_ != View::kUnsharded) drop();
}

void UnshardedParams::drop() {
  if (is_gathered() && shards_.has_subclasses()) shards_.binding().free_subclasses();
  state_ = std::min(state_, State::kPartlyReleased);
  set_resting_view(View::kSharded);
  if (state_ == State::kReleased) return;
  for (const auto& param : params_) {
    param->release();
    // From here only graphs hold the parameters' autograd nodes, as they would in a plain model.
    param->collector = {};
  }
  if (std::ranges::none_of(params_, &UnshardedParam::is_filled)) state_ = State::kReleased;
}

bool UnshardedParams::differ_from_shards(bool all) const {
  if (shards_.has_subclasses()) return all;
  const MeshContext& mesh = shards_.mesh();
  return std::ranges::any_of(params_, [&](const auto& p) {
    const bool suspect = all || p->shard().edit_watch().saw_write_access() ||
                         p->shard().may_be_edited_unseen(mesh.device);
    return suspect && !p->matches_shard(mesh.position.shard());
  });
}

/// A tensor may be used whenever it is gathered, in a call of its unit or not.
void UnshardedParams::connect_gradients(bool with_gradients) {
  state_ = std::max(state_, State::kPartlyReleased);
  shards_.binding().batched([&] {
    for (const auto& param : params_) {
      if (param->collector && (pins_ > 0 || resting_view_ != View::kSharded)) continue;
      param->sync_requires_grad();
      param->sync_version();
      const at::Tensor& sharded = param->shard().tensor();
      if (!with_gradients || !sharded.requires_grad()) continue;
      param->collector = divert_gradient(param->tensor(), sharded, param->sink);
    }
  });
}

void UnshardedParams::pin(bool with_gradients) {
  connect_gradients(with_gradients);
  ++pins_;
  update_view();
}

void UnshardedParams::unpin() {
  if (--pins_ > 0) return;
  update_view();
  take_assigned_data();
}

void UnshardedParams::hold() {
  connect_gradients(/*with_gradients=*/true);
  hold_ = Hold::kHeld;
  update_view();
}

void UnshardedParams::end_hold() {
  if (!is_held()) return;
  hold_ = Hold::kEnded;
  update_view();
}

void UnshardedParams::set_resting_view(View view) {
  if (std::exchange(resting_view_, view) == view) return;
  if (view == View::kUnshardedAttributes) connect_gradients(/*with_gradients=*/true);
  update_view();
}

void UnshardedParams::update_view() {
  const View view = pins_ > 0 || is_held() ? View::kUnsharded : resting_view_;
  if (std::exchange(view_, view) != view || hold_ == Hold::kEnded) shards_.binding().show(view);
}

void UnshardedParams::update_view_after_backward() {
  update_view();
  if (hold_ == Hold::kEnded) hold_ = Hold::kNone;
}

bool UnshardedParams::shows_attribute(size_t param) {
  if (resting_view_ != View::kUnshardedAttributes) return false;
  params_.at(param)->sync_requires_grad();
  return is_gathered() && !shards_.is_outdated() && !shards_[param].was_edited() &&
         shards_[param].has_same_memory();
}

void UnshardedParams::sync_requires_grad() {
  for (const auto& param : params_) param->sync_requires_grad();
}

void UnshardedParams::take_assigned_data() {
  if (shards_.has_subclasses()) return;
  for (const auto& param : params_) {
    if (!param->take_assigned_data()) reshaped_ = param->shard().full_name;
    if (param->is_filled()) state_ = std::max(state_, State::kPartlyReleased);
  }
}

void UnshardedParams::reset(UnshardedParam& param, const std::optional<Write>& write) const {
  param.reset_to_gathered(write);
  if (!is_gathered()) param.release();
}

bool UnshardedParams::find_writes() {
  if (is_gathered()) take_assigned_data();
  if (!reshaped_.empty()) {
    fail(std::exchange(reshaped_, {}), " was given another shape through .data while it was ",
         "gathered; assign a new parameter to the module instead");
  }
  if (state_ == State::kReleased) return false;
  bool found = false;
  for (const auto& param : params_) {
    if (param->is_written()) {
      found = true;
    } else if (!is_gathered()) {
      reset(*param, {});
    }
  }
  return found;
}

void UnshardedParams::note_earlier_writes() {
  if (is_gathered()) take_assigned_data();
  written_before_pass_ = is_gathered() && std::ranges::any_of(params_, &UnshardedParam::is_written);
}

void UnshardedParams::notice_writes() {
  for (const auto& param : params_) param->is_written();
}

void UnshardedParams::refuse_write_if_compressed(const ShardedParam& shard) {
  if (!shard.spec.int8_weights) return;
  discard_writes();
  fail(shard.full_name,
       " was written to while it was gathered with compression, which would put "
       "rounded values into its shard. The unit's writes were undone. Write to the sharded "
       "parameter, "
       "or do not compress this unit's weights");
}

void UnshardedParams::merge_writes() {
  const MeshContext& mesh = shards_.mesh();
  for (const auto& param : params_) {
    ShardedParam& shard = param->shard();
    const std::optional<Write> write =
        Write::merge(*mesh.channel, shard.full_name, param->find_write(), shard.spec.compute_dtype);
    if (!write) continue;
    refuse_write_if_compressed(shard);
    reset(*param, write);
    // The unsharded parameter has this write already, so it must not count as outdated.
    shard.edit_watch().stop_watching_memory();
    write->apply_to_shard(shard.values(), shard.spec.split, mesh.position.shard());
    if (is_kept()) shard.edit_watch().watch_memory();
    shards_.exchange().publish(shard.index);
  }
}

void UnshardedParams::apply_local_writes() {
  take_assigned_data();
  if (state_ == State::kReleased) return;
  for (const auto& param : params_) {
    if (!param->is_written()) continue;
    const InternalScope internal;
    const std::optional<Write> write = param->find_write();
    if (!write) continue;
    ShardedParam& shard = param->shard();
    refuse_write_if_compressed(shard);
    reset(*param, write);
    write->apply_to_shard(shard.values(), shard.spec.split, shards_.mesh().position.shard());
    shard.note_unpublished();
    write_record_ += concat(shard.full_name, ' ', to_hex(write->fingerprint()), '\n');
  }
}

void UnshardedParams::discard_writes() {
  reshaped_.clear();
  for (const auto& param : params_) reset(*param, {});
}

}  // namespace shardkit::fsdp
