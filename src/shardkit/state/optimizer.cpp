#include "shardkit/state/optimizer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "shardkit/state/groups.h"
#include "shardkit/state/optimizer_kinds.h"

namespace shardkit::state {
namespace {

struct NamedParameter {
  std::string name;
  at::Tensor tensor;
};

struct NamedGroup {
  torch::optim::Optimizer* optimizer;
  const OptimizerKind* kind;
  size_t position;
  std::vector<NamedParameter> parameters;  ///< A tied weight is here once.

  [[nodiscard]] torch::optim::OptimizerParamGroup& live() const {
    return optimizer->param_groups()[position];
  }
  [[nodiscard]] format::List names() const {
    format::List names;
    for (const NamedParameter& parameter : parameters) names.emplace_back(parameter.name);
    return names;
  }
  [[nodiscard]] const torch::optim::OptimizerOptions& options() const {
    return live().has_options() ? live().options() : optimizer->defaults();
  }
};

std::vector<NamedGroup> name_groups(const std::vector<torch::optim::Optimizer*>& optimizers,
                                    const Modules& modules, const std::string& path) {
  std::unordered_map<const void*, std::pair<std::string_view, std::string>> owners;
  for (const auto& [module_path, module] : modules) {
    for (const auto& item : module->named_parameters()) {
      owners.try_emplace(item.value().unsafeGetTensorImpl(), module_path, item.key());
    }
  }
  std::vector<NamedGroup> groups;
  std::unordered_set<std::string_view> names;
  bool names_clash = false;
  for (torch::optim::Optimizer* optimizer : optimizers) {
    std::unordered_set<const void*> seen;
    for (size_t position = 0; position < optimizer->param_groups().size(); ++position) {
      NamedGroup& group = groups.emplace_back(
          NamedGroup{optimizer, &OptimizerKind::of(*optimizer, path), position});
      for (const at::Tensor& tensor : group.live().params()) {
        if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
        const auto owner = owners.find(tensor.unsafeGetTensorImpl());
        if (owner == owners.end()) {
          fail(quote(path), " has a parameter of ", tensor.sizes(), " in group ", position,
               " that belongs to no module given; its state is keyed by name, so pass the model "
               "too");
        }
        names_clash = !names.insert(owner->second.second).second || names_clash;
        group.parameters.push_back({owner->second.second, tensor});
      }
    }
  }
  if (!names_clash) return groups;
  std::unordered_set<std::string> long_names;
  for (NamedGroup& group : groups) {
    for (auto& [name, tensor] : group.parameters) {
      name = format::child_path(std::string(owners.at(tensor.unsafeGetTensorImpl()).first), name);
      if (!long_names.insert(name).second)
        fail(quote(name), " is in two optimizers; save them under separate keys");
    }
  }
  return groups;
}

/// See Groups::aliases.
Dict aliases_of(const std::vector<NamedGroup>& groups, const Modules& modules) {
  std::unordered_map<const void*, std::string_view> first_names;
  for (const NamedGroup& group : groups) {
    for (const auto& [name, tensor] : group.parameters)
      first_names.emplace(tensor.unsafeGetTensorImpl(), name);
  }
  Dict aliases;
  for (const auto& [module_path, module] : modules) {
    for (const auto& item : module->named_parameters()) {
      const auto first = first_names.find(item.value().unsafeGetTensorImpl());
      aliases.set(item.key(), first != first_names.end() ? first->second : item.key());
    }
  }
  for (const NamedGroup& group : groups) {
    for (const Value& name : group.names()) aliases.set(name, name);
  }
  return aliases;
}

/// Python counts steps in a float32, which is exact up to 2^24.
at::Tensor step_tensor(int64_t step) {
  return at::scalar_tensor(step, step <= (int64_t{1} << 24) ? at::kFloat : at::kDouble);
}

Value describe_states(const std::vector<NamedGroup>& groups, Walk& walk) {
  Dict states;
  for (const NamedGroup& group : groups) {
    for (const auto& [name, tensor] : group.parameters) {
      const auto found = group.optimizer->state().find(tensor.unsafeGetTensorImpl());
      const bool has_state = found != group.optimizer->state().end() && found->second;
      const Leaf parameter = Leaf::of(tensor);
      Dict fields;
      if (has_state) {
        const ParameterState state = group.kind->write_state(*found->second);
        if (state.step) fields.set("step", walk.out.add(Leaf::whole(step_tensor(*state.step))));
        for (const auto& [key, value] : state.tensors)
          fields.set(key, walk.out.add(cut_as(parameter, value)));
      }
      if (walk.loading) {
        states.set(name, request::of_parameter(walk.out.add(parameter), true, std::move(fields)));
      } else if (has_state) {
        states.set(name, std::move(fields));
      }
    }
  }
  return states;
}

class OptimizerRestore {
 public:
  OptimizerRestore(Restore& restore, std::string path, OptimizerRules rules)
      : restore_(restore), path_(std::move(path)), rules_(rules) {}

  void run(const std::vector<NamedGroup>& groups, const Dict& aliases, const Value& loaded) {
    const Value* saved_groups =
        loaded.is(Value::Kind::kDict) ? loaded.as_dict().find("param_groups") : nullptr;
    if (saved_groups == nullptr || !saved_groups->has_items()) {
      fail(quote(path_),
           " has no \"param_groups\", so it is not an optimizer's state in nested form");
    }
    const format::List& saved = saved_groups->items();
    Groups members{.aliases = aliases, .have_same_options = [&](size_t a, size_t b) {
                     return same_options(saved[a].as_dict(), saved[b].as_dict());
                   }};
    for (const NamedGroup& group : groups) members.live.push_back(group.names());
    for (const Value& group : saved) members.saved.push_back(group.as_dict().at("params").items());
    const GroupMatch match = match_groups(members, rules_.strict);
    for (const std::string& problem : match.problems) {
      restore_.findings.problems.push_back(concat(quote(path_), ": ", problem));
    }
    states_ = loaded.as_dict().find("state");
    for (size_t i = 0; i < match.groups.size(); ++i) {
      const auto& [options, keys] = match.groups[i];
      if (options) restore_group(groups[i], saved[*options].as_dict(), keys);
    }
  }

 private:
  template <typename... Parts>
  void report(const std::string& name, const Parts&... parts) {
    restore_.findings.problems.push_back(
        concat(quote(path_), ": the parameter ", quote(name), parts...));
  }

  void restore_group(const NamedGroup& group, const Dict& saved, const format::List& keys) {
    const std::shared_ptr<torch::optim::OptimizerOptions> options =
        group.kind->read_options(saved, concat(path_, ".param_groups.", group.position));
    restore_.changes.emplace_back(
        [&live = group.live(), options] { live.set_options(options->clone()); });
    for (size_t i = 0; i < keys.size(); ++i) {
      if (keys[i].is(Value::Kind::kNone)) continue;
      const Value* state = states_ != nullptr ? states_->as_dict().find(keys[i]) : nullptr;
      restore_parameter(group, group.parameters[i], state, *options);
    }
  }

  static bool same_options(const Dict& a, const Dict& b) {
    return std::ranges::all_of(a, [&](const Dict::Entry& entry) {
      const Value* other = b.find(entry.key);
      return !is_restored_option(entry.key) || (other != nullptr && *other == entry.value);
    });
  }

  void restore_parameter(const NamedGroup& group, const NamedParameter& parameter,
                         const Value* saved, const torch::optim::OptimizerOptions& options) {
    const Leaf pattern = Leaf::of(parameter.tensor);
    Leaf step;
    std::vector<std::pair<std::string, Leaf>> tensors;
    for (const auto& [key, node] : saved != nullptr ? saved->as_dict() : Dict()) {
      if (node.is(Value::Kind::kNone)) continue;
      if (key == Value("step")) {
        step = node.is(Value::Kind::kTensor) ? restore_.loaded.leaf(node)
                                             : Leaf::whole(step_tensor(node.as_int()));
        continue;
      }
      const Leaf& leaf = restore_.loaded.leaf(node);
      if (leaf.shape != pattern.shape || !holds_parts_of(leaf, pattern)) {
        return report(parameter.name, " is ", layout::to_string(pattern.shape), ", and its ",
                      key.as_string(), " of ", layout::to_string(leaf.shape),
                      " does not hold this rank's part of it");
      }
      tensors.emplace_back(key.as_string(), leaf);
    }
    const bool present = step.local.defined() || !tensors.empty();
    for (const std::string& key : group.kind->state_keys(options)) {
      const bool found = saved != nullptr && saved->as_dict().find(key) != nullptr;
      if (!found && (present || group.kind->always_has_state())) {
        return report(parameter.name, " has no saved ", quote(key), ", which this optimizer needs");
      }
    }
    restore_.changes.emplace_back([&states = group.optimizer->state(), kind = group.kind, pattern,
                                   step, tensors, present, adopt = rules_.adopt_tensors] {
      ParameterState state;
      if (step.local.defined()) state.step = step.local.item<int64_t>();
      for (const auto& [key, leaf] : tensors)
        state.tensors.emplace_back(key, cut_like(pattern, leaf, adopt));
      states.erase(pattern.local.unsafeGetTensorImpl());
      if (present) states[pattern.local.unsafeGetTensorImpl()] = kind->read_state(state);
    });
  }

  static at::Tensor cut_like(const Leaf& pattern, const Leaf& leaf, bool adopt) {
    const at::Tensor& model = pattern.local;
    if (adopt && leaf.local.sizes() == model.sizes() && leaf.local.dtype() == model.dtype() &&
        leaf.local.device() == model.device()) {
      return leaf.local;
    }
    const Leaf copy = cut_as(pattern, at::empty_like(model));
    copy_parts(copy, leaf);
    return copy.local;
  }

  Restore& restore_;
  std::string path_;
  OptimizerRules rules_;
  const Value* states_ = nullptr;
};

}  // namespace

Described describe_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Walk& walk,
                              const std::string& path, OptimizerRules rules) {
  std::vector<NamedGroup> groups = name_groups(optimizers, walk.modules, path);
  format::List listed;
  for (const NamedGroup& group : groups) {
    Dict options = group.kind->write_options(group.options());
    options.set("params", Value::list(group.names()));
    listed.emplace_back(std::move(options));
  }
  Dict nodes;
  nodes.set("state", describe_states(groups, walk));
  nodes.set("param_groups", Value::list(std::move(listed)));
  if (!walk.loading) return {std::move(nodes)};
  Dict aliases = aliases_of(groups, walk.modules);
  return {request::optimizer(std::move(nodes)),
          [groups = std::move(groups), aliases = std::move(aliases), path, rules](
              const Value& loaded, Restore& restore) {
            OptimizerRestore(restore, path, rules).run(groups, aliases, loaded);
          }};
}

}  // namespace shardkit::state
