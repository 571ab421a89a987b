#include "shardkit/state/state.h"

#include <ATen/ATen.h>

#include <charconv>
#include <mutex>

#include "shardkit/base/checksum.h"
#include "shardkit/comm/placement.h"
#include "shardkit/state/model.h"
#include "shardkit/state/optimizer.h"

namespace shardkit::state {
namespace {

Described describe_entries(const std::vector<Entry>& entries, Walk& walk, const std::string& path) {
  Dict nodes;
  std::vector<std::pair<std::string, Described>> children;
  for (const auto& [key, state] : entries) {
    const std::string below = format::child_path(path, key);
    if (nodes.find(key) != nullptr) fail("the key ", quote(below), " is given twice");
    Described child = state.describe(walk, below);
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

}  // namespace

Value plain::from_unsigned(uint64_t number) {
  if (std::in_range<int64_t>(number)) return static_cast<int64_t>(number);
  return Value::integer_from_hex(to_hex(number));
}

std::optional<uint64_t> plain::to_unsigned(const Value& node) {
  if (node.is(Value::Kind::kInt) && node.as_int() >= 0) return node.as_int();
  if (!node.is(Value::Kind::kBigInt)) return std::nullopt;
  const std::string& digits = node.as_hex();
  uint64_t number = 0;
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

void plain::refuse(const Value& node, const std::string& path, std::string_view expected) {
  fail(quote(path), " was saved as ", format::to_string(node), " but is ", expected, " here");
}

void restore_from(const Described& described, const Value& loaded, Restore& restore) {
  try {
    if (described.restore) described.restore(loaded, restore);
  } catch (const Error& error) {
    restore.findings.problems.emplace_back(error.what());
  }
}

State::State(std::initializer_list<Entry> entries) : State(std::vector<Entry>(entries)) {}

State::State(std::vector<Entry> entries) {
  for (const auto& [key, state] : entries) {
    for (const auto& [path, module] : state.modules_) {
      modules_.emplace_back(path.empty() ? key : concat(key, ".", path), module);
    }
  }
  describe_ = [entries = std::move(entries)](Walk& walk, const std::string& path) {
    return describe_entries(entries, walk, path);
  };
}

State::State(const torch::nn::Module& module)
    : describe_([&module](Walk& walk, const std::string& path) {
        return describe_model(module, walk, path);
      }),
      modules_{{"", &module}} {}

State::State(torch::optim::Optimizer& optimizer)
    : describe_([&optimizer](Walk& walk, const std::string& path) {
        return describe_optimizers({&optimizer}, walk, path);
      }) {}

State::State(const StateDict& dict)
    : describe_([dict](Walk& walk, const std::string& path) {
        refuse_load(walk, path);
        return Described{walk.out.adopt(dict.tree, dict)};
      }) {}

State::State(StateDict& dict)
    : describe_([&dict](Walk& walk, const std::string& /*path*/) {
        const bool by_request = walk.loading && !dict.request.is(Value::Kind::kNone);
        return Described{walk.out.adopt(by_request ? dict.request : dict.tree, dict),
                         [&dict](const Value& loaded, Restore& restore) {
                           StateDict result;
                           result.tree = result.adopt(loaded, restore.loaded);
                           result.request = result.adopt(dict.request, dict);
                           restore.changes.emplace_back([&dict, result] { dict = result; });
                         }};
      }) {}

State::State(const at::Tensor& tensor)
    : describe_([tensor](Walk& walk, const std::string& path) {
        if (!tensor.defined()) refuse_load(walk, path);
        return tensor.defined() ? describe_in_place(Leaf::of(tensor), walk, path) : Described{};
      }) {}

State::State(at::Tensor& tensor)
    : describe_([&tensor](Walk& walk, const std::string& path) {
        return tensor.defined() ? describe_in_place(Leaf::of(tensor), walk, path)
                                : describe_variable(tensor, walk, path);
      }) {}

State::State(const at::Generator& generator)
    : describe_([generator = generator](Walk& walk, const std::string& /*path*/) mutable {
        const std::scoped_lock lock(generator.mutex());
        const at::Tensor bytes = generator.get_state();
        return Described{walk.out.add(Leaf::whole(bytes, Role::kParameter)),
                         [generator, bytes](const Value& /*loaded*/, Restore& restore) {
                           restore.changes.emplace_back([generator = generator, bytes]() mutable {
                             const std::scoped_lock set_lock(generator.mutex());
                             generator.set_state(bytes);
                           });
                         }};
      }) {}

State State::of_stateful(Stateful& object) {
  State result;
  result.modules_ = object.state().modules_;
  result.describe_ = [&object](Walk& walk, const std::string& path) {
    Described inner = object.state().describe(walk, path);
    Value node = std::move(inner.node);
    return Described{std::move(node), [&object, inner](const Value& loaded, Restore& restore) {
                       restore_from(inner, loaded, restore);
                       restore.changes.emplace_back([&object] { object.after_load(); });
                     }};
  };
  return result;
}

void State::make_per_rank() {
  describe_ = [describe = std::move(describe_)](Walk& walk, const std::string& path) {
    Described inner = describe(walk, path);
    Value node = std::move(inner.node);
    if (walk.loading) node = request::exact(std::move(node));
    return Described{Value::per_rank(walk.rank, std::move(node)),
                     [inner](const Value& loaded, Restore& restore) {
                       for (const Dict::Entry& own : loaded.by_rank())
                         restore_from(inner, own.value, restore);
                     }};
  };
}

void State::refuse_load(const Walk& walk, const std::string& path) {
  if (walk.loading) fail(quote(path), " is a constant or a temporary; pass the variable to fill");
}

Described State::describe(Walk& walk, const std::string& path) const {
  return describe_(walk, path);
}

std::optional<Mesh> State::find_mesh() const {
  for (const auto& [path, module] : modules_) {
    for (const at::Tensor& parameter : module->parameters()) {
      const std::optional<comm::Placement> placement = comm::placement_of(parameter);
      if (auto mesh = placement ? placement->mesh.lock() : nullptr) return Mesh(std::move(mesh));
    }
  }
  return std::nullopt;
}

}  // namespace shardkit::state
