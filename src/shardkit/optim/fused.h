#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace shardkit::optim {

// The steps that both fronts share: a few fused calls over lists of plain, local tensors. They do
// not communicate. Shards may be empty, and of several dtypes and devices.

struct AdamStep {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  bool decoupled = false;  ///< AdamW's weight decay.
};

struct AdamTensors {
  at::Tensor param;
  at::Tensor grad;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor max_exp_avg_sq;  ///< Only with amsgrad.
  int64_t step = 0;           ///< Counting this one.
};

void adam_step(const AdamStep& options, const std::vector<AdamTensors>& tensors);

struct SgdStep {
  double lr = 0;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

struct SgdTensors {
  at::Tensor param;
  at::Tensor grad;
  at::Tensor momentum_buffer;  ///< Only with momentum.
  bool first = false;          ///< The buffer is new, and this step fills it.
};

void sgd_step(const SgdStep& options, const std::vector<SgdTensors>& tensors);

}  // namespace shardkit::optim
