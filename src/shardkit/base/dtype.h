#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace shardkit {

/// The type of a tensor's elements. Files hold the names and not these numbers, but dtype.cpp
/// relies on the order.
enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat4E2M1FnX2,  ///< One element is a byte that packs two numbers, as in torch.
  kFloat8E4M3Fn,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};

inline constexpr int kDTypeCount = static_cast<int>(DType::kComplex128) + 1;

/// A format that has no name for a dtype has an empty one here.
struct DTypeFacts {
  std::string_view name;  ///< torch's, without its prefix: "float32".
  int64_t size = 0;       ///< Bytes per element.
  std::string_view safetensors_name;
  std::string_view storage_class;  ///< In torch.save's pickles.
};

const DTypeFacts& facts_of(DType dtype);
std::optional<DType> dtype_from_name(std::string_view name,
                                     std::string_view DTypeFacts::* kind = &DTypeFacts::name);

inline int64_t dtype_size(DType dtype) {
  return facts_of(dtype).size;
}

inline std::string_view dtype_name(DType dtype) {
  return facts_of(dtype).name;
}

/// Whether the elements are real floating-point numbers.
bool is_floating(DType dtype);
bool is_complex(DType dtype);

}  // namespace shardkit
