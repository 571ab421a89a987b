#pragma once

// Optimizer state by parameter name, in the layout of PyTorch's get_state_dict:
//   {"state": {NAME: {"step": ..., "exp_avg": ...}}, "param_groups": [{"lr": ..., "params":
//   [NAME]}]}

#include <string>
#include <vector>

#include "shardkit/state/describe.h"

namespace shardkit::state {

struct OptimizerRules {
  /// A parameter's group must hold the same parameters as when it was saved.
  bool strict = true;
  /// The loaded tensors are nobody else's, so the optimizer may keep those that fit.
  bool adopt_tensors = true;
};

/// The groups of all the optimizers are listed in turn. Names come from `walk.modules`; if one
/// optimizer has the same name in two of them, each name begins with its module's path.
Described describe_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Walk& walk,
                              const std::string& path, OptimizerRules rules = {});

}  // namespace shardkit::state
