// A group's wholes: when they have memory, what the modules show, and writes to them.
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "shardkit/base/checksum.h"
#include "shardkit/fsdp/group.h"
#include "shardkit/fsdp/own_work.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {

comm::Bank& Group::bank() const {
  if (!bank_) fail("unit ", quote(name_), " is still on the meta device");
  return *bank_;
}

bool Group::backs(const at::Tensor& tensor) const {
  return tensor.has_storage() && std::ranges::any_of(params_, [&](const auto& param) {
           return tensor.is_alias_of(param->whole.values());
         });
}

void Group::append_wholes(std::vector<at::Tensor>& wholes) const {
  for (const auto& param : params_) wholes.push_back(param->whole.tensor());
}

std::unique_ptr<comm::Gather> Group::start_gather(comm::GatherFor purpose) {
  ++costs.gathers;
  if (!site_.transport->gathers_locally()) costs.bytes_gathered += foreign_bytes_;
  return bank().start_gather(purpose);
}

std::vector<at::Tensor> Group::copies(comm::Gather* gather) const {
  std::vector<at::DataPtr> memory = gather ? gather->take() : std::vector<at::DataPtr>();
  std::vector<at::Tensor> wholes;
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = *params_[i];
    const at::Tensor& values = param.whole.values();
    const at::Tensor copy =
        gather && !param.whole.is_written()
            ? tensor::over(std::move(memory[i]), values.sizes(), values.scalar_type())
            : values.clone();
    // The compiler chooses the layouts in its graph.
    wholes.push_back(param.shard.order().from_memory(copy).contiguous());
  }
  return wholes;
}

void Group::fill(comm::Gather& gather) {
  std::vector<at::DataPtr> memory = gather.take();
  for (size_t i = 0; i < params_.size(); ++i) params_[i]->whole.fill(std::move(memory[i]));
  gathered_ = true;
}

void Group::release() {
  if (pins_ == 0 && !held_ && resting_view_ != View::kWholes) drop_wholes();
}

bool Group::is_kept() const {
  return gathered_ &&
         (held_ || resting_view_ == View::kWholeAttributes || !settings.reshard_after_backward);
}

void Group::drop_wholes() {
  gathered_ = false;
  set_resting_view(View::kLeaves);
  for (const auto& param : params_) {
    param->whole.release();
    // From here only graphs hold the leaves' autograd nodes, as they would in a plain model.
    param->collector = {};
  }
}

void Group::follow_freezing(Param& param, const at::Tensor& leaf) {
  const at::Tensor& whole = param.whole.tensor();
  if (!whole.defined()) return;
  // `linear.weight.requires_grad_(False)` reaches the whole, whenever the module shows that.
  if (leaf.requires_grad() == param.leaf_required_grad &&
      whole.requires_grad() != param.whole_required_grad) {
    leaf.set_requires_grad(whole.requires_grad());
  }
  param.leaf_required_grad = param.whole_required_grad = leaf.requires_grad();
  if (whole.requires_grad() != leaf.requires_grad()) whole.set_requires_grad(leaf.requires_grad());
}

/// A whole may be used whenever it is gathered, in a call of its unit or not.
void Group::connect_gradients(bool collect) {
  for (const auto& param : params_) {
    if (param->collector && (pins_ > 0 || resting_view_ != View::kLeaves)) continue;
    const at::Tensor leaf = param->shard.leaf();
    const at::Tensor& whole = param->whole.tensor();
    follow_freezing(*param, leaf);
    // So that autograd objects, as ever, to a graph whose weights have changed since forward.
    const int64_t version = tensor::version_of(leaf);
    if (std::exchange(param->leaf_version, version) != version) {
      torch::autograd::impl::bump_version(whole);
    }
    if (!leaf.requires_grad() || !collect || !collect_) continue;
    param->collector = divert_gradient(whole, leaf, param->sink);
  }
}

void Group::pin(const std::shared_ptr<const Collect>& collect) {
  if (collect) collect_ = collect;
  connect_gradients(collect != nullptr);
  ++pins_;
  update_faces();
}

void Group::unpin() {
  if (--pins_ > 0) return;
  update_faces();
  follow_assignments();
}

void Group::hold(std::shared_ptr<const Collect> collect) {
  collect_ = std::move(collect);
  connect_gradients(/*collect=*/true);
  held_ = true;
  update_faces();
}

void Group::end_hold() {
  if (!std::exchange(held_, false)) return;
  was_held_ = true;
  update_faces();
}

void Group::set_resting_view(View view) {
  if (std::exchange(resting_view_, view) == view) return;
  if (view == View::kWholeAttributes) connect_gradients(/*collect=*/true);
  update_faces();
}

bool Group::is_current(size_t index) {
  Param& param = *params_.at(index);
  const at::Tensor leaf = param.shard.leaf();
  follow_freezing(param, leaf);
  return gathered_ && !param.shard.was_edited() &&
         param.shard.holds(param.shard.face().local_of(leaf));
}

void Group::update_faces() {
  const View view = pins_ > 0 || held_ ? View::kWholes : resting_view_;
  if (std::exchange(view_, view) == view && !was_held_) return;
  for (const auto& param : params_) param->shard.face().show(view);
}

void Group::follow_assignments() {
  const OwnWork own_work;
  for (const auto& param : params_) {
    if (!param->whole.tensor().defined()) continue;
    if (!param->whole.follow_assignment(param->shard)) misassigned_ = param->title;
  }
}

bool Group::find_writes() {
  if (gathered_) follow_assignments();
  if (!misassigned_.empty()) {
    fail(std::exchange(misassigned_, {}), " was given another shape through .data while it was ",
         "gathered; assign a new parameter to the module instead");
  }
  bool found = false;
  for (const auto& param : params_) {
    if (param->whole.is_written()) {
      found = true;
    } else if (!gathered_ && param->whole.is_filled()) {
      param->whole.settle({});
      param->whole.release();
    }
  }
  return found;
}

void Group::notice_writes() {
  for (const auto& param : params_) param->whole.is_written();
}

void Group::merge_writes() {
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = *params_[i];
    const std::optional<Write> write = Write::merge(
        *site_.channel, param.title, param.whole.find_write(), param.spec.compute_dtype);
    if (!write) continue;
    param.whole.settle(write);
    if (!gathered_) param.whole.release();
    // The whole has this write already, so it must not count as outdated.
    param.shard.edit_watch().stop_watching_memory();
    write->apply_to_shard(param.shard.values(), param.spec.split, site_.position.shard());
    if (is_kept()) param.shard.edit_watch().watch_memory();
    bank().publish(i);
  }
}

void Group::keep_own_writes() {
  follow_assignments();
  for (const auto& param : params_) {
    if (!param->whole.is_written()) continue;
    const OwnWork own_work;
    const std::optional<Write> write = param->whole.find_write();
    if (!write) continue;
    param->whole.settle(write);
    if (!gathered_) param->whole.release();
    write->apply_to_shard(param->shard.values(), param->spec.split, site_.position.shard());
    param->shard.note_unpublished();
    write_record_ += concat(param->title, ' ', to_hex(write->fingerprint()), '\n');
  }
}

void Group::discard_writes() {
  misassigned_.clear();
  for (const auto& param : params_) {
    param->whole.settle({});
    if (!gathered_) param->whole.release();
  }
}

}  // namespace shardkit::fsdp
