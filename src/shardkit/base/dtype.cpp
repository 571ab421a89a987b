#include "shardkit/base/dtype.h"

#include <algorithm>
#include <array>

namespace shardkit {
namespace {

/// In the order of the enumeration.
constexpr std::array<DTypeFacts, kDTypeCount> kDTypeFacts{{
    {"bool", 1, "BOOL", "BoolStorage"},
    {"uint8", 1, "U8", "ByteStorage"},
    {"int8", 1, "I8", "CharStorage"},
    {"uint16", 2, "U16"},
    {"int16", 2, "I16", "ShortStorage"},
    {"uint32", 4, "U32"},
    {"int32", 4, "I32", "IntStorage"},
    {"uint64", 8, "U64"},
    {"int64", 8, "I64", "LongStorage"},
    {"float4_e2m1fn_x2", 1, "F4"},
    {"float8_e4m3fn", 1, "F8_E4M3"},
    {"float8_e4m3fnuz", 1, "F8_E4M3FNUZ"},
    {"float8_e5m2", 1, "F8_E5M2"},
    {"float8_e5m2fnuz", 1, "F8_E5M2FNUZ"},
    {"float8_e8m0fnu", 1, "F8_E8M0"},
    {"float16", 2, "F16", "HalfStorage"},
    {"bfloat16", 2, "BF16", "BFloat16Storage"},
    {"float32", 4, "F32", "FloatStorage"},
    {"float64", 8, "F64", "DoubleStorage"},
    {"complex32", 4},
    {"complex64", 8, "C64", "ComplexFloatStorage"},
    {"complex128", 16, "", "ComplexDoubleStorage"},
}};

}  // namespace

const DTypeFacts& facts_of(DType dtype) {
  return kDTypeFacts.at(static_cast<size_t>(dtype));
}

std::optional<DType> dtype_from_name(std::string_view name, std::string_view DTypeFacts::* kind) {
  const auto* found = std::ranges::find(kDTypeFacts, name, kind);
  if (name.empty() || found == kDTypeFacts.end()) return std::nullopt;
  return static_cast<DType>(found - kDTypeFacts.begin());
}

bool is_floating(DType dtype) {
  return dtype >= DType::kFloat4E2M1FnX2 && dtype <= DType::kFloat64;
}

bool is_complex(DType dtype) {
  return dtype >= DType::kComplex32;
}

}  // namespace shardkit
