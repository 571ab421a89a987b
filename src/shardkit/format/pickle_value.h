#pragma once

#include <vector>

#include "shardkit/format/pickle.h"
#include "shardkit/format/torch_tensor.h"
#include "shardkit/format/value.h"

namespace shardkit::format {

/// What torch.load would make of a pickle. Tensors are appended to `tensors`, and the tree's leaves
/// are positions there. An OrderedDict or a defaultdict becomes a dict; value_tags.h lists the
/// other classes that have a meaning. An object of any other class becomes a placeholder.
Value decode_pickled_value(const Pickle& pickle, std::vector<TorchTensor>& tensors,
                           ExpansionBudget& budget);

}  // namespace shardkit::format
