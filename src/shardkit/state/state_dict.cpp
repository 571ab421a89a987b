#include "shardkit/state/state_dict.h"

#include <ATen/ATen.h>

#include <unordered_set>

#include "shardkit/base/channel.h"
#include "shardkit/base/wire.h"
#include "shardkit/comm/placement.h"
#include "shardkit/format/tree.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::state {
namespace {

/// The view of `region`, which lies in the part's box.
at::Tensor view_of_region(const Leaf& leaf, const Part& part, const layout::Box& region) {
  at::Tensor view = leaf.local;
  for (int64_t dim = 0; dim < std::ssize(region.sizes); ++dim) {
    if (region.sizes[dim] == view.size(dim)) continue;
    const int64_t start = part.local_offsets[dim] + region.offsets[dim] - part.box.offsets[dim];
    view = view.detach().narrow(dim, start, region.sizes[dim]);
  }
  return view;
}

std::string unite_lines(std::string_view lower, std::string_view higher) {
  std::unordered_set<std::string_view> seen;
  WireWriter out;
  for (const std::string_view message : {lower, higher}) {
    for (WireReader in(message); !in.done();) {
      const std::string_view line = in.get_bytes();
      if (seen.insert(line).second) out.put_bytes(line);
    }
  }
  return out.take();
}

}  // namespace

Leaf Leaf::whole(const at::Tensor& tensor, Role role) {
  Leaf leaf{.local = tensor, .shape = tensor.sizes().vec(), .role = role};
  leaf.parts.push_back({layout::Box::whole(leaf.shape), layout::Shape(leaf.shape.size(), 0)});
  return leaf;
}

Leaf Leaf::of(const at::Tensor& tensor, Role role) {
  std::optional<comm::Placement> placement = comm::placement_of(tensor);
  if (!placement) return whole(tensor, role);
  const layout::Shape origin(placement->shape.size(), 0);
  return {tensor, std::move(placement->shape), {{std::move(placement->box), origin}}, true, role};
}

at::Tensor Leaf::view(const Part& part) const {
  return view_of_region(*this, part, part.box);
}

Leaf Leaf::with(at::Tensor other) const {
  return {std::move(other), shape, parts, sharded, Role::kValue};
}

Value StateDict::add(Leaf leaf) {
  tensors.push_back(std::move(leaf));
  return Value::tensor(tensors.size() - 1);
}

const Leaf& StateDict::leaf(const Value& node) const {
  return tensors.at(node.tensor_index());
}

const at::Tensor& StateDict::tensor(const std::string& key) const {
  const Value* node = tree.as_dict().find(key);
  if (node == nullptr || !node->is(Value::Kind::kTensor)) {
    fail("the state dict has no tensor ", quote(key));
  }
  return leaf(*node).local;
}

std::vector<std::string> StateDict::keys() const {
  std::vector<std::string> keys;
  for (const Dict::Entry& entry : tree.as_dict()) keys.push_back(format::child_path("", entry.key));
  return keys;
}

Value StateDict::adopt(Value node, const StateDict& other) {
  format::map_tensors(node,
                      [&](size_t index) { return add(other.tensors.at(index)).tensor_index(); });
  return node;
}

void check_storable(const at::Tensor& tensor, const std::string& path) {
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    fail(quote(path), " is a sparse or nested tensor; a checkpoint holds dense ones, so save its ",
         "indices and values, or its dense form");
  }
  if (!tensor::to_dtype(tensor.scalar_type())) {
    fail(quote(path), " has the dtype ", tensor.scalar_type(), ", which a checkpoint cannot hold");
  }
}

bool holds_parts_of(const Leaf& source, const Leaf& target) {
  for (const Part& wanted : target.parts) {
    int64_t found = 0;
    for (const Part& held : source.parts) {
      if (const auto shared = layout::intersect(wanted.box, held.box)) found += shared->numel();
    }
    if (found != wanted.box.numel()) return false;
  }
  return true;
}

void copy_parts(const Leaf& target, const Leaf& source) {
  if (target.local.is_same(source.local)) return;
  const at::NoGradGuard no_grad;
  for (const Part& wanted : target.parts) {
    for (const Part& held : source.parts) {
      if (const auto shared = layout::intersect(wanted.box, held.box)) {
        view_of_region(target, wanted, *shared).copy_(view_of_region(source, held, *shared));
      }
    }
  }
}

void Findings::agree(Channel& channel, std::string_view operation) {
  WireWriter out;
  for (const std::string& line : problems) out.put_bytes("P" + line);
  for (const std::string& line : warnings) out.put_bytes("W" + line);
  const std::string all = channel.combine(operation, out.take(), unite_lines);
  *this = {};
  for (WireReader in(all); !in.done();) {
    const std::string_view line = in.get_bytes();
    (line.front() == 'P' ? problems : warnings).emplace_back(line.substr(1));
  }
  throw_problems(operation);
}

void Findings::throw_problems(std::string_view operation) const {
  if (problems.empty()) return;
  if (problems.size() == 1) fail(operation, ": ", problems.front());
  std::string lines;
  for (const std::string& line : problems) lines.append("\n  ").append(line);
  fail(operation, ": ", problems.size(), " entries do not fit, and nothing was changed:", lines);
}

}  // namespace shardkit::state
