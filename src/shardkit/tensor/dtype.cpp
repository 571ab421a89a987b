#include "shardkit/tensor/dtype.h"

namespace shardkit::tensor {

std::optional<DType> to_dtype(at::ScalarType type) {
  return dtype_from_name(c10::getDtypeNames(type).first);
}

at::ScalarType to_scalar_type(DType dtype) {
  return c10::getStringToDtypeMap().at(std::string(dtype_name(dtype)));
}

std::string type_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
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
