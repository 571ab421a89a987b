#pragma once

// How the objects of a State become a tree, and get a loaded one back.

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardkit/comm/mesh.h"
#include "shardkit/format/tree.h"
#include "shardkit/state/findings.h"
#include "shardkit/state/state.h"
#include "shardkit/state/undo.h"

namespace shardkit::state {

/// The modules of a state, with their paths. Optimizers take their parameters' names from them.
using Modules = std::vector<std::pair<std::string, const torch::nn::Module*>>;

/// One pass over the objects of a state.
struct Walk {
  StateDict out;
  Modules modules;
  int rank = 0;
  bool loading = false;
  /// Whether a load will run the user's code, which may throw once tensors have been written.
  bool has_own_setters = false;
};

struct Restore;

/// Plans how an object gets a loaded node. Its tensors may not have been read yet, so it changes
/// nothing, and throws or reports what does not fit. Given the node that the object was described
/// as, it plans the undoing of a load.
using Restorer = std::function<void(const Value& loaded, Restore& restore)>;

/// An object's state, how to give it back, and how to load it.
struct Described {
  Value node;
  Restorer restore;
  Request request;
};

/// The plan for giving objects their loaded state.
struct Restore {
  struct Copy {
    LocalTensor target;
    size_t source;  ///< A position in `loaded.tensors`.
  };

  const StateDict& loaded;
  bool may_keep_tensors = true;  ///< The loaded tensors are nobody else's.
  bool undoes = false;           ///< `loaded` is what the objects held before.
  Findings findings;
  std::vector<Copy> copies;
  Changes changes;

  /// Calls `restorer`, and turns what it throws into a problem.
  void plan(const Restorer& restorer, const Value& node);
  /// A tensor like `pattern`, for its taker to keep. It has the node's values once `copies` are
  /// done.
  at::Tensor take(const Value& node, const LocalTensor& pattern);
  /// Does the copies, and then the changes.
  void apply() const;
};

/// What a State holds.
struct Describer {
  std::function<Described(Walk& walk, const std::string& path)> describe;
  Modules modules;  ///< At any depth.

  static const Describer& of(const State& state) { return *state.describer_; }
  static State make(decltype(describe) describe, Modules modules = {}) {
    return State(
        std::make_shared<const Describer>(Describer{std::move(describe), std::move(modules)}));
  }
};

inline Described describe(const State& state, Walk& walk, const std::string& path) {
  return Describer::of(state).describe(walk, path);
}

/// Describes a whole state as `walk.out`.
Restorer describe_root(const State& state, Walk& walk);

/// One node for all the children, which are restored in the order given.
Described describe_children(Dict nodes, std::vector<std::pair<std::string, Described>> children);

/// Copies the tensors of `present`, which must outlive the result, and plans how to go back to it.
Change plan_undo(const Restorer& restorer, const StateDict& present);

/// A parameter, a buffer, or the extra state of a module that is a Stateful.
struct ModelEntry {
  std::string name;
  at::Tensor tensor;
  Role role = Role::kValue;
  Stateful* extra = nullptr;
};

/// In the order of Python's `state_dict`. A tied weight is listed under each name.
std::vector<ModelEntry> model_entries(const torch::nn::Module& model);

Described describe_model(const torch::nn::Module& model, Walk& walk, const std::string& path);

/// For a tensor that a load must fill where it is, since its owner cannot take another.
Described describe_in_place(LocalTensor tensor, Walk& walk, const std::string& path);

/// One nested state dict, with names from `walk.modules`. optimizer_dict.h explains `strict`.
Described describe_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Walk& walk,
                              const std::string& path, bool strict = true);

/// The mesh of the first shard, if there is one.
std::optional<Mesh> find_mesh(const State& state);
/// `given`, or else that one, or else the one from the environment.
Mesh choose_mesh(const State& state, const std::optional<Mesh>& given);

}  // namespace shardkit::state
