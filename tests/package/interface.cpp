// The C++ interface, name by name. A program written against a release keeps compiling, so lines
// are added here and none is changed. It is compiled and not run.
#include <shardkit/shardkit.h>
#include <torch/torch.h>

#include <chrono>
#include <map>
#include <string>
#include <vector>

namespace interface {
namespace {

namespace checkpoint = shardkit::checkpoint;
namespace optim = shardkit::optim;
namespace state = shardkit::state;
using Model = shardkit::Sharded<torch::nn::Linear>;

template <typename... Values>
void use(const Values&... /*values*/) {}

static_assert(std::derived_from<shardkit::Error, std::runtime_error>);

[[maybe_unused]] void meshes(const torch::Tensor& x) {
  using shardkit::TransportKind;
  use(TransportKind::kSharedMemory, TransportKind::kC10d, shardkit::Mesh::from_environment());
  const shardkit::MeshOptions options{.replicas = 1,
                                      .shards = 1,
                                      .transport = TransportKind::kAuto,
                                      .timeout = std::chrono::seconds(1),
                                      .device = torch::kCPU};
  const shardkit::Mesh mesh = shardkit::Mesh::from_environment(options);
  use(mesh.rank(), mesh.size(), mesh.replicas(), mesh.shards(), mesh.device(), mesh.transport());
  use(mesh.sum(x), mesh.mean(x), mesh.max(x));
  mesh.barrier();
}

[[maybe_unused]] void sharding(const shardkit::Mesh& mesh, const torch::Tensor& x) {
  const shardkit::MixedPrecision precision{.param_dtype = torch::kBFloat16,
                                           .reduce_dtype = torch::kFloat,
                                           .output_dtype = torch::kFloat,
                                           .cast_forward_inputs = true};
  const shardkit::ShardOptions options{
      .reshard_after_forward = true, .mixed_precision = precision, .prefetch = 1, .ignored = {x}};
  Model model = shardkit::fully_shard(torch::nn::Linear(1, 1), mesh, options);
  model = shardkit::fully_shard(std::make_shared<torch::nn::LinearImpl>(1, 1), mesh);
  shardkit::ShardedModule<torch::nn::LinearImpl>& module = *model;
  use(model(x), module.forward(x), module.invoke(&torch::nn::LinearImpl::forward, x));
  use(model.parameters(), module.module().weight, module.clone());

  shardkit::ShardedModuleBase& unit = module;
  unit.set_requires_gradient_sync(true, /*recurse=*/true);
  unit.set_reshard_after_forward(true, /*recurse=*/true);
  unit.set_reshard_after_backward(true, /*recurse=*/true);
  unit.set_memory_budget(0);
  unit.unshard();
  unit.reshard();
  unit.reset_iter_state();
  use(unit.parameters(/*recurse=*/true), unit.mesh(), shardkit::to_string(unit.summary()));
  const shardkit::UnitSummary costs = unit.summary(/*reset=*/true)[0];
  use(costs.name, costs.gathers, costs.reductions, costs.bytes_gathered, costs.bytes_reduced);
  use(costs.gather_seconds, costs.reduce_seconds, costs.shard_bytes, costs.whole_bytes);
}

[[maybe_unused]] void optimizers(const std::vector<torch::Tensor>& all) {
  const optim::AdamWOptions adamw{
      .lr = 1, .betas = {0, 0}, .eps = 1, .weight_decay = 0, .amsgrad = true};
  const optim::AdamOptions adam{
      .lr = 1, .betas = {0, 0}, .eps = 1, .weight_decay = 0, .amsgrad = true};
  const optim::SGDOptions sgd{
      .lr = 1, .momentum = 1, .dampening = 0, .weight_decay = 0, .nesterov = true};
  use(optim::AdamW(all, adamw).step(), optim::Adam(all, adam).step(), optim::SGD(all, sgd).step());
  const std::vector<optim::ParamGroup<optim::SGDOptions>> groups{{.params = all, .options = sgd}};
  use(optim::SGD(groups), optim::AdamW({{all, adamw}, {all, {}}}),
      optim::Adam({{all, adam}, {all, {}}}));
  use(optim::clip_grad_norm_(all, 1,
                             optim::ClipOptions{.norm_type = 2, .error_if_nonfinite = true}));
}

[[maybe_unused]] void muon_and_compression(const std::vector<torch::Tensor>& all) {
  const optim::MuonOptions muon{.lr = 1,
                                .weight_decay = 0,
                                .momentum = 0,
                                .nesterov = true,
                                .ns_coefficients = {1, 0, 0},
                                .eps = 1,
                                .ns_steps = 1,
                                .adjust_lr_fn = "original"};
  use(optim::Muon(all, muon).step(), optim::Muon({{all, muon}, {all, {}}}));
  const shardkit::Compression compression{.weights = torch::kInt8, .gradients = torch::kInt8};
  use(shardkit::ShardOptions{.compression = compression});
}

[[maybe_unused]] void state_dicts(Model& model, optim::SGD& optimizer) {
  const state::StateDictOptions options{.full_state_dict = true,
                                        .cpu_offload = true,
                                        .ignore_frozen_params = true,
                                        .strict = true,
                                        .broadcast_from_rank0 = true,
                                        .flatten_optimizer_state_dict = true,
                                        .mesh = model->mesh()};
  state::StateDict dict = state::get_model_state_dict(*model, options);
  const state::IncompatibleKeys keys = state::set_model_state_dict(*model, dict, options);
  use(keys.missing_keys, keys.unexpected_keys, dict.keys(), dict.tensor("weight"));
  dict = state::get_optimizer_state_dict(*model, {&optimizer, &optimizer}, options);
  state::set_optimizer_state_dict(*model, state::Optimizers(optimizer), dict, options);
  const state::StateDicts dicts = state::get_state_dict(*model, optimizer, options);
  use(dicts.model, dicts.optimizer, state::set_state_dict(*model, optimizer, dicts, options));

  shardkit::format::Dict& root = dict.tree.as_dict();
  root.set("tensor", dict.add(state::Leaf::of(torch::ones(1))));
  use(root.size(), root.empty(), root.find("key"), root.erase("key"));
  for (const auto& [key, value] : root) use(key, value);
  const shardkit::format::Value& value = root.at("key");
  use(value.kind(), value.is(shardkit::format::Value::Kind::kNone), value.items());
  use(value.as_bool(), value.as_int(), value.as_float(), value.as_string(), value.as_bytes());
  use(dict.leaf(value).local, dict.leaf(value).shape);
}

struct Loader : checkpoint::Stateful {
  checkpoint::State state() override { return {{"seen", seen}}; }
  void after_load() override {}
  std::map<std::string, std::vector<int64_t>> seen;
};

[[maybe_unused]] void checkpoints(Model& model, optim::SGD& optimizer, torch::Generator& random) {
  Loader loader;
  torch::Tensor tensor;
  checkpoint::StateDict dict;
  const std::vector<checkpoint::Entry> entries{{.key = "dict", .state = dict}};
  const checkpoint::State all{{"model", model},
                              {"optimizer", optimizer},
                              {"loader", loader},
                              {"tensor", tensor},
                              {"random", checkpoint::PerRank(random)},
                              {"text", "text"},
                              {"more", entries}};
  const auto warn = [](const std::string& /*warning*/) {};
  const checkpoint::Options options{.mesh = model->mesh(), .warn = warn};
  checkpoint::save(all, "path", options);
  checkpoint::load(all, "path", options);
  const checkpoint::Rename rename = checkpoint::rename_by_prefix({{"old", "new"}});
  const checkpoint::LoadResult left =
      checkpoint::load(all, "path", {.strict = false, .rename = rename});
  use(left.missing_keys, left.unexpected_keys,
      checkpoint::ManagerOptions{.incremental = true, .local = "local"});
  dict = checkpoint::read("path", {"key"}, options);
  const checkpoint::PendingSave pending = checkpoint::async_save(all, "path", options);
  if (!pending.done()) pending.wait();

  const checkpoint::ManagerOptions keeping{.keep_last = 1,
                                           .keep_best = 1,
                                           .metric = "loss",
                                           .higher_is_better = false,
                                           .background = true,
                                           .catch_sigterm = true,
                                           .warn = warn};
  checkpoint::Manager manager("root", model->mesh(), keeping);
  manager.save(all, 1, checkpoint::Manager::Metrics{{"loss", 1}});
  manager.snapshot(all, 1);
  manager.clear_snapshots();
  use(manager.resumed_from());
  manager.wait();
  use(manager.resume(all), manager.save_if_terminated(all, 1));
  use(manager.steps(), manager.best_step(), manager.path(1));
  checkpoint::heed_sigterm_only_from(1);
}

[[maybe_unused]] void conversion() {
  using checkpoint::Format;
  use(Format::kShardkit, Format::kDcp, Format::kSafetensors);
  const checkpoint::ConvertOptions options{.format = Format::kTorch,
                                           .include = {"model"},
                                           .exclude = {"*.bias"},
                                           .strip_prefix = "model",
                                           .dtype = torch::kBFloat16,
                                           .max_file_bytes = 1};
  const checkpoint::ConvertResult result = checkpoint::convert("from", "to", options);
  use(result.format, result.tensors, result.bytes, result.left_out, result.overflowed);
}

}  // namespace
}  // namespace interface
