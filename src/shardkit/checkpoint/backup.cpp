#include "shardkit/checkpoint/backup.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <cstring>
#include <set>
#include <tuple>

#include "shardkit/layout/box.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::checkpoint {

at::Tensor Backup::Copy::as_tensor() const {
  return at::from_blob(bytes.get(), sizes, at::dtype(original.scalar_type()));
}

Backup::Backup(std::span<const at::Tensor> tensors) {
  const at::NoGradGuard no_grad;
  std::set<std::tuple<const void*, layout::Shape, layout::Shape>> seen;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_meta() || tensor.numel() == 0 ||
        at::has_internal_overlap(tensor) == at::MemOverlap::Yes ||
        !seen.emplace(tensor.const_data_ptr(), tensor.sizes().vec(), tensor.strides().vec())
             .second) {
      continue;
    }
    // NOLINTNEXTLINE(*-avoid-c-arrays)
    copies_.push_back({tensor, tensor.sizes().vec(),
                       std::make_unique_for_overwrite<std::byte[]>(tensor.nbytes())});
    if (tensor::is_plain_memory(tensor)) {
      std::memcpy(copies_.back().bytes.get(), tensor.const_data_ptr(), tensor.nbytes());
    } else {
      copies_.back().as_tensor().copy_(tensor);
    }
  }
}

void Backup::put_back() const {
  for (const Copy& copy : copies_) {
    const c10::InferenceMode mode(copy.original.is_inference());
    const at::NoGradGuard no_grad;
    // A setter may have resized it.
    if (copy.original.sizes() != copy.sizes) copy.original.resize_(copy.sizes);
    copy.original.copy_(copy.as_tensor());
  }
}

}  // namespace shardkit::checkpoint
