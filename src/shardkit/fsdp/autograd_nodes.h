#pragma once

// Where the engine meets autograd.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/edge.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace shardkit::fsdp {

/// A shared_ptr or an intrusive_ptr, by torch's version.
using NodePtr = decltype(torch::autograd::Edge::function);

using GradientSink = std::function<void(at::Tensor)>;

/// Has autograd hand the gradients of `unsharded` to `collect` instead of accumulating them, for as
/// long as the result or a graph that uses the tensor lives.
///
/// The node has an edge to `sharded`, along which nothing flows. It lets `backward(inputs=...)`
/// find the way, and lets us refuse `autograd.grad`, which would otherwise report an unused
/// parameter.
NodePtr divert_gradient(const at::Tensor& unsharded, const at::Tensor& sharded,
                        const std::shared_ptr<const GradientSink>& collect);

/// Removes that edge to `sharded` from nodes as they run, which spares autograd a visit to its
/// AccumulateGrad. `clear` and the destructor put the edges back, and must come before the next
/// backward.
class CutEdges {
 public:
  CutEdges() = default;
  CutEdges(const CutEdges&) = delete;
  CutEdges& operator=(const CutEdges&) = delete;
  ~CutEdges() { clear(); }

  /// For a GradientSink. It leaves an edge that this backward needs.
  void cut_running_node();
  void clear();

 private:
  std::vector<std::pair<NodePtr, NodePtr>> edges_;
};

/// A sharded parameter's AccumulateGrad, for the graphs that are built while it lives. If there are
/// hooks, it keeps back what the loss gives the parameter directly, as a penalty on the weights
/// does: until `run_hooks`, or else until backward ends.
NodePtr accumulator_of(const at::Tensor& sharded);
[[nodiscard]] bool has_hooks(const at::Tensor& sharded);
/// Runs the gradient hooks on the sum of `reduced`, which may be undefined, and what was kept back.
at::Tensor run_hooks(const at::Tensor& sharded, at::Tensor reduced);

/// Whenever autograd itself is about to add to `sharded.grad`, it calls `wrapper`, which must call
/// `accumulate`. That lasts while the result is kept, or until `unwrap_accumulation`.
using AccumulationWrapper = std::function<void(const std::function<void()>& accumulate)>;
NodePtr wrap_accumulation(const at::Tensor& sharded, AccumulationWrapper wrapper);
void unwrap_accumulation(const NodePtr& node);

/// `divert_gradient` for a compiled graph, which hands over gradients by an operator. `stand_in` is
/// its input. The result must be kept, and connected to the sharded parameters before backward.
NodePtr make_graph_input(const at::Tensor& stand_in);
void connect_graph_input(const NodePtr& node, const std::vector<at::Tensor>& params);

[[nodiscard]] bool autograd_is_running();
/// Whether the running backward is to accumulate this gradient. It refuses `autograd.grad`.
[[nodiscard]] bool backward_wants(const at::Tensor& sharded);

/// If backward throws, autograd tells nobody, but it drops the callback without having run it.
void at_end_of_backward(std::function<void()> callback);
/// Runs a function when its last copy dies.
std::shared_ptr<void> on_destruction(std::function<void()> action);

/// Calls `hook` before backward runs the node.
void before_node(const NodePtr& node, std::function<void()> hook);

}  // namespace shardkit::fsdp
