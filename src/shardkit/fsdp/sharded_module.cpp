#include "shardkit/fsdp/sharded_module.h"

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/placement.h"
#include "shardkit/fsdp/engine.h"
#include "shardkit/fsdp/full_tensors.h"
#include "shardkit/fsdp/libtorch_binding.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/tensor_map.h"

namespace shardkit {
namespace fsdp {

struct Owner {
  std::weak_ptr<fsdp::Unit> unit;
  std::weak_ptr<LibTorchParam> param;
  size_t index = 0;  ///< In the unit.
};

}  // namespace fsdp

namespace {

using fsdp::LibTorchParam;
using fsdp::ModuleAccess;
using fsdp::Owner;

/// By both of a parameter's tensors, so that a tied weight is known wherever it is met again.
tensor::TensorMap<Owner>& owners() {
  static tensor::TensorMap<Owner> map;
  return map;
}

std::string describe_dtype(const std::optional<at::ScalarType>& dtype) {
  return dtype ? tensor::type_name(*dtype) : "unchanged";
}

}  // namespace

/// Finds what a module holds outside the units inside it, and changes nothing.
class ShardedModuleBase::Scan {
 public:
  struct Found {
    std::string name;
    at::Tensor tensor;
    std::vector<LibTorchParam::Entry> entries;
    std::optional<Owner> owner;
  };

  Scan(const std::shared_ptr<Module>& module, const ShardOptions& options) {
    for (const at::Tensor& tensor : options.ignored) ignored_.insert(tensor.unsafeGetTensorImpl());
    visit(module, "");
    lines.push_back(concat("param_dtype ", describe_dtype(options.mixed_precision.param_dtype),
                           " and reduce_dtype ",
                           describe_dtype(options.mixed_precision.reduce_dtype)));
    const Compression& compression = options.compression;
    if (compression.weights || compression.gradients) {
      lines.push_back(concat("compression of weights ", describe_dtype(compression.weights),
                             " and gradients ", describe_dtype(compression.gradients)));
      const MixedPrecision& precision = options.mixed_precision;
      std::vector dtypes = {precision.param_dtype.value_or(at::kFloat),
                            precision.reduce_dtype.value_or(at::kFloat)};
      for (const Found& each : found) dtypes.push_back(each.tensor.scalar_type());
      if (problem.empty()) problem = fsdp::compression_problem(compression, dtypes);
    }
    if (options.prefetch < 0)
      problem = concat("prefetch is ", options.prefetch, " but must be 0 or more");
  }

  std::vector<Found> found;
  std::vector<std::pair<std::string, std::shared_ptr<fsdp::Unit>>> children;
  std::vector<std::string> lines;
  std::string problem;
  std::vector<Snapshot> snapshots;
  std::vector<std::weak_ptr<ShardedModuleBase>> inner_units;

 private:
  void visit(const std::shared_ptr<Module>& module, const std::string& prefix) {
    snapshots.emplace_back(module, *module);
    const auto& entries = ModuleAccess::parameters_of(*module);
    for (size_t i = 0; i < entries.size(); ++i) {
      const at::Tensor& tensor = entries[i].value();
      if (!tensor.defined() || ignored_.contains(tensor.unsafeGetTensorImpl())) continue;
      const auto [at, is_new] = positions_.try_emplace(tensor.unsafeGetTensorImpl(), found.size());
      if (is_new) add(prefix + entries[i].key(), tensor);
      found[at->second].entries.push_back({module, i});
    }
    for (const auto& child : module->named_children()) {
      if (const auto sharded = std::dynamic_pointer_cast<ShardedModuleBase>(child.value())) {
        inner_units.push_back(sharded);
        children.emplace_back(prefix + child.key(), sharded->unit_);
      } else {
        visit(child.value(), prefix + child.key() + '.');
      }
    }
  }

  void add(const std::string& name, const at::Tensor& tensor) {
    found.push_back({name, tensor, {}, owners().find(tensor)});
    const std::optional<Owner>& owner = found.back().owner;
    lines.push_back(owner ? quote(name) + " tied to another unit"
                          : concat(quote(name), ' ', tensor::type_name(tensor.scalar_type()), ' ',
                                   tensor.sizes()));
    if (owner && (owner->unit.expired() || owner->param.expired())) {
      problem = quote(name) +
                " was sharded by a call whose result is gone; register and call "
                "what fully_shard returns";
    } else if (tensor.is_meta() || tensor.layout() != at::kStrided || !tensor.is_leaf()) {
      problem = quote(name) + " must be a dense leaf tensor with values";
    }
  }

  std::unordered_set<const c10::TensorImpl*> ignored_;
  std::unordered_map<const c10::TensorImpl*, size_t> positions_;
};

ShardedModuleBase::Snapshot::Snapshot(std::weak_ptr<Module> module, Module& of)
    : module(std::move(module)), parameters(ModuleAccess::parameters_of(of).size()) {
  for (const auto& child : of.children()) children.push_back(child);
}

bool ShardedModuleBase::Snapshot::fits(Module& of) const {
  const auto is_same = [](const auto& now, const auto& then) { return now == then.lock(); };
  return ModuleAccess::parameters_of(of).size() == parameters &&
         std::ranges::equal(of.children(), children, is_same);
}

ShardedModuleBase::ShardedModuleBase(std::shared_ptr<Module> inner, const Mesh& mesh,
                                     const ShardOptions& options)
    : inner_(std::move(inner)), options_(options) {
  take_parameters(mesh);
  unit_->reshard_after_forward = options.reshard_after_forward;
  unit_->prefetch = options.prefetch;
}

void ShardedModuleBase::take_parameters(const Mesh& mesh) {
  Scan scan(inner_, options_);
  fsdp::Unit::check_same_everywhere(mesh, scan.lines, scan.problem);

  const MixedPrecision& precision = options_.mixed_precision;
  const auto binding = std::make_shared<fsdp::LibTorchBinding>();
  fsdp::ParamList list{binding};
  const comm::Position& position = mesh.state()->position;
  std::vector<std::shared_ptr<fsdp::Unit>> tied_owners;
  for (Scan::Found& found : scan.found) {
    std::shared_ptr<LibTorchParam> param = found.owner ? found.owner->param.lock() : nullptr;
    const auto owner = param ? found.owner->unit.lock() : nullptr;
    const at::Tensor full = param ? param->unsharded : found.tensor;
    tensor::Split split(full.sizes().vec(), 0, position.shards);
    std::optional<size_t> previous;
    if (!param) {
      // Ranks may well have other seeds by the time that a parameter is added.
      if (unit_) fsdp::copy_from_first_rank(*mesh.state()->channel, full);
      param = std::make_shared<LibTorchParam>(
          full, split.shard_of(full.detach(), position.shard()).to(mesh.device()));
      const bool first_copy = split.is_scalar() ? position.rank == 0 : position.replica() == 0;
      comm::set_placement(param->sharded,
                          {split.shape(), split.box(position.shard()), first_copy, mesh.state()});
      fsdp::move_gradient_hooks(full, param->sharded, split, mesh);
    } else if (owner == unit_) {
      previous = found.owner->index;
    }
    param->add_entries(found.entries);
    if (owner && owner != unit_) {
      tied_owners.push_back(owner);
    } else {
      list.entries.push_back({std::move(found.name), std::move(split), previous});
      binding->params.push_back(std::move(param));
    }
  }
  if (unit_) {
    unit_->set_params(list);
  } else {
    unit_ =
        std::make_shared<fsdp::Unit>(mesh, fsdp::UnitInit{inner_->name(),
                                                          list,
                                                          {.param_dtype = precision.param_dtype,
                                                           .reduce_dtype = precision.reduce_dtype,
                                                           .compression = options_.compression}});
  }
  unit_->set_children(scan.children);
  unit_->set_tied_owners(tied_owners);
  for (size_t i = 0; i < binding->params.size(); ++i) {
    const auto& param = binding->params[i];
    owners().set(param->unsharded, {unit_, param, i});
    owners().set(param->sharded, {unit_, param, i});
  }
  for (const std::vector<at::Tensor>& unsharded : {inner_->buffers(), options_.ignored}) {
    for (const at::Tensor& tensor : unsharded) {
      if (tensor.defined() && tensor.device() != mesh.device())
        tensor.set_data(tensor.detach().to(mesh.device()));
    }
  }
  std::ranges::for_each(options_.ignored, comm::set_ignored);
  snapshots_ = std::move(scan.snapshots);
  inner_units_ = std::move(scan.inner_units);
  Module::operator=(*inner_);
}

void ShardedModuleBase::rescan() {
  if (!unit_->engine().is_idle()) return;
  if (!snapshots_.front().fits(*this)) {
    fail("a parameter or module was registered on the sharded ", quote(unit_->name()),
         " itself, whose forward would never use it; register it on its module()");
  }
  const bool unchanged = std::ranges::all_of(snapshots_, [](const Snapshot& snapshot) {
    const auto module = snapshot.module.lock();
    return module && snapshot.fits(*module);
  });
  if (!unchanged) {
    reshard();
    take_parameters(mesh());
  }
  for (const auto& weak : inner_units_) {
    if (const auto inner = weak.lock()) inner->rescan();
  }
}

Shards ShardedModuleBase::parameters(bool recurse) const {
  // An optimizer that is built from the result must get shards.
  const_cast<ShardedModuleBase*>(this)->rescan();
  std::unordered_set<const c10::TensorImpl*> seen;
  Shards all{Module::parameters(recurse)};
  std::erase_if(all,
                [&](const at::Tensor& t) { return !seen.insert(t.unsafeGetTensorImpl()).second; });
  return all;
}

void ShardedModuleBase::set_requires_gradient_sync(bool sync, bool recurse) {
  unit_->for_each(recurse, [&](fsdp::Unit& unit) { unit.group().gradients.settings.sync = sync; });
}

void ShardedModuleBase::set_reshard_after_forward(bool reshard, bool recurse) {
  unit_->for_each(recurse, [&](fsdp::Unit& unit) { unit.reshard_after_forward = reshard; });
}

void ShardedModuleBase::set_reshard_after_backward(bool reshard, bool recurse) {
  unit_->for_each(
      recurse, [&](fsdp::Unit& unit) { unit.group().unsharded.reshard_after_backward = reshard; });
}

void ShardedModuleBase::set_memory_budget(int64_t spare_bytes) {
  unit_->set_memory_budget(spare_bytes);
}

std::vector<UnitSummary> ShardedModuleBase::summary(bool reset) {
  std::vector<UnitSummary> units;
  std::unordered_set<const fsdp::Unit*> seen;
  unit_->for_each(/*recurse=*/true, [&](const fsdp::Unit& unit) {
    if (seen.insert(&unit).second) units.push_back(unit.group().summary(reset));
  });
  return units;
}

void ShardedModuleBase::unshard() {
  unit_->engine().unshard(*unit_);
}

void ShardedModuleBase::reshard() {
  unit_->engine().reshard(*unit_);
}

void ShardedModuleBase::reset_iter_state() {
  unit_->reset_iter_state();
}

const Mesh& ShardedModuleBase::mesh() const {
  return unit_->mesh();
}

void ShardedModuleBase::zero_grad(bool set_to_none) {
  // After `unshard` the modules list the unsharded parameters, and the gradients are in the shards.
  const bool held =
      std::ranges::any_of(unit_->groups(), [](auto& group) { return group->unsharded.is_held(); });
  for (const at::Tensor& shard : held ? unit_->sharded_params() : std::vector<at::Tensor>()) {
    at::Tensor& grad = shard.mutable_grad();
    if (grad.defined()) grad = set_to_none ? at::Tensor() : grad.detach().zero_();
  }
  Module::zero_grad(set_to_none);
}

void ShardedModuleBase::train(bool on) {
  inner_->train(on);
}

void ShardedModuleBase::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  reshard();
  inner_->to(device, dtype, non_blocking);
}

void ShardedModuleBase::to(torch::Dtype dtype, bool non_blocking) {
  reshard();
  inner_->to(dtype, non_blocking);
}

void ShardedModuleBase::to(torch::Device device, bool non_blocking) {
  reshard();
  inner_->to(device, non_blocking);
}

std::shared_ptr<torch::nn::Module> ShardedModuleBase::clone_with(const Wrap& wrap) const {
  const Scan scan(inner_, options_);
  // LibTorch's clone copies each registered tensor into the new module's member, so for the while
  // the entries must have the full shape. The values are copied afterwards, shard by shard.
  const auto show_stand_ins = [&](bool show) {
    for (const Scan::Found& found : scan.found) {
      const auto p = found.owner->param.lock();
      p->show(show ? at::zeros({}, p->sharded.options()).expand(p->unsharded.sizes()) : p->sharded);
    }
  };
  ShardOptions options = options_;
  std::shared_ptr<Module> copy;
  show_stand_ins(true);
  try {
    copy = inner_->clone();
  } catch (...) {
    show_stand_ins(false);
    throw;
  }
  show_stand_ins(false);

  const auto originals = named_parameters();
  const auto copies = copy->named_parameters();
  for (at::Tensor& ignored : options.ignored) {
    const auto is_it = [&](const auto& entry) { return entry.value().is_same(ignored); };
    const auto entry = std::ranges::find_if(originals, is_it);
    if (entry != originals.end()) ignored = copies[entry->key()];
  }
  const std::shared_ptr<ShardedModuleBase> clone = wrap(std::move(copy), mesh(), options);
  const at::NoGradGuard no_grad;
  for (const auto& entry : clone->named_parameters()) {
    entry.value().copy_(originals[entry.key()]);
    entry.value().set_requires_grad(originals[entry.key()].requires_grad());
  }
  return clone;
}

void ShardedModuleBase::clone_(Module& other, const std::optional<torch::Device>& device) {
  *this = dynamic_cast<ShardedModuleBase&>(*other.clone(device));
}

bool ShardedModuleBase::_forward_has_default_args() {
  return (*inner_.*ModuleAccess::has_default_args())();
}

unsigned int ShardedModuleBase::_forward_num_required_args() {
  return (*inner_.*ModuleAccess::num_required_args())();
}

std::vector<torch::nn::AnyValue> ShardedModuleBase::_forward_populate_default_args(
    std::vector<torch::nn::AnyValue>&& arguments) {
  return (*inner_.*ModuleAccess::populate_default_args())(std::move(arguments));
}

ShardedModuleBase::Scope::Scope(ShardedModuleBase& module) : unit_(*module.unit_) {
  module.rescan();
  call_ = unit_.engine().enter(unit_);
}

ShardedModuleBase::Scope::~Scope() {
  if (call_) unit_.engine().unwind(call_);
}

void ShardedModuleBase::Scope::finish(std::vector<at::Tensor> outputs, bool may_hide_more) {
  unit_.engine().leave(std::exchange(call_, nullptr), {std::move(outputs), may_hide_more});
}

}  // namespace shardkit
