#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>

#include "shardkit/base/dtype.h"

namespace shardkit::tensor {

/// Nothing for the types that a checkpoint cannot hold, such as the quantised ones.
std::optional<DType> to_dtype(at::ScalarType type);
at::ScalarType to_scalar_type(DType dtype);

/// "float32".
std::string type_name(at::ScalarType type);

/// Whether some value of `from` has no equal in `to`.
bool narrows(at::ScalarType from, at::ScalarType to);

}  // namespace shardkit::tensor
