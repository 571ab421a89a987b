#include "shardkit/tensor/dtype.h"

#include <array>

namespace shardkit::tensor {
namespace {

/// In the order of DType.
constexpr std::array<at::ScalarType, kDTypeCount> kScalarTypes = {at::kBool,
                                                                  at::kByte,
                                                                  at::kChar,
                                                                  at::kUInt16,
                                                                  at::kShort,
                                                                  at::kUInt32,
                                                                  at::kInt,
                                                                  at::kUInt64,
                                                                  at::kLong,
                                                                  at::kFloat4_e2m1fn_x2,
                                                                  at::kFloat8_e4m3fn,
                                                                  at::kFloat8_e4m3fnuz,
                                                                  at::kFloat8_e5m2,
                                                                  at::kFloat8_e5m2fnuz,
                                                                  at::kFloat8_e8m0fnu,
                                                                  at::kHalf,
                                                                  at::kBFloat16,
                                                                  at::kFloat,
                                                                  at::kDouble,
                                                                  at::kComplexHalf,
                                                                  at::kComplexFloat,
                                                                  at::kComplexDouble};

}  // namespace

std::optional<DType> to_dtype(at::ScalarType type) {
  for (size_t i = 0; i < kScalarTypes.size(); ++i) {
    if (kScalarTypes[i] == type) return static_cast<DType>(i);
  }
  return std::nullopt;
}

at::ScalarType to_scalar_type(DType dtype) {
  return kScalarTypes.at(static_cast<size_t>(dtype));
}

std::string type_name(at::ScalarType type) {
  const std::optional<DType> dtype = to_dtype(type);
  return dtype ? std::string(dtype_name(*dtype)) : c10::toString(type);
}

bool narrows(at::ScalarType from, at::ScalarType to) {
  if (from == to || from == at::kBool) return false;
  const auto bytes = [](at::ScalarType type) {
    return c10::elementSize(c10::toRealValueType(type));
  };
  if (c10::isComplexType(from) && !c10::isComplexType(to)) return true;
  if (!c10::isIntegralType(to, /*includeBool=*/true))
    return bytes(to) <= bytes(from) &&
           !(c10::isComplexType(to) && c10::toRealValueType(to) == from);
  if (!c10::isIntegralType(from, /*includeBool=*/true) || bytes(to) <= bytes(from)) return true;
  return c10::isSignedType(from) && !c10::isSignedType(to);
}

}  // namespace shardkit::tensor
