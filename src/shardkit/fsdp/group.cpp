// A group's shards and wholes. Its gradients are in group_gradients.cpp.
#include "shardkit/fsdp/group.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {

Group::Group(uint32_t id, size_t first_mark, std::vector<ParamInit> params, GroupOptions options,
             Site site)
    : id_(id), first_mark_(first_mark), options_(options), site_(std::move(site)) {
  for (ParamInit& init : params) {
    const at::ScalarType dtype = init.face->leaf().scalar_type();
    params_.push_back({.name = std::move(init.name),
                       .face = std::move(init.face),
                       .spec = {std::move(init.split), dtype, dtype, dtype}});
  }
}

void Group::set_name(const std::string& name) {
  name_ = name;
  for (Param& param : params_) {
    param.released_message = concat(
        "shardkit: ", quote(param.name), " of unit ", quote(name_), " was used while it is not ",
        "gathered. Call the unit itself, not a module or method inside it. If the loss uses a ",
        "tensor that the unit stores, return that tensor too, or set reshard_after_forward to "
        "false");
    if (!gathered_ && param.blank.defined()) tensor::release(param.blank, param.released_message);
  }
}

at::Device Group::home() const {
  return options_.offload ? at::Device(at::kCPU) : site_.device;
}

bool Group::is_on_meta() const {
  return std::ranges::any_of(params_, [](const Param& p) { return p.face->leaf().is_meta(); });
}

bool Group::inspect(std::string& signature) {
  bool stale = !trusted_;
  for (Param& param : params_) {
    param.face->refresh();
    const at::Tensor leaf = param.face->leaf();
    const at::Tensor local = param.face->local_of(leaf);
    param.in_reductions |= leaf.requires_grad();
    param.edits = leaf.unsafeGetTensorImpl()->version_counter();
    param.inspected_edits = static_cast<uint32_t>(tensor::version_of(leaf));
    signature += {static_cast<char>(param.in_reductions), static_cast<char>(local.scalar_type())};
    if (!param.shard.defined() || !local.is_alias_of(param.shard) || !local.is_contiguous() ||
        local.sizes() != param.shard.sizes() || local.dtype() != param.shard.dtype()) {
      check_shard(param, local);
      stale = true;
    }
  }
  return stale;
}

const std::string* Group::edited_leaf() const {
  const auto edited = std::ranges::find_if(params_, [](const Param& param) {
    return param.edits.enabled() && param.edits.current_version() != param.inspected_edits;
  });
  return edited == params_.end() ? nullptr : &edited->name;
}

void Group::check_shard(const Param& param, const at::Tensor& local) const {
  const std::string who = concat(quote(param.name), " of unit ", quote(name_));
  if (local.is_meta()) {
    fail(who, " is still on the meta device; call to_empty() and then initialise or load it");
  }
  if (local.device() != home()) fail(who, " is on ", local.device(), " but must be on ", home());
  const layout::Shape expected = param.spec.split.box(site_.position.shard()).sizes;
  if (local.sizes() != at::IntArrayRef(expected)) {
    fail("the shard of ", who, " is ", local.sizes(), " but must be ", layout::to_string(expected));
  }
}

void Group::adopt() {
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_grad;
  drop_wholes();
  const auto changed_dtype = [](const Param& p) {
    return p.face->leaf().scalar_type() != p.spec.dtype;
  };
  if (!bank_ || std::ranges::any_of(params_, changed_dtype)) allocate();
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = params_[i];
    const at::Tensor local = param.face->local_of(param.face->leaf());
    param.shard = bank_->hold(i, local);
    local.set_data(param.shard);
  }
  agree_on_scalars();
  if (site_.position.replicas > 1) bank_->copy_first_replica();
  trusted_ = true;
}

void Group::allocate() {
  comm::BankSpec spec{
      .home = home(), .pin_memory = options_.pin_memory, .keep_across = options_.keep_across};
  whole_bytes_ = foreign_bytes_ = 0;
  for (Param& param : params_) {
    const at::ScalarType dtype = param.face->leaf().scalar_type();
    const bool cast = c10::isFloatingType(dtype);
    const at::ScalarType compute = cast ? options_.param_dtype.value_or(dtype) : dtype;
    param.spec = {param.spec.split, dtype, compute,
                  cast ? options_.reduce_dtype.value_or(compute) : dtype};
    spec.params.push_back(param.spec);
    make_whole(param, compute);
    const auto bytes = static_cast<int64_t>(param.blank.nbytes());
    whole_bytes_ += bytes;
    foreign_bytes_ +=
        bytes - param.spec.split.numel(site_.position.shard()) * param.blank.element_size();
  }
  bank_ = site_.transport->allocate(std::move(spec), site_.pool);
}

void Group::make_whole(Param& param, at::ScalarType dtype) {
  param.blank = tensor::over(at::DataPtr(nullptr, site_.device), param.spec.split.shape(), dtype);
  param.whole = param.face->make_whole(param.blank);
  tensor::release(param.blank, param.released_message);
}

/// Every rank has a copy of a scalar, and ranks may have been seeded differently.
void Group::agree_on_scalars() {
  for (const Param& param : params_) {
    if (!param.spec.split.is_scalar()) continue;
    const at::Tensor value = param.shard.to(at::kCPU, param.spec.dtype, false, /*copy=*/true);
    const std::string first = site_.channel->broadcast(
        "fully_shard", {static_cast<const char*>(value.const_data_ptr()), value.nbytes()});
    std::memcpy(value.mutable_data_ptr(), first.data(), value.nbytes());
    param.shard.copy_(value);
  }
}

comm::Bank& Group::bank() const {
  if (!bank_) fail("unit ", quote(name_), " is still on the meta device");
  return *bank_;
}

bool Group::backs(const at::Tensor& tensor) const {
  return tensor.has_storage() && std::ranges::any_of(params_, [&](const Param& param) {
           return tensor.is_alias_of(param.blank);
         });
}

void Group::append_leaves(std::vector<at::Tensor>& leaves) const {
  for (const Param& param : params_) leaves.push_back(param.face->leaf());
}

void Group::append_wholes(std::vector<at::Tensor>& wholes) const {
  for (const Param& param : params_) wholes.push_back(param.whole);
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
    const at::Tensor& blank = params_[i].blank;
    wholes.push_back(gather ? tensor::over(std::move(memory[i]), blank.sizes(), blank.scalar_type())
                            : blank.clone());
  }
  return wholes;
}

UnitSummary Group::summary(bool reset) {
  UnitSummary summary = reset ? std::exchange(costs, {}) : costs;
  summary.name = name_;
  summary.whole_bytes = whole_bytes_;
  for (const Param& param : params_) {
    if (param.shard.defined()) summary.shard_bytes += static_cast<int64_t>(param.shard.nbytes());
  }
  return summary;
}

void Group::fill(comm::Gather& gather) {
  std::vector<at::DataPtr> memory = gather.take();
  for (size_t i = 0; i < params_.size(); ++i)
    tensor::refill(params_[i].blank, std::move(memory[i]));
  gathered_ = true;
}

void Group::release() {
  if (pins_ == 0 && !held_) drop_wholes();
}

void Group::drop_wholes() {
  kept_after_backward_ = false;
  if (!std::exchange(gathered_, false)) return;
  for (const Param& param : params_) tensor::release(param.blank, param.released_message);
  bank_->released();
}

void Group::release_if_outdated() {
  if (!gathered_) return;
  // Fused optimizers do not count their edits, but a step is followed by zero_grad.
  const auto may_have_stepped = [](const Param& param) {
    const at::Tensor leaf = param.face->leaf();
    return tensor::version_of(leaf) != param.leaf_version ||
           (param.got_gradient && !leaf.grad().defined());
  };
  const bool kept = held_ || (kept_after_backward_ && !settings.reshard_after_backward);
  if (!kept || std::ranges::any_of(params_, may_have_stepped)) drop_wholes();
}

void Group::pin(const std::shared_ptr<const Collect>& collect) {
  if (pins_ == 0 || collect) {
    for (size_t i = 0; i < params_.size(); ++i) {
      Param& param = params_[i];
      if (pins_ > 0 && param.collector) continue;
      const at::Tensor leaf = param.face->leaf();
      const bool trainable = leaf.requires_grad() && param.in_reductions;
      if (param.whole.requires_grad() != trainable) param.whole.set_requires_grad(trainable);
      follow_version(param, leaf);
      if (pins_ == 0) param.whole_version = tensor::version_of(param.whole);
      if (!trainable || !collect) continue;
      param.collector = divert_gradient(param.whole, leaf, [collect, i](at::Tensor gradient) {
        (*collect)(i, std::move(gradient));
      });
    }
  }
  ++pins_;
  update_faces();
}

void Group::unpin() {
  if (--pins_ > 0) return;
  // From here only graphs hold the leaves' autograd nodes, as they would in a plain model.
  for (Param& param : params_) param.collector = {};
  update_faces();
  undo_writes();
}

void Group::hold(bool held) {
  was_held_ |= std::exchange(held_, held);
  for (Param& param : params_) {
    param.got_gradient = false;
    if (held) follow_version(param, param.face->leaf());
  }
  update_faces();
}

/// So that autograd objects, as ever, to a graph whose weights have changed since forward.
void Group::follow_version(Param& param, const at::Tensor& leaf) {
  const int64_t version = tensor::version_of(leaf);
  if (std::exchange(param.leaf_version, version) == version) return;
  torch::autograd::impl::bump_version(param.whole);
  ++param.whole_version;
}

void Group::update_faces() {
  const bool wholes = pins_ > 0 || held_;
  if (std::exchange(showing_wholes_, wholes) == wholes && !was_held_) return;
  for (const Param& param : params_) param.face->show(wholes);
}

void Group::undo_writes() {
  for (const Param& param : params_) {
    // `weight.data = ...` gives it other memory, as cuDNN's RNNs do. No gather would reach it
    // again.
    const bool moved = !param.whole.key_set().has(c10::DispatchKey::Python) &&
                       !param.whole.is_alias_of(param.blank);
    if (moved) param.whole.set_data(param.blank);
    if (warned_ || (!moved && tensor::version_of(param.whole) == param.whole_version)) continue;
    warned_ = true;
    TORCH_WARN("shardkit: unit ", quote(name_), " wrote to ", quote(param.name),
               " while it ran. The write went to a gathered copy and is not kept; edit the "
               "parameter between steps instead");
  }
}

}  // namespace shardkit::fsdp
