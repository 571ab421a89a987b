#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <utility>
#include <vector>

// LibTorch's optimizers with a fused step. They are those classes, with their options and state, so
// schedulers and `param_groups()` work as ever. A parameter that is listed twice is stepped once.
// A step does not communicate, except that the first compares the ranks' gradients of any plain
// parameters beside the shards, and throws if they differ.
namespace shardkit::optim {

struct AdamWOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
};

struct AdamOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// Parameters with options of their own. A field that is left out has its default.
template <typename Options>
struct ParamGroup {
  std::vector<at::Tensor> params;
  Options options;
};

template <typename Base, typename Options>
class Fused : public Base {
 public:
  explicit Fused(std::vector<at::Tensor> params, const Options& options = {})
      : Fused(std::vector<ParamGroup<Options>>{{std::move(params), options}}) {}
  explicit Fused(const std::vector<ParamGroup<Options>>& groups);

  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override;

 private:
  bool plain_gradients_agree_ = false;
};

struct AdamW : Fused<torch::optim::AdamW, AdamWOptions> {
  using Fused::Fused;
};
struct Adam : Fused<torch::optim::Adam, AdamOptions> {
  using Fused::Fused;
};
struct SGD : Fused<torch::optim::SGD, SGDOptions> {
  using Fused::Fused;
};

}  // namespace shardkit::optim
