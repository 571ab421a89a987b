#include "shardkit/fsdp/collector.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "shardkit/base/error.h"

namespace shardkit::fsdp {
namespace {

namespace autograd = torch::autograd;

/// Accumulates what the loss gives a leaf directly, as a penalty on the weights does. Unlike
/// AccumulateGrad, it does not call the leaf's hooks for the nothing that a collector passes on.
class LeafGate final : public autograd::AccumulateGrad {
 public:
  using AccumulateGrad::AccumulateGrad;

  std::vector<std::unique_ptr<autograd::FunctionPreHook>>& tensor_pre_hooks() noexcept override {
    return tensor_pre_hooks_;
  }

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    const bool more_to_come = std::exchange(collected, false);
    if (!gradients[0].defined()) return {};
    for (const auto& hook : autograd::impl::hooks(variable)) gradients = (*hook)(gradients);
    if (!more_to_come) return AccumulateGrad::apply(std::move(gradients));
    // The hooks that follow a complete gradient run when backward ends.
    at::Tensor& grad = variable.mutable_grad();
    grad =
        grad.defined() ? grad.add_(gradients[0]) : gradients[0].clone(at::MemoryFormat::Contiguous);
    return {};
  }

  bool collected = false;
};

class Collector final : public autograd::Node {
 public:
  // Like AccumulateGrad, it runs as soon as its gradient is ready.
  Collector(const at::Tensor& whole, std::function<void(at::Tensor)> collect)
      : Node(/*sequence_nr=*/UINT64_MAX), collect_(std::move(collect)) {
    add_input_metadata(whole);
  }

  std::string name() const override { return "shardkit::CollectGradient"; }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    if (is_captured()) {
      fail("autograd.grad cannot return the gradient of a sharded parameter, which exists only ",
           "once backward has ended; call backward() and read its grad");
    }
    if (gradients[0].defined()) {
      collect_(std::move(gradients[0]));
      static_cast<LeafGate&>(*next_edge(0).function).collected = true;
    }
    return {at::Tensor()};
  }

  bool is_captured() const {
    const auto* plan = autograd::get_current_graph_task_exec_info();
    if (plan == nullptr || plan->empty()) return false;
    const auto leaf = plan->find(next_edge(0).function.get());
    return leaf != plan->end() && leaf->second.captures_ != nullptr;
  }

  std::function<void(at::Tensor)> collect_;
};

class CallingHook final : public autograd::FunctionPreHook {
 public:
  explicit CallingHook(std::function<void()> hook) : hook_(std::move(hook)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    hook_();
    return gradients;
  }

 private:
  std::function<void()> hook_;
};

template <typename Node, typename Pointer = NodePtr, typename... Args>
Pointer make_node(Args&&... args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::make_shared<Node>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  }
}

template <typename Node>
std::weak_ptr<Node> weaken(const std::shared_ptr<Node>& node) {
  return node;
}

template <typename Node>
c10::weak_intrusive_ptr<Node> weaken(const c10::intrusive_ptr<Node>& node) {
  return c10::weak_intrusive_ptr<Node>(node);
}

}  // namespace

NodePtr divert_gradient(const at::Tensor& whole, const at::Tensor& leaf,
                        std::function<void(at::Tensor)> collect) {
  NodePtr gate = autograd::impl::try_get_grad_accumulator(leaf);
  if (dynamic_cast<LeafGate*>(gate.get()) == nullptr) {
    gate = make_node<LeafGate>(leaf);
    autograd::impl::set_grad_accumulator(leaf, weaken(gate));
  }
  NodePtr node = autograd::impl::try_get_grad_accumulator(whole);
  if (dynamic_cast<Collector*>(node.get()) != nullptr && node->next_edge(0).function == gate) {
    return node;
  }
  node = make_node<Collector>(whole, std::move(collect));
  node->add_next_edge({std::move(gate), 0});
  autograd::impl::set_grad_accumulator(whole, weaken(node));
  return node;
}

void before_node(const NodePtr& node, std::function<void()> hook) {
  node->add_pre_hook(std::make_unique<CallingHook>(std::move(hook)));
}

}  // namespace shardkit::fsdp
