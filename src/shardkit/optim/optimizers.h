#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <optional>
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

class AdamW : public torch::optim::AdamW {
 public:
  explicit AdamW(std::vector<at::Tensor> params, const AdamWOptions& options = {});
  explicit AdamW(const std::vector<ParamGroup<AdamWOptions>>& groups);

  at::Tensor step(LossClosure closure = nullptr) override;

 private:
  bool checked_ = false;
};

class Adam : public torch::optim::Adam {
 public:
  explicit Adam(std::vector<at::Tensor> params, const AdamOptions& options = {});
  explicit Adam(const std::vector<ParamGroup<AdamOptions>>& groups);

  at::Tensor step(LossClosure closure = nullptr) override;

 private:
  bool checked_ = false;
};

class SGD : public torch::optim::SGD {
 public:
  explicit SGD(std::vector<at::Tensor> params, const SGDOptions& options = {});
  explicit SGD(const std::vector<ParamGroup<SGDOptions>>& groups);

  at::Tensor step(LossClosure closure = nullptr) override;

 private:
  bool checked_ = false;
};

}  // namespace shardkit::optim
