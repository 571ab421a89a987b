#pragma once

#include <cstdint>
#include <map>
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
  std::string storage;  ///< Its name in the file.
};

/// What a pickle says of a storage that lies outside it.
struct TorchStorage {
  std::string name;
  int64_t elements = 0;
  std::optional<int64_t> bytes;  ///< Absent if its class is unknown.
};
using TorchStorages = std::map<std::string, TorchStorage, std::less<>>;

/// Every storage that a pickle refers to, also from within objects of unknown classes. Throws if
/// two references to one disagree, so every decoded tensor lies inside the storage of its name.
TorchStorages list_torch_storages(const Pickle& pickle, ExpansionBudget& budget);

/// The tensor or Parameter that a node stands for; nothing if it is something else. Throws
/// InconclusiveError for a tensor that is sound but not supported.
std::optional<TorchTensor> decode_torch_tensor(const PickleNode& node);

/// The dtype that a global such as "torch.float32" is.
std::optional<DType> dtype_of_global(std::string_view name);

}  // namespace shardkit::format
