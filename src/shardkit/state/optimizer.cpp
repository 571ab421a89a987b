#include <ATen/ATen.h>

#include <unordered_set>

#include "shardkit/state/describe.h"
#include "shardkit/state/optimizer_dict.h"
#include "shardkit/state/optimizer_kinds.h"

namespace shardkit::state {
namespace {

struct LiveGroup {
  torch::optim::Optimizer* optimizer;
  const OptimizerKind* kind;
  size_t position;
  std::vector<at::Tensor> parameters;  ///< A tied weight is here once.

  [[nodiscard]] torch::optim::OptimizerParamGroup& live() const {
    return optimizer->param_groups()[position];
  }
};

struct NamedGroups {
  std::vector<LiveGroup> groups;
  ParameterNames names;
};

ParameterId id_of(const at::Tensor& parameter) {
  return reinterpret_cast<ParameterId>(parameter.unsafeGetTensorImpl());
}

NamedGroups name_groups(const std::vector<torch::optim::Optimizer*>& optimizers,
                        const Modules& modules, const std::string& path) {
  std::vector<ModelParameters> models;
  for (const auto& [module_path, module] : modules) {
    models.push_back({module_path, {}});
    for (const auto& item : module->named_parameters())
      models.back().second.emplace_back(item.key(), id_of(item.value()));
  }
  std::vector<LiveGroup> groups;
  std::vector<OptimizerParameters> ids;
  for (torch::optim::Optimizer* optimizer : optimizers) {
    OptimizerParameters& own = ids.emplace_back(optimizer->param_groups().size());
    std::unordered_set<ParameterId> seen;
    for (size_t position = 0; position < own.size(); ++position) {
      groups.push_back({optimizer, &OptimizerKind::of(*optimizer, path), position});
      for (const at::Tensor& parameter : groups.back().live().params()) {
        if (!seen.insert(id_of(parameter)).second) continue;
        groups.back().parameters.push_back(parameter);
        own[position].push_back(id_of(parameter));
      }
    }
  }
  return {std::move(groups), name_parameters(models, ids)};
}

/// Python counts steps in a float32, which is exact up to 2^24.
at::Tensor step_tensor(int64_t step) {
  return at::scalar_tensor(step, step <= (int64_t{1} << 24) ? at::kFloat : at::kDouble);
}

Dict describe_state(const ParameterState& state, const LocalTensor& parameter, StateDict& out) {
  Dict fields;
  if (state.step) fields.set("step", out.add(LocalTensor::full(step_tensor(*state.step))));
  for (const auto& [key, value] : state.tensors) fields.set(key, out.add(parameter.with(value)));
  return fields;
}

/// Throws what is wrong with the parameter's saved state.
void restore_state(const LiveGroup& group, const at::Tensor& parameter, const Dict& saved,
                   const torch::optim::OptimizerOptions& options, Restore& restore) {
  const LocalTensor pattern = LocalTensor::of(parameter);
  at::Tensor step;
  ParameterState state;
  for (const auto& [key, node] : saved) {
    if (node.is(Value::Kind::kNone)) continue;
    if (key == Value("step")) {
      step = node.is(Value::Kind::kTensor)
                 ? restore.take(node, LocalTensor::full(
                                          at::empty(restore.loaded.leaf(node).shape, at::kDouble)))
                 : step_tensor(node.as_int());
    } else if (restore.loaded.leaf(node).covers(pattern)) {
      state.tensors.emplace_back(key.as_string(), restore.take(node, pattern));
    } else {
      fail("it is ", layout::to_string(pattern.shape), ", and its ", key.as_string(), " of ",
           layout::to_string(restore.loaded.leaf(node).shape), " does not hold this rank's part");
    }
  }
  const bool present = step.defined() || !state.tensors.empty();
  for (const std::string& key : group.kind->state_keys(options)) {
    if (saved.find(key) == nullptr && (present || group.kind->always_has_state()))
      fail("it has no saved ", quote(key), ", which this optimizer needs");
  }
  restore.changes.emplace_back([&states = group.optimizer->state(), kind = group.kind, parameter,
                                step, state, present]() mutable {
    if (step.defined()) state.step = step.item<int64_t>();
    states.erase(parameter.unsafeGetTensorImpl());
    if (present) states[parameter.unsafeGetTensorImpl()] = kind->read_state(state);
  });
}

void restore_groups(const NamedGroups& named, const std::string& path, bool strict,
                    const Value& loaded, Restore& restore) {
  const Assignment assignment = assign(loaded.as_dict(), named.names, strict);
  for (const std::string& problem : assignment.problems)
    restore.findings.problems.push_back(concat(quote(path), ": ", problem));
  for (size_t i = 0; i < assignment.options.size(); ++i) {
    if (assignment.options[i].is(Value::Kind::kNone)) continue;
    const LiveGroup& group = named.groups[i];
    const std::shared_ptr<torch::optim::OptimizerOptions> options = group.kind->read_options(
        assignment.options[i].as_dict(), concat(path, ".param_groups.", group.position));
    restore.changes.emplace_back(
        [&live = group.live(), options] { live.set_options(options->clone()); });
    for (size_t member = 0; member < group.parameters.size(); ++member) {
      const Value& name = named.names.groups[i][member];
      const Value* state = assignment.states.find(name);
      try {
        if (state == nullptr) continue;
        restore_state(group, group.parameters[member],
                      state->is(Value::Kind::kNone) ? Dict() : state->as_dict(), *options, restore);
      } catch (const Error& error) {
        restore.findings.problems.push_back(
            concat(quote(path), ": the parameter ", quote(name.as_string()), ": ", error.what()));
      }
    }
  }
}

}  // namespace

Described describe_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Walk& walk,
                              const std::string& path, bool strict) {
  NamedGroups named = name_groups(optimizers, walk.modules, path);
  OptimizerRequest request;
  Dict states;
  format::List listed;
  for (const LiveGroup& group : named.groups) {
    const format::List& names = named.names.groups[listed.size()];
    for (size_t member = 0; member < names.size(); ++member) {
      const at::Tensor& parameter = group.parameters[member];
      if (!names[member].is(Value::Kind::kString)) {
        fail(quote(path), " has a parameter of ", parameter.sizes(), " in group ", group.position,
             " that belongs to no module given; its state is keyed by name, so pass the model too");
      }
      request.parameters.push_back({names[member], LocalTensor::of(parameter)});
      const auto found = group.optimizer->state().find(parameter.unsafeGetTensorImpl());
      if (found == group.optimizer->state().end() || !found->second) continue;
      states.set(names[member], describe_state(group.kind->write_state(*found->second),
                                               request.parameters.back().tensor, walk.out));
    }
    Dict options = group.kind->write_options(
        group.live().has_options() ? group.live().options() : group.optimizer->defaults());
    options.set("params", Value::list(names));
    listed.emplace_back(std::move(options));
  }
  Dict nodes;
  nodes.set("state", std::move(states));
  nodes.set("param_groups", Value::list(std::move(listed)));
  return {std::move(nodes),
          std::bind_front(restore_groups, std::move(named), path, strict),
          {.optimizer = std::move(request)}};
}

}  // namespace shardkit::state
