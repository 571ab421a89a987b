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

#include "shardkit/state/plain.h"
#include "shardkit/state/state_dict.h"

namespace shardkit::state {

class Stateful;
struct Describer;
struct Entry;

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
  State(const std::vector<Entry>& entries);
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
  State(T&& value)  // NOLINT(bugprone-forwarding-reference-overload)
      : State(of_plain(plain::access(std::forward<T>(value)))) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct Describer;

  explicit State(std::shared_ptr<const Describer> describer) : describer_(std::move(describer)) {}
  static State of_stateful(Stateful& object);
  static State of_plain(plain::Access access);

  std::shared_ptr<const Describer> describer_;
};

struct Entry {
  std::string key;
  State state;
};

/// Marks state that differs by rank, such as a generator's: each rank gets back its own. On another
/// number of ranks a load warns; ranks that saved get their values, and new ones keep theirs.
class PerRank : public State {
 public:
  explicit PerRank(const State& state);
};

/// An object that lists its own state. A module that derives from it too has that state under
/// "_extra_state", as in Python.
class Stateful {
 public:
  virtual ~Stateful() = default;

  /// Its members, in braces. Containers among them come back as saved, whatever they hold now.
  virtual State state() = 0;
  /// Called once a load has set them. If it throws, the load is undone, and it is called again.
  virtual void after_load() {}
};

}  // namespace shardkit::state
