#include "shardkit/base/dtype.h"

#include <array>

namespace shardkit {
namespace {

struct DTypeFacts {
  std::string_view name;
  int64_t size;
};

/// In the order of the enumeration.
constexpr std::array<DTypeFacts, kDTypeCount> kDTypeFacts{{
    {"bool", 1},           {"uint8", 1},
    {"int8", 1},           {"uint16", 2},
    {"int16", 2},          {"uint32", 4},
    {"int32", 4},          {"uint64", 8},
    {"int64", 8},          {"float4_e2m1fn_x2", 1},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"complex32", 4},
    {"complex64", 8},      {"complex128", 16},
}};

}  // namespace

int64_t dtype_size(DType dtype) {
  return kDTypeFacts.at(static_cast<size_t>(dtype)).size;
}

std::string_view dtype_name(DType dtype) {
  return kDTypeFacts.at(static_cast<size_t>(dtype)).name;
}

std::optional<DType> dtype_from_name(std::string_view name) {
  for (size_t i = 0; i < kDTypeFacts.size(); ++i) {
    if (kDTypeFacts[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

bool is_floating(DType dtype) {
  return dtype >= DType::kFloat4E2M1FnX2 && dtype <= DType::kFloat64;
}

bool is_complex(DType dtype) {
  return dtype >= DType::kComplex32;
}

}  // namespace shardkit
