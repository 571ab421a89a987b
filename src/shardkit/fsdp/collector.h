#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/edge.h>

#include <functional>
#include <memory>
#include <vector>

namespace shardkit::fsdp {

/// A shared_ptr or an intrusive_ptr, by torch's version.
using NodePtr = decltype(torch::autograd::Edge::function);

using GradientSink = std::function<void(at::Tensor)>;

/// Has autograd hand `whole`'s gradients to `collect` instead of accumulating them, for as long as
/// the result or a graph that uses `whole` lives.
///
/// The node has an edge to `leaf`, along which nothing flows. It lets `backward(inputs=...)` find
/// the way, and lets us refuse `autograd.grad`, which would otherwise report an unused parameter.
NodePtr divert_gradient(const at::Tensor& whole, const at::Tensor& leaf,
                        const std::shared_ptr<const GradientSink>& collect);

/// The leaf's node for the graphs that are built while it lives. If the leaf has hooks, it keeps
/// back what the loss gives the leaf directly: until that is taken, or else until backward ends.
NodePtr gate_of(const at::Tensor& leaf);
[[nodiscard]] bool has_hooks(const at::Tensor& leaf);
at::Tensor take_direct_gradient(const at::Tensor& leaf);

/// Has `wrapper` make each addition to the leaf's `grad` that comes to it directly, as a penalty on
/// the weights does. It lasts while the result is kept, or until that is unwrapped.
using AccumulationWrapper = std::function<void(const std::function<void()>& accumulate)>;
NodePtr wrap_accumulation(const at::Tensor& leaf, AccumulationWrapper wrapper);
void unwrap_accumulation(const NodePtr& node);

/// `divert_gradient` for a compiled graph, which hands over gradients by an operator. `stand_in` is
/// its input, and the result must be kept, and connected to the leaves before backward begins.
NodePtr make_junction(const at::Tensor& stand_in);
void connect_junction(const NodePtr& junction, const std::vector<at::Tensor>& leaves);

[[nodiscard]] bool autograd_is_running();
/// Whether the running backward is to accumulate the leaf's gradient. It refuses `autograd.grad`.
[[nodiscard]] bool backward_wants(const at::Tensor& leaf);

/// If backward throws, autograd tells nobody, but it drops the callback without having run it.
void at_end_of_backward(std::function<void()> callback);
/// Runs a function when its last copy dies.
std::shared_ptr<void> on_destruction(std::function<void()> action);

/// Calls `hook` before backward runs the node.
void before_node(const NodePtr& node, std::function<void()> hook);

}  // namespace shardkit::fsdp
