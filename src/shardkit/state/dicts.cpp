#include "shardkit/state/dicts.h"

#include <ATen/ATen.h>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/state/describe.h"
#include "shardkit/state/exchange.h"
#include "shardkit/state/optimizer_dict.h"

namespace shardkit::state {
namespace {

Walk walk_of(const torch::nn::Module& model, const StateDictOptions& options, bool loading) {
  const std::optional<Mesh> mesh = options.mesh ? options.mesh : find_mesh(model);
  return {.modules = {{"", &model}}, .rank = mesh ? mesh->rank() : 0, .loading = loading};
}

/// The state dict of `described`, whose tensors are in `source`, gathered or offloaded if asked.
StateDict finish(Described described, const StateDict& source, const torch::nn::Module& model,
                 const StateDictOptions& options) {
  StateDict dict{.request = std::move(described.request)};
  dict.tree = dict.adopt(std::move(described.node), source);
  const std::optional<Mesh> mesh =
      options.full_state_dict ? std::optional(choose_mesh(model, options.mesh)) : std::nullopt;
  const bool keep = !mesh || !options.cpu_offload || mesh->rank() == 0;
  for (LocalTensor& tensor : dict.tensors) {
    const at::Device device = options.cpu_offload ? at::Device(at::kCPU) : tensor.local.device();
    if (mesh && tensor.sharded) {
      const at::Tensor full = gather_full(tensor, *mesh->state()->channel, keep, device);
      if (keep) tensor = LocalTensor::full(full, tensor.role);
    } else {
      tensor.local = tensor.local.detach().to(device);
    }
  }
  return keep ? dict : StateDict{.request = {LoadMode::kNothing}};
}

bool is_ignored(const at::Tensor& tensor, Role role, const StateDictOptions& options) {
  return options.ignore_frozen_params && role == Role::kParameter && !tensor.requires_grad();
}

/// Plans what one call of a setter will do, and does it once all is known to fit.
class Setter {
 public:
  Setter(const torch::nn::Module& model, const StateDictOptions& options)
      : model_(model), options_(options), present_(walk_of(model, options, /*loading=*/true)) {
    if (options.broadcast_from_rank0) mesh_ = choose_mesh(model, options.mesh);
  }

  IncompatibleKeys plan_model(const StateDict& dict) {
    const Dict given = receive(dict).as_dict();
    IncompatibleKeys keys;
    Dict known;
    for (const ModelEntry& entry : model_entries(model_)) {
      known.set(entry.name, {});
      const Value* node = given.find(entry.name);
      if (node == nullptr) {
        if (!is_ignored(entry.tensor, entry.role, options_))
          keys.missing_keys.push_back(entry.name);
      } else if (entry.extra == nullptr) {
        plan_copies(present_.out.add(LocalTensor::of(entry.tensor)), *node, entry.name);
      } else {
        if (mesh_) receive_in_full(*node);
        Described extra = describe(*entry.extra, present_, entry.name);
        plan_copies(extra.node, *node, entry.name, &extra.request);
        plan_object(entry.name, std::move(extra), *node);
      }
    }
    for (const auto& [key, node] : given) {
      if (known.find(key) == nullptr) keys.unexpected_keys.push_back(format::child_path("", key));
    }
    if (!options_.strict) return keys;
    for (const std::string& key : keys.missing_keys) report(key, "is missing from the state dict");
    for (const std::string& key : keys.unexpected_keys) report(key, "is not in the model");
    return keys;
  }

  void plan_optimizers(const Optimizers& optimizers, const StateDict& dict) {
    Described all = describe_optimizers(optimizers.all, present_, "optimizer", options_.strict);
    plan_object("optimizer", std::move(all), receive(dict));
  }

  void apply() {
    if (mesh_) restore_.findings.agree(channel(), kSet);
    restore_.findings.throw_problems(kSet);
    Change undo;
    if (mesh_ ? channel().any(kSet, present_.has_own_setters) : present_.has_own_setters) {
      const Described objects = describe_children({}, std::move(objects_));
      present_.out.tree = objects.node;
      undo = plan_undo(objects.restore, present_.out);
    }
    apply_or_undo([&] { mesh_ ? apply_broadcast() : restore_.apply(); }, undo);
  }

 private:
  static constexpr std::string_view kSet = "set_state_dict";

  [[nodiscard]] Channel& channel() const { return *mesh_->state()->channel; }

  void report(const std::string& key, const std::string& what) {
    restore_.findings.problems.push_back(concat(quote(key), " ", what));
  }

  void plan_object(const std::string& key, Described object, const Value& given) {
    restore_.plan(object.restore, given);
    objects_.emplace_back(key, std::move(object));
  }

  /// The tree of `dict`, or of rank 0's, with its tensors added to `given_`.
  Value receive(const StateDict& dict) {
    if (!mesh_ && dict.request.mode == LoadMode::kNothing)
      fail(kSet, ": only rank 0 holds this state dict; set broadcast_from_rank0");
    const StateDict received = mesh_ ? broadcast_outline(dict, channel()) : dict;
    Value tree = given_.adopt(received.tree, received);
    for (size_t i = sources_.size(); i < given_.tensors.size(); ++i)
      sources_.push_back(given_.tensors[i].local);
    return tree;
  }

  /// Gives the tensors below `node` memory on every rank, since a container may keep them.
  void receive_in_full(const Value& node) {
    format::for_each_tensor(node, [&](const std::string& /*path*/, const Value& found) {
      LocalTensor& tensor = given_.tensors[found.tensor_index()];
      tensor.local = at::empty(tensor.shape, tensor.local.scalar_type());
      restore_.copies.push_back({tensor, found.tensor_index()});
    });
  }

  /// Plans the copies into the tensors below `own` that must be filled where they are.
  void plan_copies(const Value& own, const Value& given, const std::string& path,
                   const Request* request = nullptr) {
    if (request != nullptr && (request->mode == LoadMode::kAsSaved || request->optimizer)) return;
    if (own.is(Value::Kind::kPerRank)) {
      report(path, "is a PerRank value, which only checkpoint::load restores");
    } else if (own.is(Value::Kind::kTensor) && given.is(Value::Kind::kTensor)) {
      plan_copy(present_.out.leaf(own), given, path);
    } else if (own.is(Value::Kind::kDict) && given.is(Value::Kind::kDict)) {
      for (const auto& [key, value] : own.as_dict()) {
        const std::string below = format::child_path(path, key);
        const Value* found = given.as_dict().find(key);
        if (found == nullptr) report(below, "is missing from the state dict");
        if (found != nullptr)
          plan_copies(value, *found, below, request ? request->find(key) : nullptr);
      }
    } else {
      report(path, concat("is a ", format::kind_name(given.kind()), " in the state dict but a ",
                          format::kind_name(own.kind()), " in the model"));
    }
  }

  void plan_copy(const LocalTensor& target, const Value& node, const std::string& path) {
    const LocalTensor& source = given_.leaf(node);
    if (source.shape != target.shape) {
      report(path, concat("is ", layout::to_string(source.shape), " in the state dict but ",
                          layout::to_string(target.shape), " in the model"));
    } else if (target.local.is_meta()) {
      report(path, "is on the meta device in the model, with no memory to fill");
    } else if (!source.covers(target)) {
      report(path,
             "is sharded differently in the state dict and the model; go through a checkpoint");
    } else {
      restore_.copies.push_back({target, node.tensor_index()});
    }
  }

  /// Every tensor is sent, since ranks may want different ones, as pipeline stages do.
  void apply_broadcast() {
    std::vector<std::vector<LocalTensor>> targets(sources_.size());
    for (const auto& [target, source] : restore_.copies) targets[source].push_back(target);
    const at::Tensor buffer = at::empty({0}, at::kByte);
    for (size_t i = 0; i < sources_.size(); ++i)
      broadcast_full(sources_[i], targets[i], send_over(channel()), buffer);
    channel().fail_together(kSet, [&] { apply_all(restore_.changes); });
  }

  const torch::nn::Module& model_;
  const StateDictOptions& options_;
  std::optional<Mesh> mesh_;  ///< Only for a broadcast.
  Walk present_;              ///< Has the tensors that the model and `objects_` hold now.
  std::vector<std::pair<std::string, Described>> objects_;
  StateDict given_;
  std::vector<at::Tensor> sources_;  ///< The tensors of `given_`, as they were received.
  Restore restore_{.loaded = given_, .may_keep_tensors = false};
};

}  // namespace

StateDict get_model_state_dict(const torch::nn::Module& model, const StateDictOptions& options) {
  Walk walk = walk_of(model, options, /*loading=*/false);
  const Value all = describe_model(model, walk, "").node;
  Dict kept;
  for (const auto& [key, node] : all.as_dict()) {
    const LocalTensor* tensor = node.is(Value::Kind::kTensor) ? &walk.out.leaf(node) : nullptr;
    if (tensor == nullptr || !is_ignored(tensor->local, tensor->role, options)) kept.set(key, node);
  }
  return finish({std::move(kept)}, walk.out, model, options);
}

StateDict get_optimizer_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                                   const StateDictOptions& options) {
  Walk walk = walk_of(model, options, /*loading=*/false);
  Described described = describe_optimizers(optimizers.all, walk, "optimizer");
  OptimizerRequest& request = described.request.optimizer.value();
  request.flat = options.flatten_optimizer_state_dict;
  if (request.flat) described.node = flatten(described.node.as_dict());
  for (ParameterRequest& parameter : request.parameters) {
    const at::TensorOptions meta = parameter.tensor.local.options().device(at::kMeta);
    if (options.full_state_dict)
      parameter.tensor = LocalTensor::full(at::empty(parameter.tensor.shape, meta));
  }
  return finish(std::move(described), walk.out, model, options);
}

StateDicts get_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                          const StateDictOptions& options) {
  return {get_model_state_dict(model, options),
          get_optimizer_state_dict(model, optimizers, options)};
}

IncompatibleKeys set_model_state_dict(const torch::nn::Module& model, const StateDict& dict,
                                      const StateDictOptions& options) {
  Setter setter(model, options);
  IncompatibleKeys keys = setter.plan_model(dict);
  setter.apply();
  return keys;
}

void set_optimizer_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                              const StateDict& dict, const StateDictOptions& options) {
  Setter setter(model, options);
  setter.plan_optimizers(optimizers, dict);
  setter.apply();
}

IncompatibleKeys set_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                                const StateDicts& dicts, const StateDictOptions& options) {
  Setter setter(model, options);
  IncompatibleKeys keys = setter.plan_model(dicts.model);
  setter.plan_optimizers(optimizers, dicts.optimizer);
  setter.apply();
  return keys;
}

}  // namespace shardkit::state
