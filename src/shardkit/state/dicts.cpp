#include "shardkit/state/dicts.h"

#include <ATen/ATen.h>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/state/exchange.h"
#include "shardkit/state/flatten.h"
#include "shardkit/state/model.h"
#include "shardkit/state/optimizer.h"

namespace shardkit::state {
namespace {

Walk walk_of(const torch::nn::Module& model, const StateDictOptions& options, bool loading) {
  const std::optional<Mesh> mesh = options.mesh ? options.mesh : find_mesh(model);
  return {.modules = {{"", &model}}, .rank = mesh ? mesh->rank() : 0, .loading = loading};
}

StateDict gather_or_offload(StateDict dict, const torch::nn::Module& model,
                            const StateDictOptions& options) {
  if (!options.full_state_dict && !options.cpu_offload) return dict;
  const std::optional<Mesh> mesh =
      options.full_state_dict ? std::optional(choose_mesh(model, options.mesh)) : std::nullopt;
  const bool keep = !mesh || !options.cpu_offload || mesh->rank() == 0;
  format::for_each_tensor(dict.tree, [&](const std::string& /*path*/, const Value& node) {
    Leaf& leaf = dict.tensors[node.tensor_index()];
    const at::Device device = options.cpu_offload ? at::Device(at::kCPU) : leaf.local.device();
    if (mesh && leaf.sharded) {
      const at::Tensor whole = gather_whole(leaf, *mesh->state()->channel, keep, device);
      if (keep) leaf = Leaf::whole(whole, leaf.role);
    } else {
      leaf.local = leaf.local.detach().to(device);
    }
  });
  return keep ? dict : StateDict{.request = request::nothing()};
}

bool is_ignored(const ModelEntry& entry, const StateDictOptions& options) {
  return options.ignore_frozen_params && entry.role == Role::kParameter &&
         !entry.tensor.requires_grad();
}

/// What one setter works from, and what it will do once all is known to fit.
class Setter {
 public:
  Setter(const torch::nn::Module& model, const StateDictOptions& options)
      : model_(model), options_(options) {
    if (options.broadcast_from_rank0) mesh_ = choose_mesh(model, options.mesh);
  }

  IncompatibleKeys plan_model(const StateDict& given) {
    StateDict dict = receive(given);
    IncompatibleKeys keys;
    Dict known;
    for (const ModelEntry& entry : model_entries(model_)) {
      known.set(entry.name, {});
      const Value* node = dict.tree.as_dict().find(entry.name);
      if (node == nullptr) {
        if (!is_ignored(entry, options_)) keys.missing_keys.push_back(entry.name);
      } else if (entry.extra != nullptr) {
        plan_extra(entry, *node, dict);
      } else if (!node->is(Value::Kind::kTensor)) {
        report(entry.name, concat("is ", format::to_string(*node), " and not a tensor"));
      } else {
        plan_copy(entry.name, Leaf::of(entry.tensor), dict.leaf(*node));
      }
    }
    for (const std::string& key : dict.keys()) {
      if (known.find(key) == nullptr) keys.unexpected_keys.push_back(key);
    }
    if (!options_.strict) return keys;
    for (const std::string& key : keys.missing_keys) report(key, "is missing from the state dict");
    for (const std::string& key : keys.unexpected_keys) report(key, "is not in the model");
    return keys;
  }

  void plan_optimizers(const Optimizers& optimizers, const StateDict& given) {
    StateDict dict = receive(given);
    Walk walk = walk_of(model_, options_, /*loading=*/true);
    const Described described =
        describe_optimizers(optimizers.all, walk, "optimizer",
                            {.strict = options_.strict, .adopt_tensors = mesh_.has_value()});
    if (dict.tree.as_dict().find("param_groups") == nullptr)
      dict.tree = unflatten_optimizer(dict.tree, described.node);
    const Value* states = dict.tree.as_dict().find("state");
    if (mesh_ && states != nullptr) {
      const Dict& marks = described.node.inner().as_dict().at("state").as_dict();
      for (const auto& [name, fields] : states->as_dict()) {
        const Value* mark = marks.find(name);
        if (mark != nullptr) scatter_below(fields, dict, &walk.out.leaf(mark->inner().items()[0]));
      }
    }
    restore(described, dict.tree, dict);
  }

  void apply() {
    if (mesh_) findings_.agree(channel(), "set_state_dict");
    findings_.throw_problems("set_state_dict");
    for (const auto& change : changes_) change();
  }

 private:
  [[nodiscard]] Channel& channel() const { return *mesh_->state()->channel; }

  void report(const std::string& key, const std::string& what) {
    findings_.problems.push_back(concat(quote(key), " ", what));
  }

  StateDict receive(const StateDict& given) const {
    if (mesh_) return broadcast_outline(given, channel());
    if (given.request == request::nothing())
      fail("set_state_dict: only rank 0 holds this state dict; set broadcast_from_rank0");
    return given;
  }

  /// Replaces the outline's tensors below `node` by this rank's parts of rank 0's.
  void scatter_below(const Value& node, StateDict& dict, const Leaf* parameter) const {
    format::for_each_tensor(node, [&](const std::string& /*path*/, const Value& tensor) {
      Leaf& leaf = dict.tensors[tensor.tensor_index()];
      const at::ScalarType dtype = leaf.local.scalar_type();
      const Leaf own = parameter != nullptr && parameter->shape == leaf.shape
                           ? cut_as(*parameter, at::empty_like(parameter->local, dtype))
                           : Leaf::whole(at::empty(leaf.shape, dtype));
      scatter_whole(leaf.local, own, channel());
      leaf = own;
    });
  }

  void plan_copy(const std::string& name, const Leaf& target, const Leaf& source) {
    if (source.shape != target.shape) {
      report(name, concat("is ", layout::to_string(source.shape), " in the state dict but ",
                          layout::to_string(target.shape), " in the model"));
    } else if (target.local.is_meta()) {
      report(name, "is on the meta device in the model, with no memory to fill");
    } else if (mesh_) {
      changes_.emplace_back(
          [this, target, source] { scatter_whole(source.local, target, channel()); });
    } else if (!holds_parts_of(source, target)) {
      report(name,
             "is sharded differently in the state dict and the model; go through a checkpoint");
    } else {
      changes_.emplace_back([target, source] { copy_parts(target, source); });
    }
  }

  /// Extra state is matched as a load matches it, so that its tensors are filled where they are.
  void plan_extra(const ModelEntry& entry, const Value& node, StateDict& dict) {
    if (mesh_) scatter_below(node, dict, nullptr);
    Walk walk = walk_of(model_, options_, /*loading=*/true);
    const Described described = describe(*entry.extra, walk, entry.name);
    copy_in_place(described.node, node, walk.out, dict, entry.name);
    restore(described, node, dict);
  }

  void copy_in_place(const Value& wanted, const Value& given, const StateDict& targets,
                     const StateDict& dict, const std::string& path) {
    if (wanted.is(Value::Kind::kTensor) && given.is(Value::Kind::kTensor)) {
      plan_copy(path, targets.leaf(wanted), dict.leaf(given));
    } else if (wanted.is(Value::Kind::kDict) && given.is(Value::Kind::kDict)) {
      for (const auto& [key, value] : wanted.as_dict()) {
        const std::string below = format::child_path(path, key);
        const Value* found = given.as_dict().find(key);
        if (found == nullptr) report(below, "is missing from the state dict");
        if (found != nullptr) copy_in_place(value, *found, targets, dict, below);
      }
    } else if (wanted.is(Value::Kind::kPerRank)) {
      report(path, "is a PerRank value, which only checkpoint::load restores");
    } else if (!wanted.is(Value::Kind::kTagged)) {
      report(path, concat("is a ", format::kind_name(given.kind()), " in the state dict but a ",
                          format::kind_name(wanted.kind()), " in the model"));
    }
  }

  void restore(const Described& described, const Value& node, const StateDict& dict) {
    Restore planned{dict, findings_};
    restore_from(described, node, planned);
    std::ranges::move(planned.changes, std::back_inserter(changes_));
  }

  const torch::nn::Module& model_;
  const StateDictOptions& options_;
  std::optional<Mesh> mesh_;  ///< Only for a broadcast.
  Findings findings_;
  std::vector<std::function<void()>> changes_;
};

/// The model's state, or the request for it, without the entries that the options leave out.
Value describe_kept(const torch::nn::Module& model, const StateDictOptions& options, Walk& walk) {
  Dict kept;
  for (const ModelEntry& entry : model_entries(model)) {
    if (entry.extra != nullptr) {
      kept.set(entry.name, describe(*entry.extra, walk, entry.name).node);
    } else if (!is_ignored(entry, options)) {
      Leaf leaf = Leaf::of(entry.tensor, entry.role);
      leaf.local = leaf.local.detach();
      kept.set(entry.name, walk.out.add(std::move(leaf)));
    }
  }
  return kept;
}

}  // namespace

StateDict get_model_state_dict(const torch::nn::Module& model, const StateDictOptions& options) {
  Walk walk = walk_of(model, options, /*loading=*/false);
  Value tree = describe_kept(model, options, walk);
  walk.out.tree = std::move(tree);
  return gather_or_offload(std::move(walk.out), model, options);
}

StateDict get_optimizer_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                                   const StateDictOptions& options) {
  const bool flat = options.flatten_optimizer_state_dict;
  Walk walk = walk_of(model, options, /*loading=*/false);
  const Value tree = describe_optimizers(optimizers.all, walk, "optimizer").node;
  walk.out.tree = flat ? flatten_optimizer(tree) : tree;
  if (options.full_state_dict) {
    StateDict dict = gather_or_offload(std::move(walk.out), model, options);
    if (dict.request != request::nothing()) dict.request = request::as_saved(dict.tree);
    return dict;
  }
  walk.loading = true;
  const Value wanted = describe_optimizers(optimizers.all, walk, "optimizer").node;
  walk.out.request = flat ? flatten_optimizer_request(wanted) : wanted;
  return gather_or_offload(std::move(walk.out), model, options);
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
