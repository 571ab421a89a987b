#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkit/comm/mesh.h"
#include "shardkit/state/state.h"

/// State dicts with the plain model's keys, as in PyTorch's
/// torch.distributed.checkpoint.state_dict. With `full_state_dict` or `broadcast_from_rank0`, every
/// rank must make the call. A setter that throws has changed nothing.
namespace shardkit::state {

struct StateDictOptions {
  /// Getters gather full tensors. Setters take full tensors with or without it.
  bool full_state_dict = false;
  /// Getters return tensors on the CPU; with `full_state_dict`, only rank 0 gets any.
  bool cpu_offload = false;
  bool ignore_frozen_params = false;
  /// Setters throw for missing and unexpected keys.
  bool strict = true;
  /// Setters take rank 0's full state dict, and ignore the other ranks' argument.
  bool broadcast_from_rank0 = false;
  /// Getters give "state.NAME.KEY" and "param_groups.NAME.KEY". Setters take either form.
  bool flatten_optimizer_state_dict = false;
  /// By default the model's, or else the one from the environment.
  std::optional<Mesh> mesh;
};

struct IncompatibleKeys {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

/// One optimizer, or several as `{&first, &second}`.
struct Optimizers {
  // NOLINTBEGIN(google-explicit-constructor)
  Optimizers(torch::optim::Optimizer& one) : all{&one} {}
  Optimizers(std::initializer_list<torch::optim::Optimizer*> several) : all(several) {}
  // NOLINTEND(google-explicit-constructor)

  std::vector<torch::optim::Optimizer*> all;
};

struct StateDicts {
  StateDict model;
  StateDict optimizer;
};

/// Tensors that need no gathering and no moving share the model's or the optimizer's memory.
StateDict get_model_state_dict(const torch::nn::Module& model,
                               const StateDictOptions& options = {});
/// It takes no step: a fresh optimizer gives an empty "state", which `checkpoint::load` can fill.
StateDict get_optimizer_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                                   const StateDictOptions& options = {});
StateDicts get_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                          const StateDictOptions& options = {});

IncompatibleKeys set_model_state_dict(const torch::nn::Module& model, const StateDict& dict,
                                      const StateDictOptions& options = {});
void set_optimizer_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                              const StateDict& dict, const StateDictOptions& options = {});
IncompatibleKeys set_state_dict(const torch::nn::Module& model, const Optimizers& optimizers,
                                const StateDicts& dicts, const StateDictOptions& options = {});

}  // namespace shardkit::state
