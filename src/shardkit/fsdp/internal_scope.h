#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace shardkit::fsdp {

/// Keeps the engine's copies and casts out of the user's graph, inference mode and `torch.func`
/// transforms, which their results outlive.
class InternalScope {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_transforms_{
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode})};
};

}  // namespace shardkit::fsdp
