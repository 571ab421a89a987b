#pragma once

#include <string_view>
#include <vector>

#include "shardkit/format/pickle.h"
#include "shardkit/format/torch_tensor.h"
#include "shardkit/format/value.h"

namespace shardkit::format {

/// What torch.load would make of a pickle. Tensors are appended to `tensors`, and the tree's leaves
/// are positions there. An OrderedDict or a defaultdict becomes a dict; value_tags.h lists the
/// other classes that have a meaning, and what becomes of those that have none.
Value decode_pickled_value(const Pickle& pickle, std::vector<TorchTensor>& tensors,
                           ExpansionBudget& budget);

/// Whether `decode_pickled_value` has a meaning for "module.name".
bool is_value_global(std::string_view name);

/// Throws, naming the key and the class, if the tree holds a value of an unknown class.
void refuse_unknown_classes(const Value& tree);

}  // namespace shardkit::format
