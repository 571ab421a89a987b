#pragma once

// LibTorch's optimizers keep their options and state in structs. This gives them Python's names.

#include <torch/optim/optimizer.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/state/state_dict.h"

namespace shardkit::state {

struct ParameterState {
  std::optional<int64_t> step;
  std::vector<std::pair<std::string, at::Tensor>> tensors;  ///< Each has the parameter's shape.
};

class OptimizerKind {
 public:
  /// Throws for an optimizer whose options and state are of no known type.
  static const OptimizerKind& of(const torch::optim::Optimizer& optimizer, const std::string& path);

  virtual ~OptimizerKind() = default;

  /// With the options that only Python has, at their defaults.
  [[nodiscard]] virtual Dict write_options(const torch::optim::OptimizerOptions& options) const = 0;
  /// Throws if `saved` is another kind's, or asks for what LibTorch's optimizer cannot do.
  [[nodiscard]] virtual std::unique_ptr<torch::optim::OptimizerOptions> read_options(
      const Dict& saved, const std::string& path) const = 0;

  /// The keys that a parameter's state has under these options.
  [[nodiscard]] virtual std::vector<std::string> state_keys(
      const torch::optim::OptimizerOptions& options) const = 0;
  [[nodiscard]] virtual ParameterState write_state(
      const torch::optim::OptimizerParamState& state) const = 0;
  [[nodiscard]] virtual std::unique_ptr<torch::optim::OptimizerParamState> read_state(
      const ParameterState& state) const = 0;
  /// Whether the constructor makes the state, so that a step cannot do without it.
  [[nodiscard]] virtual bool always_has_state() const = 0;
};

}  // namespace shardkit::state
