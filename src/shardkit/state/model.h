#pragma once

#include <string>
#include <vector>

#include "shardkit/state/describe.h"

namespace shardkit::state {

/// A parameter, a buffer, or the extra state of a module that is a Stateful.
struct ModelEntry {
  std::string name;
  at::Tensor tensor;
  Role role = Role::kValue;
  Stateful* extra = nullptr;
};

/// In the order of Python's `state_dict`. A tied weight is listed under each name.
std::vector<ModelEntry> model_entries(const torch::nn::Module& model);

Described describe_model(const torch::nn::Module& model, Walk& walk, const std::string& path);

/// For a tensor that a load must fill where it is, since its owner cannot take another.
Described describe_in_place(Leaf leaf, Walk& walk, const std::string& path);

}  // namespace shardkit::state
