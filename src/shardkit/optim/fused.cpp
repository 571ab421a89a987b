#include "shardkit/optim/fused.h"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>

#include <array>
#include <map>
#include <tuple>

#include "shardkit/base/fail.h"
#include "shardkit/optim/decay.h"

namespace shardkit::optim {
namespace {

/// The argument lists of one fused call. The kernels walk raw memory and check little, so this
/// checks the shapes, and lets a tensor with other strides stand in by a contiguous copy.
template <size_t N>
class Batch {
 public:
  void add(const std::array<at::Tensor, N>& tensors) {
    const at::Tensor& param = tensors[0];
    for (size_t i = 0; i < N; ++i) {
      const at::Tensor& tensor = tensors[i];
      if (!tensor.defined()) continue;
      if (tensor.layout() != at::kStrided) fail("step: sparse gradients are not supported");
      if (tensor.sizes() != param.sizes() || tensor.dtype() != param.dtype()) {
        fail("step: a parameter is ", param.dtype(), ' ', param.sizes(),
             " but its gradient or state is ", tensor.dtype(), ' ', tensor.sizes());
      }
      const at::Tensor dense = tensor.contiguous();
      if (!dense.is_same(tensor) && i != 1) copies_.emplace_back(tensor, dense);
      lists[i].push_back(dense.is_complex() ? at::view_as_real(dense) : dense);
    }
  }

  void write_back() const {
    for (const auto& [original, copy] : copies_) original.copy_(copy);
  }

  std::array<std::vector<at::Tensor>, N> lists;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

/// What the tensors of one call share: device, dtype, and a count of steps.
using BatchKey = std::tuple<at::DeviceType, at::DeviceIndex, at::ScalarType, int64_t>;

BatchKey key_of(const at::Tensor& param, int64_t step) {
  return {param.device().type(), param.device().index(), param.scalar_type(), step};
}

}  // namespace

void adam_step(const AdamStep& options, const std::vector<AdamTensors>& tensors) {
  // Autograd's fallback for the fused kernels costs more for each tensor than a small one's step.
  const at::AutoDispatchBelowAutograd no_autograd;
  std::map<BatchKey, Batch<5>> batches;
  for (const AdamTensors& t : tensors) {
    if (t.param.numel() == 0) continue;
    batches[key_of(t.param, t.step)].add({t.param, t.grad, t.exp_avg, t.exp_avg_sq,
                                          options.amsgrad ? t.max_exp_avg_sq : at::Tensor()});
  }
  for (const auto& [key, batch] : batches) {
    const auto& [params, grads, avgs, squares, max_squares] = batch.lists;
    const std::vector<at::Tensor> steps(
        params.size(), at::full({}, std::get<3>(key), params[0].options().dtype(at::kFloat)));
    if (options.decoupled) {
      at::_fused_adamw_(params, grads, avgs, squares, max_squares, steps, options.lr, options.beta1,
                        options.beta2, options.weight_decay, options.eps, options.amsgrad,
                        options.maximize);
    } else {
      at::_fused_adam_(params, grads, avgs, squares, max_squares, steps, options.lr, options.beta1,
                       options.beta2, options.weight_decay, options.eps, options.amsgrad,
                       options.maximize);
    }
    batch.write_back();
  }
}

namespace {

/// For 16-bit tensors on the CPU, which the fused SGD of torch 2.11 updates wrongly.
void unfused_sgd_step(const SgdStep& options, const SgdTensors& t) {
  at::Tensor change = options.maximize ? t.grad.neg() : t.grad;
  if (options.weight_decay != 0) change = change.add(t.param, options.weight_decay);
  if (options.momentum != 0) {
    t.first ? t.momentum_buffer.copy_(change)
            : decay(t.momentum_buffer, options.momentum).add_(change, 1 - options.dampening);
    change = options.nesterov ? change.add(t.momentum_buffer, options.momentum) : t.momentum_buffer;
  }
  t.param.add_(change, -options.lr);
}

}  // namespace

void sgd_step(const SgdStep& options, const std::vector<SgdTensors>& tensors) {
  const at::NoGradGuard no_grad;
  std::map<BatchKey, Batch<3>> batches;
  for (const SgdTensors& t : tensors) {
    if (t.param.numel() == 0) continue;
    if (t.param.is_cpu() && t.param.element_size() == 2) {
      unfused_sgd_step(options, t);
    } else {
      batches[key_of(t.param, t.first ? 1 : 0)].add({t.param, t.grad, t.momentum_buffer});
    }
  }
  for (const auto& [key, batch] : batches) {
    const auto& [params, grads, buffers] = batch.lists;
    at::_fused_sgd_(params, grads, buffers, options.weight_decay, options.momentum, options.lr,
                    options.dampening, options.nesterov, options.maximize, std::get<3>(key) == 1);
    batch.write_back();
  }
}

}  // namespace shardkit::optim
