#include <ATen/MemoryOverlap.h>

#include "shardkit/state/describe.h"

namespace shardkit::state {
namespace {

void list_module(const torch::nn::Module& module, const std::string& prefix,
                 std::vector<ModelEntry>& entries) {
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    entries.push_back({prefix + item.key(), item.value(), Role::kParameter});
  }
  for (const auto& item : module.named_buffers(/*recurse=*/false)) {
    entries.push_back({prefix + item.key(), item.value(), Role::kBuffer});
  }
  // A const module lends its tensors for writing, and its extra state on the same terms.
  if (auto* extra = dynamic_cast<Stateful*>(const_cast<torch::nn::Module*>(&module))) {
    entries.push_back({.name = prefix + "_extra_state", .extra = extra});
  }
  for (const auto& child : module.named_children()) {
    list_module(*child.value(), prefix + child.key() + ".", entries);
  }
}

}  // namespace

std::vector<ModelEntry> model_entries(const torch::nn::Module& model) {
  std::vector<ModelEntry> entries;
  list_module(model, "", entries);
  return entries;
}

Described describe_in_place(LocalTensor tensor, Walk& walk, const std::string& path) {
  if (walk.loading) {
    tensor.check_storable(path);
    if (tensor.local.is_meta() || at::has_internal_overlap(tensor.local) == at::MemOverlap::Yes) {
      fail(quote(path), " is a meta or expanded tensor, with no memory to fill; allocate it first");
    }
  }
  return {walk.out.add(std::move(tensor))};
}

Described describe_model(const torch::nn::Module& model, Walk& walk, const std::string& path) {
  Dict nodes;
  std::vector<std::pair<std::string, Described>> extras;
  for (const ModelEntry& entry : model_entries(model)) {
    const std::string below = format::child_path(path, entry.name);
    Value& node = nodes.set(entry.name, {});
    if (entry.extra != nullptr) {
      extras.emplace_back(entry.name, describe(*entry.extra, walk, below));
    } else {
      node = describe_in_place(LocalTensor::of(entry.tensor, entry.role), walk, below).node;
    }
  }
  return describe_children(std::move(nodes), std::move(extras));
}

}  // namespace shardkit::state
