#include "shardkit/state/state.h"

#include <ATen/ATen.h>

#include <map>
#include <mutex>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/placement.h"
#include "shardkit/state/describe.h"

namespace shardkit::state {
namespace {

void refuse_load(const Walk& walk, const std::string& path) {
  if (walk.loading) fail(quote(path), " is a constant or a temporary; pass the variable to fill");
}

Described describe_plain(const plain::Access& access, Walk& walk, const std::string& path) {
  if (!access.decode) refuse_load(walk, path);
  return {access.encode(walk.out),
          [decode = access.decode, path](const Value& loaded, Restore& restore) {
            restore.changes.push_back(decode(loaded, restore.loaded, path));
          },
          {LoadMode::kAsSaved}};
}

Described describe_entries(const std::vector<Entry>& entries, Walk& walk, const std::string& path) {
  // Objects may communicate in their setters, so all ranks visit them in the order of their keys.
  std::map<std::string, const State*> sorted;
  Dict nodes;
  for (const auto& [key, state] : entries) {
    if (!sorted.emplace(key, &state).second)
      fail("the key ", quote(format::child_path(path, key)), " is given twice");
    nodes.set(key, {});
  }
  std::vector<std::pair<std::string, Described>> children;
  for (const auto& [key, state] : sorted)
    children.emplace_back(key, describe(*state, walk, format::child_path(path, key)));
  return describe_children(std::move(nodes), std::move(children));
}

Modules modules_of(const std::vector<Entry>& entries) {
  Modules modules;
  for (const auto& [key, state] : entries) {
    for (const auto& [path, module] : Describer::of(state).modules) {
      modules.emplace_back(path.empty() ? key : concat(key, ".", path), module);
    }
  }
  return modules;
}

Described describe_dict(StateDict& dict, Walk& walk) {
  return {walk.out.adopt(dict.tree, dict),
          [&dict](const Value& loaded, Restore& restore) {
            StateDict result{.request = dict.request};
            result.tree = result.adopt(loaded, restore.loaded);
            restore.changes.emplace_back([&dict, result] { dict = result; });
          },
          dict.request};
}

Described describe_generator(at::Generator generator, Walk& walk) {
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor bytes = generator.get_state();
  return {walk.out.add(LocalTensor::full(bytes, Role::kParameter)),
          [generator, bytes](const Value& /*loaded*/, Restore& restore) {
            restore.changes.emplace_back([generator = generator, bytes]() mutable {
              const std::scoped_lock set_lock(generator.mutex());
              generator.set_state(bytes);
            });
          }};
}

/// Describes a state whose entries must all have been saved, whatever its container asks.
Described describe_own_keys(const State& state, Walk& walk, const std::string& path) {
  Described described = describe(state, walk, path);
  if (described.request.mode == LoadMode::kInherit) described.request.mode = LoadMode::kOwnKeys;
  return described;
}

Described describe_stateful(Stateful& object, Walk& walk, const std::string& path) {
  walk.has_own_setters = true;
  Described inner = describe_own_keys(object.state(), walk, path);
  return {std::move(inner.node),
          [&object, own = inner.restore](const Value& loaded, Restore& restore) {
            restore.plan(own, loaded);
            restore.changes.emplace_back([&object] { object.after_load(); });
          },
          std::move(inner.request)};
}

Described describe_per_rank(const State& state, Walk& walk, const std::string& path) {
  Described inner = describe_own_keys(state, walk, path);
  return {Value::per_rank(walk.rank, std::move(inner.node)),
          [own = inner.restore](const Value& loaded, Restore& restore) {
            for (const auto& [rank, node] : loaded.by_rank()) restore.plan(own, node);
          },
          std::move(inner.request)};
}

}  // namespace

Restorer describe_root(const State& state, Walk& walk) {
  walk.modules = Describer::of(state).modules;
  Described described = describe(state, walk, "");
  walk.out.tree = std::move(described.node);
  walk.out.request = std::move(described.request);
  return std::move(described.restore);
}

Change plan_undo(const Restorer& restorer, const StateDict& present) {
  auto backup = std::make_shared<Backup>();
  for (const LocalTensor& tensor : present.tensors) backup->add(tensor.local);
  Restore restore{.loaded = present, .undoes = true};
  restore.plan(restorer, present.tree);
  return [backup, restore = std::move(restore)] {
    backup->put_back();
    restore.apply();
  };
}

Described describe_children(Dict nodes, std::vector<std::pair<std::string, Described>> children) {
  Request request;
  for (auto& [key, child] : children) {
    nodes.set(key, std::move(child.node));
    request[key] = std::move(child.request);
  }
  return {std::move(nodes),
          [children = std::move(children)](const Value& loaded, Restore& restore) {
            for (const auto& [key, child] : children) {
              if (const Value* node = loaded.as_dict().find(key))
                restore.plan(child.restore, *node);
            }
          },
          std::move(request)};
}

void Restore::plan(const Restorer& restorer, const Value& node) {
  try {
    if (restorer) restorer(node, *this);
  } catch (const Error& error) {
    findings.problems.emplace_back(error.what());
  }
}

at::Tensor Restore::take(const Value& node, const LocalTensor& pattern) {
  const at::Tensor& given = loaded.leaf(node).local;
  const at::Tensor& like = pattern.local;
  if (may_keep_tensors && given.sizes() == like.sizes() && given.dtype() == like.dtype() &&
      given.device() == like.device()) {
    return given;
  }
  copies.push_back({pattern.with(at::empty_like(like)), node.tensor_index()});
  return copies.back().target.local;
}

void Restore::apply() const {
  for (const auto& [target, source] : copies) target.copy_from(loaded.tensors[source]);
  apply_all(changes);
}

std::optional<Mesh> find_mesh(const State& state) {
  for (const auto& [path, module] : Describer::of(state).modules) {
    for (const at::Tensor& parameter : module->parameters()) {
      const std::optional<comm::Placement> placement = comm::placement_of(parameter);
      if (auto mesh = placement ? placement->mesh.lock() : nullptr) return Mesh(std::move(mesh));
    }
  }
  return std::nullopt;
}

Mesh choose_mesh(const State& state, const std::optional<Mesh>& given) {
  if (given) return *given;
  if (std::optional<Mesh> mesh = find_mesh(state)) return *std::move(mesh);
  return comm::default_mesh();
}

State::State(std::initializer_list<Entry> entries) : State(std::vector<Entry>(entries)) {}

State::State(const std::vector<Entry>& entries)
    : State(Describer::make(std::bind_front(describe_entries, entries), modules_of(entries))) {}

State::State(const torch::nn::Module& module)
    : State(Describer::make(std::bind_front(describe_model, std::cref(module)), {{"", &module}})) {}

State::State(torch::optim::Optimizer& optimizer)
    : State(Describer::make([&optimizer](Walk& walk, const std::string& path) {
        return describe_optimizers({&optimizer}, walk, path);
      })) {}

State::State(const StateDict& dict)
    : State(Describer::make([dict](Walk& walk, const std::string& path) {
        refuse_load(walk, path);
        return Described{walk.out.adopt(dict.tree, dict)};
      })) {}

State::State(StateDict& dict)
    : State(Describer::make([&dict](Walk& walk, const std::string& /*path*/) {
        return describe_dict(dict, walk);
      })) {}

State::State(const at::Tensor& tensor)
    : State(Describer::make([tensor](Walk& walk, const std::string& path) {
        if (!tensor.defined()) refuse_load(walk, path);
        return tensor.defined() ? describe_in_place(LocalTensor::of(tensor), walk, path)
                                : Described{};
      })) {}

State::State(at::Tensor& tensor)
    : State(Describer::make([&tensor](Walk& walk, const std::string& path) {
        return tensor.defined() ? describe_in_place(LocalTensor::of(tensor), walk, path)
                                : describe_plain(plain::access(tensor), walk, path);
      })) {}

State::State(const at::Generator& generator)
    : State(Describer::make([generator](Walk& walk, const std::string& /*path*/) {
        return describe_generator(generator, walk);
      })) {}

State State::of_plain(plain::Access access) {
  return Describer::make(std::bind_front(describe_plain, std::move(access)));
}

State State::of_stateful(Stateful& object) {
  return Describer::make(std::bind_front(describe_stateful, std::ref(object)),
                         Describer::of(object.state()).modules);
}

PerRank::PerRank(const State& state)
    : State(Describer::make(std::bind_front(describe_per_rank, state),
                            Describer::of(state).modules)) {}

}  // namespace shardkit::state
