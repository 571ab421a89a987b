#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/edge.h>

#include <functional>
#include <vector>

namespace shardkit::fsdp {

/// A shared_ptr or an intrusive_ptr, by torch's version.
using NodePtr = decltype(torch::autograd::Edge::function);

/// Has autograd hand `whole`'s gradients to `collect` instead of accumulating them, for as long as
/// the result or a graph that uses `whole` lives.
///
/// The node has an edge to `leaf`, along which nothing flows. It lets `backward(inputs=...)` find
/// the way, and lets us refuse `autograd.grad`, which would otherwise report an unused parameter.
NodePtr divert_gradient(const at::Tensor& whole, const at::Tensor& leaf,
                        std::function<void(at::Tensor)> collect);

/// The same for a compiled graph, which hands over gradients by an operator. `stand_in` is its
/// input, and the result must be kept, and connected to the leaves before backward begins.
NodePtr make_junction(const at::Tensor& stand_in);
void connect_junction(const NodePtr& junction, const std::vector<at::Tensor>& leaves);

[[nodiscard]] bool autograd_is_running();
/// Whether the running backward is to accumulate the leaf's gradient. It refuses `autograd.grad`.
[[nodiscard]] bool backward_wants(const at::Tensor& leaf);

/// Calls `hook` before backward runs the node.
void before_node(const NodePtr& node, std::function<void()> hook);

}  // namespace shardkit::fsdp
