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
#include "shardkit/state/parts.h"
#include "shardkit/state/request.h"
#include "shardkit/state/state.h"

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

/// Takes an object's loaded state. The tensors may not have been read yet, so it changes nothing:
/// it reports what does not fit, and lists in `changes` what to do once they have.
struct Restore {
  const StateDict& loaded;
  Findings& findings;
  std::vector<std::function<void()>> changes;
};

/// An object's state, or the request for it, and how to give it back.
struct Described {
  Value node;
  std::function<void(const Value& loaded, Restore& restore)> restore;
};

/// What a State holds.
struct Describer {
  std::function<Described(Walk& walk, const std::string& path)> describe;
  Modules modules;  ///< At any depth.

  static const Describer& of(const State& state) { return *state.describer_; }
};

inline Described describe(const State& state, Walk& walk, const std::string& path) {
  return Describer::of(state).describe(walk, path);
}

/// The mesh of the first shard, if there is one.
std::optional<Mesh> find_mesh(const State& state);
/// `given`, or else that one, or else the one from the environment.
Mesh choose_mesh(const State& state, const std::optional<Mesh>& given);

/// Calls `described.restore`, and turns what it throws into a problem.
void restore_from(const Described& described, const Value& loaded, Restore& restore);

}  // namespace shardkit::state
