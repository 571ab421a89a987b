#include "shardkit/format/torch_tensor.h"

#include <algorithm>
#include <array>

#include "shardkit/base/checked.h"

namespace shardkit::format {
namespace {

struct StorageClass {
  std::string_view name;
  DType dtype;
};

constexpr std::array<StorageClass, 12> kStorageClasses{{
    {"FloatStorage", DType::kFloat32},
    {"BFloat16Storage", DType::kBFloat16},
    {"HalfStorage", DType::kFloat16},
    {"DoubleStorage", DType::kFloat64},
    {"LongStorage", DType::kInt64},
    {"IntStorage", DType::kInt32},
    {"ShortStorage", DType::kInt16},
    {"CharStorage", DType::kInt8},
    {"ByteStorage", DType::kUInt8},
    {"BoolStorage", DType::kBool},
    {"ComplexFloatStorage", DType::kComplex64},
    {"ComplexDoubleStorage", DType::kComplex128},
}};

constexpr std::string_view kTorchModule = "torch.";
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
  if (!name.starts_with(kTorchModule)) return std::nullopt;
  const auto* found =
      std::ranges::find(kStorageClasses, name.substr(kTorchModule.size()), &StorageClass::name);
  return found == kStorageClasses.end() ? std::nullopt : std::optional(found->dtype);
}

void check_view(const TorchTensor& tensor) {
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
  if (last >= tensor.storage_bytes / element_size) {
    fail("a tensor reaches element ", last, " of a storage of ",
         tensor.storage_bytes / element_size);
  }
  if (bytes > std::max(tensor.storage_bytes, kMaxExpandedTensorBytes)) {
    fail_inconclusive("a tensor expands a storage of ", tensor.storage_bytes, " bytes to ", bytes,
                      ", but the limit is ", kMaxExpandedTensorBytes);
  }
}

/// The arguments are (storage, offset, shape, strides, requires_grad, hooks), then in version 3 the
/// dtype, then perhaps a dict of flags.
std::optional<TorchTensor> decode_view(std::string_view function, const PickleNode& arguments) {
  using Kind = PickleNode::Kind;
  if (function != kRebuildV2 && function != kRebuildV3) return std::nullopt;
  // ("storage", class, name, device, element count)
  const PickleNode& storage = arguments.at(0).as(Kind::kPersistent).at(0);
  const std::optional<DType> stored = dtype_of_storage(storage.at(1).as(Kind::kGlobal).text());
  if (!stored) refuse_pickled_class(storage.at(1).text());

  TorchTensor tensor{.dtype = *stored,
                     .shape = arguments.at(2).shape(),
                     .strides = arguments.at(3).shape(),
                     .offset = arguments.at(1).integer(),
                     .storage = std::string(storage.at(2).string()),
                     .storage_bytes = checked_mul(storage.at(4).integer(), dtype_size(*stored))};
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
  check_view(tensor);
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

bool is_torch_tensor_global(std::string_view name) {
  return name == kRebuildV2 || name == kRebuildV3 || name == kRebuildWithAttributes ||
         rebuilds_parameter(name) || is_plain_tensor_class(name) || dtype_of_storage(name) ||
         dtype_of_global(name);
}

std::optional<DType> dtype_of_global(std::string_view name) {
  if (!name.starts_with(kTorchModule)) return std::nullopt;
  return dtype_from_name(name.substr(kTorchModule.size()));
}

std::string_view torch_storage_class(DType dtype) {
  const auto* found = std::ranges::find(kStorageClasses, dtype, &StorageClass::dtype);
  return found == kStorageClasses.end() ? "" : found->name;
}

}  // namespace shardkit::format
