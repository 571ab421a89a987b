#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "shardkit/format/value.h"

namespace shardkit::format {

/// The dotted path of the entry `key` in the container at `path`. A string key stands as it is, and
/// any other key or position as it prints. The root's path is empty.
std::string child_path(const std::string& path, const Value& key);

/// "rank3": the key that stands for a rank of a per-rank value, in paths and in other formats.
std::string rank_key(const Value& rank);

/// Visits the tensor leaves in order, with their dotted paths. What rank 3 put in the per-rank
/// value "rng" has the path "rng.rank3"; a tag adds nothing.
void for_each_tensor(const Value& tree,
                     const std::function<void(const std::string& path, const Value& leaf)>& visit);

/// Gives each tensor leaf, in order, the index that `change` makes of its own.
void map_tensors(Value& tree, const std::function<size_t(size_t index)>& change);

/// Numbers the tensor leaves 0, 1, 2... in order, and returns the index that each had before.
std::vector<size_t> renumber_tensors(Value& tree);

/// A name for each tensor leaf, in order: its path, with "#2", "#3"... appended where that is
/// taken. Names are valid UTF-8 and never those that safetensors or a data file reserve.
std::vector<std::string> name_tensors(const Value& tree);

/// Throws, naming the path, if the tree is nested deeper than kMaxDepth, has a tensor index from
/// `tensor_count` on, has a tensor or a per-rank value in a key or a set, or nests per-rank values.
void check_tree(const Value& tree, size_t tensor_count);

}  // namespace shardkit::format
