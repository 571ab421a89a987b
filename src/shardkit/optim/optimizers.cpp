#include "shardkit/optim/optimizers.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/placement.h"
#include "shardkit/optim/fused.h"
#include "shardkit/optim/muon.h"

namespace shardkit::optim {
namespace {

template <typename Theirs, typename Ours>
Theirs adam_options(const Ours& o) {
  return Theirs(o.lr).betas(o.betas).eps(o.eps).weight_decay(o.weight_decay).amsgrad(o.amsgrad);
}

torch::optim::AdamWOptions to_torch(const AdamWOptions& options) {
  return adam_options<torch::optim::AdamWOptions>(options);
}

torch::optim::AdamOptions to_torch(const AdamOptions& options) {
  return adam_options<torch::optim::AdamOptions>(options);
}

torch::optim::SGDOptions to_torch(const SGDOptions& o) {
  return torch::optim::SGDOptions(o.lr)
      .momentum(o.momentum)
      .dampening(o.dampening)
      .weight_decay(o.weight_decay)
      .nesterov(o.nesterov);
}

MuonGroupOptions to_torch(const MuonOptions& options) {
  return MuonGroupOptions(options);
}

const std::vector<torch::optim::OptimizerParamGroup> kNoGroups;

template <typename Options>
auto first_options(const std::vector<ParamGroup<Options>>& groups) {
  if (groups.empty()) fail("optimizer: there are no parameter groups");
  return to_torch(groups[0].options);
}

/// No unit reduces a plain parameter beside the shards, so its copies would drift apart unless the
/// program does. Returns whether that is settled, which it is not while all gradients are zero.
bool check_plain_gradients(const torch::optim::Optimizer& optimizer) {
  std::shared_ptr<comm::MeshState> mesh;
  std::vector<at::Tensor> plain;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& param : group.params()) {
      const auto placement = comm::placement_of(param);
      if (placement) mesh = placement->mesh.lock();
      if (!placement && param.requires_grad() && !comm::is_ignored(param)) plain.push_back(param);
    }
  }
  if (!mesh || plain.empty()) return true;
  double sum = 0;
  for (const at::Tensor& param : plain) {
    if (param.grad().defined()) sum += param.grad().abs().sum().item<double>();
  }
  if (mesh->channel->all_equal("step", WireWriter().put(sum).take())) return sum != 0;
  fail("step: ranks have different gradients for parameters that lie in no unit, the first of ",
       plain[0].sizes(), ". Call fully_shard on the module that holds them, and list in `ignored` ",
       "what each rank is to train by itself");
}

/// The parameters of a group that have gradients, counted as edited, which fused kernels forget.
std::vector<at::Tensor> about_to_step(const torch::optim::OptimizerParamGroup& group) {
  std::vector<at::Tensor> params;
  for (const at::Tensor& param : group.params()) {
    if (!param.grad().defined()) continue;
    // This throws for a gradient that is incomplete. Fused kernels would not ask so.
    if (param.grad().has_storage()) param.grad().storage().data();
    torch::autograd::impl::bump_version(param);
    params.push_back(param);
  }
  return params;
}

template <typename State>
State& state_of(torch::optim::Optimizer& optimizer, const at::Tensor& param) {
  auto& state = optimizer.state()[param.unsafeGetTensorImpl()];
  if (!state) state = std::make_unique<State>();
  return static_cast<State&>(*state);
}

/// Makes a missing state tensor, and says whether it did.
bool ensure(at::Tensor& state, const at::Tensor& param) {
  if (state.defined()) return false;
  state = at::zeros_like(param, at::MemoryFormat::Contiguous);
  return true;
}

template <typename AnyAdam, bool kDecoupled = std::same_as<AnyAdam, torch::optim::AdamW>>
void step_all(AnyAdam& optimizer) {
  using Options =
      std::conditional_t<kDecoupled, torch::optim::AdamWOptions, torch::optim::AdamOptions>;
  using State =
      std::conditional_t<kDecoupled, torch::optim::AdamWParamState, torch::optim::AdamParamState>;
  for (const auto& group : optimizer.param_groups()) {
    const auto& options = static_cast<const Options&>(group.options());
    std::vector<AdamTensors> tensors;
    for (const at::Tensor& param : about_to_step(group)) {
      auto& state = state_of<State>(optimizer, param);
      ensure(state.exp_avg(), param);
      ensure(state.exp_avg_sq(), param);
      if (options.amsgrad()) ensure(state.max_exp_avg_sq(), param);
      tensors.push_back({param, param.grad(), state.exp_avg(), state.exp_avg_sq(),
                         state.max_exp_avg_sq(), ++state.step()});
    }
    const auto [beta1, beta2] = options.betas();
    adam_step({.lr = options.lr(),
               .beta1 = beta1,
               .beta2 = beta2,
               .eps = options.eps(),
               .weight_decay = options.weight_decay(),
               .amsgrad = options.amsgrad(),
               .decoupled = kDecoupled},
              tensors);
  }
}

void step_all(torch::optim::SGD& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    const auto& options = static_cast<const torch::optim::SGDOptions&>(group.options());
    std::vector<SgdTensors> tensors;
    for (const at::Tensor& param : about_to_step(group)) {
      tensors.push_back({param, param.grad()});
      if (options.momentum() == 0) continue;
      at::Tensor& buffer =
          state_of<torch::optim::SGDParamState>(optimizer, param).momentum_buffer();
      tensors.back().first = ensure(buffer, param);
      tensors.back().momentum_buffer = buffer;
    }
    sgd_step({options.lr(), options.momentum(), options.dampening(), options.weight_decay(),
              options.nesterov()},
             tensors);
  }
}

void step_all(MuonBase& optimizer) {
  optimizer.MuonBase::step(nullptr);
}

}  // namespace

/// A step for each mesh, and one for the plain parameters on each device.
struct MuonBase::Steps {
  struct OnMesh {
    std::shared_ptr<comm::MeshState> mesh;
    at::Device device;
    MuonStep step{mesh};
    std::map<layout::Shape, size_t> layouts;
    std::vector<MuonTensors> tensors;
  };

  /// Also gives the number of its layout. Every rank must call it.
  std::pair<OnMesh&, size_t> find(const at::Tensor& param) {
    const auto placement = comm::placement_of(param);
    const auto mesh = placement ? placement->mesh.lock() : nullptr;
    if (placement && !mesh) fail("Muon: the mesh of these parameters no longer exists");
    auto found = std::ranges::find_if(all, [&](const OnMesh& each) {
      return each.mesh == mesh && each.device == param.device();
    });
    OnMesh& on = found != all.end() ? *found : all.emplace_back(mesh, param.device());
    const layout::Shape shape = placement ? placement->shape : param.sizes().vec();
    if (!on.layouts.contains(shape)) {
      const layout::Box box = placement ? placement->box : layout::Box::whole(shape);
      on.layouts.emplace(shape, on.step.add_layout(shape, {{box, layout::Shape(shape.size())}}));
    }
    return {on, on.layouts[shape]};
  }

  std::deque<OnMesh> all;
};

MuonBase::MuonBase(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const MuonGroupOptions& defaults)
    : Optimizer(groups, defaults.clone()), steps_(std::make_shared<Steps>()) {
  check_muon_options(defaults);
}

at::Tensor MuonBase::step(LossClosure /*closure*/) {
  for (Steps::OnMesh& on : steps_->all) on.tensors.clear();
  size_t position = 0;
  for (const auto& group : param_groups()) {
    about_to_step(group);
    for (const at::Tensor& param : group.params()) {
      const auto [on, layout] = steps_->find(param);
      ++position;
      if (!param.grad().defined()) continue;
      at::Tensor& buffer = state_of<MuonParamState>(*this, param).momentum_buffer;
      ensure(buffer, param);
      on.tensors.push_back({param, param.grad(), buffer, layout, position,
                            dynamic_cast<const MuonGroupOptions&>(group.options())});
    }
  }
  for (Steps::OnMesh& on : steps_->all) on.step.run(std::exchange(on.tensors, {}));
  return {};
}

void MuonBase::save(torch::serialize::OutputArchive& /*archive*/) const {
  fail("Muon has no form for torch::save; use shardkit::checkpoint::save");
}

void MuonBase::load(torch::serialize::InputArchive& /*archive*/) {
  fail("Muon has no form for torch::load; use shardkit::checkpoint::load");
}

Muon::Muon(const std::vector<ParamGroup<MuonOptions>>& groups) : Fused(groups) {
  for (const auto& group : groups) {
    for (const at::Tensor& param : group.params) check_muon_shape(param.sizes().vec());
  }
}

template <typename Base, typename Options>
Fused<Base, Options>::Fused(const std::vector<ParamGroup<Options>>& groups)
    : Base(kNoGroups, first_options(groups)) {
  std::unordered_map<const c10::TensorImpl*, size_t> group_of;
  for (size_t g = 0; g < groups.size(); ++g) {
    const auto options = to_torch(groups[g].options);
    const Base checks_the_options(kNoGroups, options);
    std::vector<at::Tensor> params;
    for (const at::Tensor& param : groups[g].params) {
      const auto [entry, is_new] = group_of.try_emplace(param.unsafeGetTensorImpl(), g);
      if (entry->second != g)
        fail("optimizer: a parameter is in groups ", entry->second, " and ", g);
      if (is_new) params.push_back(param);
    }
    this->add_param_group(std::move(params));
    // Afterwards, since LibTorch would replace a value that equals its default by the first
    // group's.
    this->param_groups().back().set_options(
        std::make_unique<std::remove_const_t<decltype(options)>>(options));
  }
}

template <typename Base, typename Options>
at::Tensor Fused<Base, Options>::step(torch::optim::Optimizer::LossClosure closure) {
  at::Tensor loss;
  if (const at::AutoGradMode with_gradients(true); closure) loss = closure();
  plain_gradients_agree_ = plain_gradients_agree_ || check_plain_gradients(*this);
  step_all(static_cast<Base&>(*this));
  return loss;
}

template class Fused<torch::optim::AdamW, AdamWOptions>;
template class Fused<torch::optim::Adam, AdamOptions>;
template class Fused<torch::optim::SGD, SGDOptions>;
template class Fused<MuonBase, MuonOptions>;

}  // namespace shardkit::optim
