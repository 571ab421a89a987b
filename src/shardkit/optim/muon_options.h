#pragma once

#include <torch/optim/optimizer.h>

#include <optional>
#include <string>
#include <tuple>

namespace shardkit::optim {

/// Those of Python's `torch.optim.Muon`.
struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::tuple<double, double, double> ns_coefficients = {3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  int64_t ns_steps = 5;
  /// "original", which is also the default, "match_rms_adamw" or "spectral_unclamped".
  std::optional<std::string> adjust_lr_fn;
};

/// What `param_groups()[i].options()` is.
struct MuonGroupOptions final : torch::optim::OptimizerOptions, MuonOptions {
  explicit MuonGroupOptions(const MuonOptions& options) : MuonOptions(options) {}
  explicit MuonGroupOptions(double lr) : MuonOptions{.lr = lr} {}

  [[nodiscard]] double get_lr() const override { return lr; }
  void set_lr(double value) override { lr = value; }
  [[nodiscard]] std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<MuonGroupOptions>(*this);
  }
};

struct MuonParamState : torch::optim::OptimizerCloneableParamState<MuonParamState> {
  at::Tensor momentum_buffer;
};

}  // namespace shardkit::optim
