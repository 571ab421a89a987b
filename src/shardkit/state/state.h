#pragma once

#include <ATen/core/Generator.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardkit/comm/mesh.h"
#include "shardkit/state/plain.h"
#include "shardkit/state/request.h"
#include "shardkit/state/state_dict.h"

namespace shardkit::state {

class Stateful;
struct Entry;

/// The modules of a state, with their paths. Optimizers take their parameters' names from them.
using Modules = std::vector<std::pair<std::string, const torch::nn::Module*>>;

/// One pass over the objects of a state.
struct Walk {
  StateDict out;
  Modules modules;
  int rank = 0;
  bool loading = false;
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

template <typename T>
concept PointsToModule = requires(T holder) {
  { *holder } -> std::convertible_to<const torch::nn::Module&>;
};

/// What to save or load, written in braces: `{{"model", model}, {"step", step}}`. It refers to the
/// objects, which must outlive it; a temporary value is copied, and can only be saved.
class State {
 public:
  // Implicit, so that objects can be listed as they are.
  // NOLINTBEGIN(google-explicit-constructor)
  State(std::initializer_list<Entry> entries);
  State(std::vector<Entry> entries);
  State(const torch::nn::Module& module);
  template <PointsToModule Holder>
  State(const Holder& holder) : State(static_cast<const torch::nn::Module&>(*holder)) {}
  /// LibTorch's Adam, AdamW, SGD, RMSprop or Adagrad, or a class derived from one.
  State(torch::optim::Optimizer& optimizer);
  template <std::derived_from<Stateful> T>
    requires(!std::derived_from<T, torch::nn::Module>)
  State(T& object) : State(of_stateful(object)) {}
  /// A load replaces it by the loaded one.
  State(StateDict& dict);
  State(const StateDict& dict);
  /// It is filled in place. An undefined one takes the saved shape.
  State(at::Tensor& tensor);
  State(const at::Tensor& tensor);
  State(const at::Generator& generator);
  State(const char* text) : State(std::string(text)) {}

  template <typename T>
    requires(plain::Plain<std::remove_cvref_t<T>> &&
             !std::same_as<std::remove_cvref_t<T>, at::Tensor> &&
             !std::same_as<std::remove_cvref_t<T>, std::vector<Entry>>)
  State(T&& value) {  // NOLINT(bugprone-forwarding-reference-overload)
    if constexpr (std::is_lvalue_reference_v<T> && !std::is_const_v<std::remove_reference_t<T>>) {
      describe_ = [&value](Walk& walk, const std::string& path) {
        return describe_variable(value, walk, path);
      };
    } else {
      describe_ = [copy = std::forward<T>(value)](Walk& walk, const std::string& path) {
        refuse_load(walk, path);
        return Described{plain::encode(copy, walk.out)};
      };
    }
  }
  // NOLINTEND(google-explicit-constructor)

  /// The mesh of the first shard, if there is one.
  [[nodiscard]] std::optional<Mesh> find_mesh() const;
  /// The modules in it, at any depth.
  [[nodiscard]] const Modules& modules() const { return modules_; }
  Described describe(Walk& walk, const std::string& path) const;

 protected:
  void make_per_rank();

 private:
  State() = default;
  static State of_stateful(Stateful& object);
  static void refuse_load(const Walk& walk, const std::string& path);

  template <typename T>
  static Described describe_variable(T& variable, Walk& walk, const std::string& path) {
    Value node = plain::encode(variable, walk.out);
    if (!walk.loading) return {std::move(node)};
    // None, unlike an empty mapping, must be in the checkpoint.
    if (node.is(Value::Kind::kDict) && node.as_dict().empty()) node = Value();
    return {request::as_saved(std::move(node)),
            [&variable, path](const Value& loaded, Restore& restore) {
              restore.changes.emplace_back(
                  [&variable, value = plain::decode<T>(loaded, restore.loaded, path)] {
                    variable = value;
                  });
            }};
  }

  std::function<Described(Walk& walk, const std::string& path)> describe_;
  Modules modules_;
};

struct Entry {
  std::string key;
  State state;
};

/// Marks state that differs by rank, such as a generator's: each rank gets back its own. On another
/// number of ranks a load warns; ranks that saved get their values, and new ones keep theirs.
class PerRank : public State {
 public:
  explicit PerRank(State state) : State(std::move(state)) { make_per_rank(); }
};

/// An object that lists its own state. A module that derives from it too has that state under
/// "_extra_state", as in Python.
class Stateful {
 public:
  virtual ~Stateful() = default;

  /// Its members, in braces. Containers among them come back as saved, whatever they hold now.
  virtual State state() = 0;
  /// Called once a load has set them.
  virtual void after_load() {}
};

/// Calls `described.restore`, and turns what it throws into a problem.
void restore_from(const Described& described, const Value& loaded, Restore& restore);

}  // namespace shardkit::state
