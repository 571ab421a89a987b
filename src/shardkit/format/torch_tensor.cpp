#include "shardkit/format/torch_tensor.h"

#include <algorithm>

#include "shardkit/base/checked.h"

namespace shardkit::format {
namespace {

constexpr std::string_view kTorchModule = "torch.";
constexpr std::string_view kRebuildV1 = "torch._utils._rebuild_tensor";
constexpr std::string_view kRebuildV2 = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kRebuildV3 = "torch._utils._rebuild_tensor_v3";
constexpr std::string_view kRebuildWithAttributes = "torch._tensor._rebuild_from_type_v2";

bool rebuilds_parameter(std::string_view name) {
  return name == "torch._utils._rebuild_parameter" ||
         name == "torch._utils._rebuild_parameter_with_state";
}

bool is_plain_tensor_class(std::string_view name) {
  return name == "torch.Tensor" || name == "torch.nn.parameter.Parameter";
}

std::optional<DType> dtype_of_storage(std::string_view name) {
  if (name == "torch.storage.UntypedStorage") return DType::kUInt8;
  // The earliest releases name a GPU's storage by a class of its own.
  const std::string_view module = name.substr(0, name.rfind('.') + 1);
  if (module != kTorchModule && module != "torch.cuda.") return std::nullopt;
  return dtype_from_name(name.substr(module.size()), &DTypeFacts::storage_class);
}

std::optional<int64_t> element_size_of_storage(std::string_view name) {
  if (const std::optional<DType> dtype = dtype_of_storage(name)) return dtype_size(*dtype);
  // Quantised tensors are not read, but their storages lie among the others.
  if (name == "torch.QInt32Storage") return 4;
  if (name == "torch.QInt8Storage" || name.starts_with("torch.QUInt")) return 1;
  return std::nullopt;
}

/// `id` is ("storage", class, name, device, element count), and in the older format one more item.
TorchStorage decode_storage(const PickleNode& id) {
  TorchStorage storage{.name = std::string(id.at(2).string()), .elements = id.at(4).integer()};
  if (storage.elements < 0) fail("a storage has ", storage.elements, " elements");
  if (const auto size = element_size_of_storage(id.at(1).as(PickleNode::Kind::kGlobal).text())) {
    storage.bytes = checked_mul(storage.elements, *size);
  }
  return storage;
}

void check_view(const TorchTensor& tensor, int64_t storage_bytes) {
  const int64_t element_size = dtype_size(tensor.dtype);
  const int64_t bytes = checked_mul(layout::numel(tensor.shape), element_size);
  if (tensor.strides.size() != tensor.shape.size() || tensor.offset < 0 ||
      std::ranges::any_of(tensor.strides, [](int64_t stride) { return stride < 0; })) {
    fail("a tensor of shape ", layout::to_string(tensor.shape), " has the strides ",
         layout::to_string(tensor.strides), " and the offset ", tensor.offset);
  }
  if (bytes == 0) return;
  int64_t last = tensor.offset;
  for (size_t d = 0; d < tensor.shape.size(); ++d) {
    last = checked_add(last, checked_mul(tensor.shape[d] - 1, tensor.strides[d]));
  }
  if (last >= storage_bytes / element_size) {
    fail("a tensor reaches element ", last, " of a storage of ", storage_bytes / element_size);
  }
  if (bytes > std::max(storage_bytes, kMaxExpandedTensorBytes)) {
    fail_inconclusive("a tensor expands a storage of ", storage_bytes, " bytes to ", bytes,
                      ", but the limit is ", kMaxExpandedTensorBytes);
  }
}

/// The arguments are (storage, offset, shape, strides), from version 2 on (requires_grad, hooks),
/// then in version 3 the dtype, then perhaps a dict of flags.
std::optional<TorchTensor> decode_view(std::string_view function, const PickleNode& arguments) {
  using Kind = PickleNode::Kind;
  if (function != kRebuildV1 && function != kRebuildV2 && function != kRebuildV3) {
    return std::nullopt;
  }
  const PickleNode& id = arguments.at(0).as(Kind::kPersistent).at(0);
  TorchStorage storage = decode_storage(id);
  const std::optional<DType> stored = dtype_of_storage(id.at(1).text());
  if (!stored || !storage.bytes) refuse_pickled_class(id.at(1).text());

  TorchTensor tensor{.dtype = *stored,
                     .shape = arguments.at(2).shape(),
                     .strides = arguments.at(3).shape(),
                     .offset = arguments.at(1).integer(),
                     .storage = std::move(storage.name)};
  // Before PyTorch 0.4 a storage could be a part of another: (its name, offset, element count).
  if (id.items().size() > 5 && !id.at(5).is(Kind::kNone)) {
    tensor.offset = checked_add(tensor.offset, id.at(5).at(1).integer());
  }
  size_t next = 6;
  if (function == kRebuildV3) {
    const std::string_view name = arguments.at(next++).as(Kind::kGlobal).text();
    const std::optional<DType> dtype = dtype_of_global(name);
    if (!dtype) fail_inconclusive("the dtype ", quote(name), " is not supported");
    tensor.dtype = *dtype;
  }
  if (arguments.items().size() > next && !arguments.at(next).is(Kind::kNone) &&
      !arguments.at(next).items().empty()) {
    fail_inconclusive("a tensor is a lazily conjugated or negated view, which is not supported; ",
                      "save its resolve_conj().resolve_neg()");
  }
  check_view(tensor, *storage.bytes);
  return tensor;
}

}  // namespace

std::optional<TorchTensor> decode_torch_tensor(const PickleNode& node) {
  using Kind = PickleNode::Kind;
  if (!node.is(Kind::kCall)) return std::nullopt;
  const PickleNode& data = rebuilds_parameter(node.callee()) ? node.arguments().at(0) : node;
  if (data.callee() != kRebuildWithAttributes) return decode_view(data.callee(), data.arguments());
  // (function, class, its arguments, attributes). A subclass may give the bytes any meaning.
  const PickleNode& arguments = data.arguments();
  if (!is_plain_tensor_class(arguments.at(1).as(Kind::kGlobal).text())) return std::nullopt;
  return decode_view(arguments.at(0).as(Kind::kGlobal).text(), arguments.at(2));
}

TorchStorages list_torch_storages(const Pickle& pickle, ExpansionBudget& budget) {
  TorchStorages storages;
  for (const PickleNode* id : pickle.persistent_ids()) {
    const TorchStorage storage = decode_storage(*id);
    budget.spend(sizeof storage + storage.name.size());
    if (storages.try_emplace(storage.name, storage).first->second.bytes != storage.bytes) {
      fail("the pickle gives the storage ", quote(storage.name), " two sizes");
    }
  }
  return storages;
}

std::optional<DType> dtype_of_global(std::string_view name) {
  if (!name.starts_with(kTorchModule)) return std::nullopt;
  return dtype_from_name(name.substr(kTorchModule.size()));
}

}  // namespace shardkit::format
