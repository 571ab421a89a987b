#pragma once

// Checking and copying the parts that a rank holds of a tensor.

#include <string>

#include "shardkit/base/fail.h"
#include "shardkit/layout/geometry.h"
#include "shardkit/state/state_dict.h"

namespace shardkit::state {

at::Tensor view_of(const Leaf& leaf, const Part& part);

/// Another tensor that is cut as `pattern` is.
Leaf cut_as(const Leaf& pattern, at::Tensor other);

/// Throws, naming `path`, unless a checkpoint can hold the tensor.
void check_storable(const at::Tensor& tensor, const std::string& path);

/// Copies into `target` from `source`, which has its whole shape and holds all of its parts.
void copy_parts(const Leaf& target, const Leaf& source);
bool holds_parts_of(const Leaf& source, const Leaf& target);

}  // namespace shardkit::state
