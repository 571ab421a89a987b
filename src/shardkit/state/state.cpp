#include "shardkit/state/state.h"

#include <ATen/ATen.h>

#include <map>
#include <mutex>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/placement.h"
#include "shardkit/state/describe.h"
#include "shardkit/state/model.h"
#include "shardkit/state/optimizer.h"

namespace shardkit::state {
namespace {

std::shared_ptr<const Describer> described_by(decltype(Describer::describe) function,
                                              Modules modules = {}) {
  return std::make_shared<Describer>(Describer{std::move(function), std::move(modules)});
}

void refuse_load(const Walk& walk, const std::string& path) {
  if (walk.loading) fail(quote(path), " is a constant or a temporary; pass the variable to fill");
}

Described describe_plain(const plain::Access& access, Walk& walk, const std::string& path) {
  if (!access.decode) refuse_load(walk, path);
  Value node = access.encode(walk.out);
  if (!walk.loading) return {std::move(node)};
  // None, unlike an empty mapping, must be in the checkpoint.
  if (node.is(Value::Kind::kDict) && node.as_dict().empty()) node = Value();
  return {request::as_saved(std::move(node)),
          [decode = access.decode, path](const Value& loaded, Restore& restore) {
            restore.changes.push_back(decode(loaded, restore.loaded, path));
          }};
}

Described describe_entries(const std::vector<Entry>& entries, Walk& walk, const std::string& path) {
  // Objects may communicate in their setters, so all ranks visit them in one order: that of the
  // keys.
  std::map<std::string, const State*> sorted;
  Dict nodes;
  for (const auto& [key, state] : entries) {
    if (!sorted.emplace(key, &state).second)
      fail("the key ", quote(format::child_path(path, key)), " is given twice");
    nodes.set(key, {});
  }
  std::vector<std::pair<std::string, Described>> children;
  for (const auto& [key, state] : sorted) {
    Described child = describe(*state, walk, format::child_path(path, key));
    nodes.set(key, std::move(child.node));
    children.emplace_back(key, Described{.restore = std::move(child.restore)});
  }
  return {std::move(nodes), [children](const Value& loaded, Restore& restore) {
            for (const auto& [key, child] : children) {
              if (const Value* node = loaded.as_dict().find(key))
                restore_from(child, *node, restore);
            }
          }};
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

Value request_for(const StateDict& dict) {
  if (!dict.request.is(Value::Kind::kNone)) return dict.request;
  if (!dict.tree.is(Value::Kind::kDict)) return dict.tree;
  Dict wanted;
  for (const auto& [key, node] : dict.tree.as_dict()) {
    const bool is_extra = key.is(Value::Kind::kString) && key.as_string().ends_with("_extra_state");
    wanted.set(key, is_extra ? request::as_saved(node) : node);
  }
  return wanted;
}

Described describe_dict(StateDict& dict, Walk& walk) {
  return {walk.out.adopt(walk.loading ? request_for(dict) : dict.tree, dict),
          [&dict](const Value& loaded, Restore& restore) {
            StateDict result;
            result.tree = result.adopt(loaded, restore.loaded);
            result.request = result.adopt(dict.request, dict);
            restore.changes.emplace_back([&dict, result] { dict = result; });
          }};
}

Described describe_generator(at::Generator generator, Walk& walk) {
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor bytes = generator.get_state();
  return {walk.out.add(Leaf::whole(bytes, Role::kParameter)),
          [generator, bytes](const Value& /*loaded*/, Restore& restore) {
            restore.changes.emplace_back([generator = generator, bytes]() mutable {
              const std::scoped_lock set_lock(generator.mutex());
              generator.set_state(bytes);
            });
          }};
}

Described describe_stateful(Stateful& object, Walk& walk, const std::string& path) {
  walk.has_own_setters = true;
  Described inner = describe(object.state(), walk, path);
  Value node = std::move(inner.node);
  return {std::move(node), [&object, inner](const Value& loaded, Restore& restore) {
            restore_from(inner, loaded, restore);
            restore.changes.emplace_back([&object] { object.after_load(); });
          }};
}

Described describe_per_rank(const State& state, Walk& walk, const std::string& path) {
  Described inner = describe(state, walk, path);
  Value node = std::move(inner.node);
  if (walk.loading) node = request::exact(std::move(node));
  return {Value::per_rank(walk.rank, std::move(node)),
          [inner](const Value& loaded, Restore& restore) {
            for (const Dict::Entry& own : loaded.by_rank()) restore_from(inner, own.value, restore);
          }};
}

}  // namespace

void restore_from(const Described& described, const Value& loaded, Restore& restore) {
  try {
    if (described.restore) described.restore(loaded, restore);
  } catch (const Error& error) {
    restore.findings.problems.emplace_back(error.what());
  }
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
    : State(described_by(std::bind_front(describe_entries, entries), modules_of(entries))) {}

State::State(const torch::nn::Module& module)
    : State(described_by(std::bind_front(describe_model, std::cref(module)), {{"", &module}})) {}

State::State(torch::optim::Optimizer& optimizer)
    : State(described_by([&optimizer](Walk& walk, const std::string& path) {
        return describe_optimizers({&optimizer}, walk, path);
      })) {}

State::State(const StateDict& dict)
    : State(described_by([dict](Walk& walk, const std::string& path) {
        refuse_load(walk, path);
        return Described{walk.out.adopt(dict.tree, dict)};
      })) {}

State::State(StateDict& dict)
    : State(described_by([&dict](Walk& walk, const std::string& /*path*/) {
        return describe_dict(dict, walk);
      })) {}

State::State(const at::Tensor& tensor)
    : State(described_by([tensor](Walk& walk, const std::string& path) {
        if (!tensor.defined()) refuse_load(walk, path);
        return tensor.defined() ? describe_in_place(Leaf::of(tensor), walk, path) : Described{};
      })) {}

State::State(at::Tensor& tensor)
    : State(described_by([&tensor](Walk& walk, const std::string& path) {
        return tensor.defined() ? describe_in_place(Leaf::of(tensor), walk, path)
                                : describe_plain(plain::access(tensor), walk, path);
      })) {}

State::State(const at::Generator& generator)
    : State(described_by([generator](Walk& walk, const std::string& /*path*/) {
        return describe_generator(generator, walk);
      })) {}

State State::of_plain(plain::Access access) {
  return State(described_by(std::bind_front(describe_plain, std::move(access))));
}

State State::of_stateful(Stateful& object) {
  return State(described_by(std::bind_front(describe_stateful, std::ref(object)),
                            Describer::of(object.state()).modules));
}

PerRank::PerRank(const State& state)
    : State(described_by(std::bind_front(describe_per_rank, state), Describer::of(state).modules)) {
}

}  // namespace shardkit::state
