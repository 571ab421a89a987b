#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shardkit/base/dtype.h"
#include "shardkit/format/pickle.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::format {

/// A tensor with a stride of 0 is larger than its storage, but may not be larger than this.
inline constexpr int64_t kMaxExpandedTensorBytes = int64_t{4} << 30;

/// A tensor as torch.save describes it: a view that lies inside a storage.
struct TorchTensor {
  DType dtype = DType::kFloat32;
  layout::Shape shape;
  layout::Shape strides;  ///< In elements, like `offset`; never negative.
  int64_t offset = 0;
  std::string storage;  ///< Its name in the archive's data folder.
  int64_t storage_bytes = 0;
};

/// The tensor or Parameter that a node stands for; nothing if it is something else.
std::optional<TorchTensor> decode_torch_tensor(const PickleNode& node);

/// Whether "module.name" is one of those that plain tensors are pickled with.
bool is_torch_tensor_global(std::string_view name);

/// The dtype that a global such as "torch.float32" is.
std::optional<DType> dtype_of_global(std::string_view name);

/// "FloatStorage", or empty for the newer dtypes, which have no storage class.
std::string_view torch_storage_class(DType dtype);

}  // namespace shardkit::format
