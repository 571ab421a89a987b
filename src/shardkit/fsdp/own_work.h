#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace shardkit::fsdp {

/// Copies and casts of ours are no part of the user's graph or of a `torch.func` transform, and
/// their results outlive the call.
class OwnWork {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_transforms_{
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode})};
};

}  // namespace shardkit::fsdp
