// A group's shards. Its wholes are in group_wholes.cpp, and its gradients in group_gradients.cpp.
#include "shardkit/fsdp/group.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/fsdp/own_work.h"
#include "shardkit/fsdp/whole_values.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {
namespace {

/// A shard's first values, if they could be random and a repeat of them would be no design. Models
/// do repeat vectors, the rows of a matrix, and the experts in a stack of matrices.
std::string random_head_of(const at::Tensor& shard) {
  constexpr int64_t kCount = 16;
  if (!shard.is_floating_point() || shard.dim() < 2 || shard.dim() == 3 || shard.size(0) < 2 ||
      shard.numel() < kCount || shard[0].equal(shard[1])) {
    return {};
  }
  const at::Tensor head = shard.reshape(-1).slice(0, 0, kCount).to(at::kCPU, at::kDouble);
  const double* values = head.const_data_ptr<double>();
  if (!head.isfinite().all().item<bool>()) return {};
  if (std::set(values, values + kCount).size() < kCount - 2) return {};
  return tensor::to_bytes(head);
}

}  // namespace

void Group::set_params(std::vector<ParamInit> params, size_t first_mark) {
  const OwnWork own_work;
  keep_own_writes();
  held_ = false;
  drop_wholes();
  std::unordered_map<const Face*, std::shared_ptr<Param>> known;
  for (auto& param : params_) known.emplace(&param->shard.face(), param);
  params_.clear();
  for (ParamInit& init : params) {
    if (const auto found = known.find(init.face.get()); found != known.end()) {
      params_.push_back(found->second);
      params_.back()->name = init.name;
    } else {
      params_.push_back(std::make_shared<Param>(std::move(init)));
      params_.back()->sink = std::make_shared<const GradientSink>(
          [weak_group = weak_from_this(),
           weak_param = std::weak_ptr(params_.back())](at::Tensor gradient) {
            const auto group = weak_group.lock();
            const auto param = weak_param.lock();
            if (!group || !param) return;
            const std::shared_ptr<const Collect> collect = group->collect_;
            (*collect)(*group, *param, std::move(gradient));
          });
    }
  }
  first_mark_ = first_mark;
  bank_.reset();
  whole_bytes_ = foreign_bytes_ = 0;
  trusted_ = false;
  set_name(name_);
}

void Group::set_name(const std::string& name) {
  name_ = name;
  for (const auto& param : params_) {
    param->title = concat(quote(param->name), " of unit ", quote(name_));
    param->whole.set_message(
        concat("shardkit: ", param->title, " was used while it is not gathered. Call the unit ",
               "itself, not a module or method inside it. If the loss uses a tensor that the unit "
               "stores, return that tensor too, or set reshard_after_forward to false. If an "
               "optimizer holds it, build that after sharding, from the model's parameters()"));
  }
}

at::Device Group::home() const {
  return options_.offload ? at::Device(at::kCPU) : site_.device;
}

bool Group::is_on_meta() const {
  return std::ranges::any_of(params_, [](const auto& p) { return p->shard.leaf().is_meta(); });
}

Group::Findings Group::inspect(std::string& signature) {
  keep_own_writes();
  Findings found{.replaced = !trusted_};
  // An optimizer of any kind may have stepped. On a CPU it costs little to make sure.
  const bool compare = is_kept() && site_.device.is_cpu();
  for (const auto& param : params_) {
    Shard& shard = param->shard;
    const at::Tensor leaf = shard.leaf();
    const at::Tensor local = shard.face().local_of(leaf);
    follow_freezing(*param, leaf);
    param->in_reductions |= leaf.requires_grad();
    param->gate = leaf.requires_grad() && has_hooks(leaf) ? gate_of(leaf) : NodePtr();
    signature += {static_cast<char>(param->in_reductions), static_cast<char>(local.scalar_type())};
    const bool held = shard.holds(local);
    if (!held) check_shard(*param, local);
    if (!trusted_) param->set_after_sharding |= !held || shard.may_be_edited();
    found.replaced |= !held;
    found.outdated =
        found.outdated || found.replaced || shard.may_be_edited() ||
        (compare && !param->whole.matches(shard, param->spec.split, site_.position.shard()));
    shard.watch(leaf, local);
  }
  return found;
}

void Group::check_shard(const Param& param, const at::Tensor& local) const {
  const std::string& who = param.title;
  if (local.is_meta()) {
    fail(who, " is still on the meta device; call to_empty() and then initialise or load it");
  }
  if (local.device() != home()) fail(who, " is on ", local.device(), " but must be on ", home());
  const layout::Shape expected = param.shard.split().box(site_.position.shard()).sizes;
  if (local.sizes() != at::IntArrayRef(expected)) {
    fail("the shard of ", who, " is ", local.sizes(), " but must be ", layout::to_string(expected));
  }
}

void Group::adopt() {
  const OwnWork own_work;
  drop_wholes();
  bool changed = !bank_;
  std::string formats = "formats";
  for (const auto& param : params_) {
    const tensor::DimOrder before = param->shard.order();
    param->shard.follow_format();
    param->shard.face().restore_hooks();
    changed = changed || param->shard.order() != before ||
              param->shard.leaf().scalar_type() != param->spec.dtype;
    for (const int64_t dim : param->shard.order().dims()) formats += concat(' ', dim);
    formats += ',';
  }
  if (changed && !site_.channel->all_say("fully_shard", formats)) {
    fail("ranks differ in the memory formats of the parameters of unit ", quote(name_));
  }
  if (changed) allocate();
  for (size_t i = 0; i < params_.size(); ++i) hold_shard(i);
  agree_on_scalars();
  if (site_.position.replicas > 1) bank_->copy_first_replica();
  for (const auto& param : params_) {
    const at::Tensor leaf = param->shard.leaf();
    param->shard.watch(leaf, param->shard.face().local_of(leaf));
  }
  trusted_ = true;
}

void Group::hold_shard(size_t param) {
  Shard& shard = params_[param]->shard;
  shard.hold(options_.pin_memory && home() != site_.device);
  bank_->hold(param, shard.values());
}

void Group::allocate() {
  comm::BankSpec spec{.home = home(), .keep_across = options_.keep_across};
  whole_bytes_ = foreign_bytes_ = 0;
  for (const auto& param : params_) {
    const at::Tensor leaf = param->shard.leaf();
    const at::ScalarType dtype = leaf.scalar_type();
    const bool cast = c10::isFloatingType(dtype);
    const at::ScalarType compute = cast ? options_.param_dtype.value_or(dtype) : dtype;
    param->spec = {param->shard.order().to_memory(param->shard.split()), dtype, compute,
                   cast ? options_.reduce_dtype.value_or(compute) : dtype};
    spec.params.push_back(param->spec);
    param->whole.make(param->shard, compute, site_.device);
    param->leaf_required_grad = leaf.requires_grad();
    param->whole_required_grad = param->whole.tensor().requires_grad();
    const at::Tensor& values = param->whole.values();
    whole_bytes_ += static_cast<int64_t>(values.nbytes());
    foreign_bytes_ +=
        (values.numel() - param->spec.split.numel(site_.position.shard())) * values.element_size();
  }
  bank_ = site_.transport->allocate(std::move(spec), site_.pool);
}

/// Every rank has a copy of a scalar, and ranks may have been seeded differently.
void Group::agree_on_scalars() {
  for (const auto& param : params_) {
    if (param->spec.split.is_scalar()) copy_from_first_rank(*site_.channel, param->shard.values());
  }
}

void Group::check_shards_differ(bool drawn) const {
  if (site_.position.shards == 1) return;
  const OwnWork own_work;
  WireWriter heads;
  for (size_t i = 0; drawn && site_.position.rank < 2 && i < params_.size(); ++i) {
    const Param& param = *params_[i];
    heads.put_bytes(param.set_after_sharding ? random_head_of(param.shard.values()) : "");
  }
  site_.channel->combine("fully_shard", heads.take(), [&](auto lower, auto higher) {
    WireReader a(lower);
    WireReader b(higher);
    for (size_t i = 0; !a.done() && !b.done(); ++i) {
      if (const auto head = a.get_bytes(); b.get_bytes() != head || head.empty()) continue;
      fail("ranks 0 and 1 drew the same random numbers into their shards of ", params_[i]->title,
           ". Give each rank a seed of its own while it initialises shards, or initialise before "
           "sharding. If the rows are meant to repeat, call the model again");
    }
    return std::string();
  });
}

void Group::publish() {
  if (!site_.transport->gathers_locally()) return;
  for (size_t i = 0; i < params_.size(); ++i) bank().publish(i);
}

void Group::watch_memory() {
  for (const auto& param : params_) param->shard.edit_watch().watch_memory();
}

void Group::stop_watching_memory() {
  for (const auto& param : params_) param->shard.edit_watch().stop_watching_memory();
}

bool Group::may_be_edited() const {
  return std::ranges::any_of(params_, [](const auto& p) { return p->shard.may_be_edited(); });
}

bool Group::was_edited() const {
  return std::ranges::any_of(
      params_, [](const auto& p) { return p->shard.was_edited() || p->shard.is_unpublished(); });
}

bool Group::was_aliased() const {
  return std::ranges::any_of(params_,
                             [](const auto& p) { return p->shard.edit_watch().saw_alias(); });
}

bool Group::differs_from_shards() const {
  return std::ranges::any_of(params_, [&](const auto& p) {
    const bool suspect = p->shard.edit_watch().saw_write_access() ||
                         (site_.device.is_cpu() && p->shard.may_be_edited_unseen());
    return suspect && !p->whole.matches(p->shard, p->spec.split, site_.position.shard());
  });
}

void Group::follow_edits() {
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = *params_[i];
    const at::Tensor leaf = param.shard.leaf();
    const at::Tensor local = param.shard.face().local_of(leaf);
    if (!param.shard.holds(local)) {
      check_shard(param, local);
      if (local.scalar_type() != param.spec.dtype) {
        fail(param.title, " was given another dtype inside a forward; do that between steps");
      }
      hold_shard(i);
    }
    param.shard.watch(leaf, local);
  }
  publish();
  watch_memory();
}

void Group::note_step(const std::vector<size_t>& params) {
  check_synced(params);
  for (const size_t i : params) params_.at(i)->shard.note_step();
}

void Group::append_leaves(std::vector<at::Tensor>& leaves) const {
  for (const auto& param : params_) leaves.push_back(param->shard.leaf());
}

UnitSummary Group::summary(bool reset) {
  UnitSummary summary = reset ? std::exchange(costs, {}) : costs;
  summary.name = name_;
  summary.whole_bytes = whole_bytes_;
  for (const auto& param : params_) {
    const at::Tensor& shard = param->shard.values();
    if (shard.defined()) summary.shard_bytes += static_cast<int64_t>(shard.nbytes());
  }
  return summary;
}

}  // namespace shardkit::fsdp
