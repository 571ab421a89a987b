#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <memory>
#include <utility>
#include <vector>

#include "shardkit/optim/muon_options.h"

// LibTorch's optimizers with a fused step. They are those classes, with their options and state, so
// schedulers and `param_groups()` work as ever. A parameter that is listed twice is stepped once.
// Only Muon's step communicates, except that the first of any compares the ranks' gradients of any
// plain parameters beside the shards, and throws if they differ.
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

/// LibTorch has no Muon, so this is the class that it would have.
class MuonBase : public torch::optim::Optimizer {
 public:
  MuonBase(const std::vector<torch::optim::OptimizerParamGroup>& groups,
           const MuonGroupOptions& defaults);

  at::Tensor step(LossClosure closure) override;
  // These throw. Save it with `shardkit::checkpoint`.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct Steps;
  std::shared_ptr<Steps> steps_;
};

/// Python's `torch.optim.Muon`. Each parameter is a matrix, or a stack of them along its first
/// dimension. Every rank must call `step`, in which each matrix is orthogonalised by one rank.
struct Muon : Fused<MuonBase, MuonOptions> {
  explicit Muon(std::vector<at::Tensor> params, const MuonOptions& options = {})
      : Muon(std::vector<ParamGroup<MuonOptions>>{{std::move(params), options}}) {}
  explicit Muon(const std::vector<ParamGroup<MuonOptions>>& groups);
};

}  // namespace shardkit::optim
