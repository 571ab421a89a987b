#include "shardkit/state/undo.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include <cstring>

#include "shardkit/base/channel.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::state {

void apply_all(const Changes& changes) {
  std::exception_ptr first;
  for (const Change& change : changes) {
    try {
      change();
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  }
  if (first) std::rethrow_exception(first);
}

void apply_or_undo(const Change& apply, const Change& undo) {
  try {
    apply();
  } catch (const PeerError&) {
    throw;
  } catch (const std::exception& error) {
    try {
      if (undo) undo();
    } catch (const std::exception& again) {
      fail(error.what(), "; putting back the earlier state failed too: ", again.what());
    }
    throw;
  }
}

at::Tensor Backup::Copy::as_tensor() const {
  return at::from_blob(bytes.get(), sizes, at::dtype(original.scalar_type()));
}

void Backup::add(const at::Tensor& tensor) {
  if (tensor.is_meta() || tensor.numel() == 0) return;
  if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes) return;
  Copy& copy = copies_[{tensor.const_data_ptr(), tensor.sizes().vec(), tensor.strides().vec()}];
  if (copy.bytes) return;
  // NOLINTNEXTLINE(*-avoid-c-arrays)
  copy = {tensor, tensor.sizes().vec(),
          std::make_unique_for_overwrite<std::byte[]>(tensor.nbytes())};
  if (tensor::is_plain_memory(tensor)) {
    std::memcpy(copy.bytes.get(), tensor.const_data_ptr(), tensor.nbytes());
  } else {
    copy.as_tensor().copy_(tensor.detach());
  }
}

void Backup::put_back() const {
  for (const auto& [key, copy] : copies_) {
    const c10::InferenceMode mode(copy.original.is_inference());
    const at::NoGradGuard no_grad;
    // A setter may have resized it.
    if (copy.original.sizes() != copy.sizes) copy.original.resize_(copy.sizes);
    copy.original.copy_(copy.as_tensor());
  }
}

}  // namespace shardkit::state
