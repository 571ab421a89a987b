#include "shardkit/fsdp/collector.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "shardkit/base/error.h"
#include "shardkit/fsdp/gradient.h"

namespace shardkit::fsdp {
namespace {

namespace autograd = torch::autograd;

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
    if (gradients[0].defined()) collect_(std::move(gradients[0]));
    return autograd::variable_list(num_outputs());
  }

  bool is_captured() const {
    const auto* plan = autograd::get_current_graph_task_exec_info();
    if (plan == nullptr || plan->empty() || num_outputs() == 0) return false;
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

template <typename Pointer, typename... Args>
Pointer make_collector(Args&&... args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::make_shared<Collector>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Collector>(std::forward<Args>(args)...);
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
  NodePtr node = autograd::impl::try_get_grad_accumulator(whole);
  if (dynamic_cast<Collector*>(node.get()) != nullptr && !has_gradient_hooks(leaf) &&
      node->num_outputs() == 1 &&
      node->next_edge(0).function == autograd::impl::try_get_grad_accumulator(leaf)) {
    return node;
  }
  node = make_collector<NodePtr>(whole, std::move(collect));
  // The leaf's hooks would be called with the nothing that flows along the edge.
  if (!has_gradient_hooks(leaf)) node->add_next_edge(autograd::impl::gradient_edge(leaf));
  autograd::impl::set_grad_accumulator(whole, weaken(node));
  return node;
}

void before_node(const NodePtr& node, std::function<void()> hook) {
  node->add_pre_hook(std::make_unique<CallingHook>(std::move(hook)));
}

}  // namespace shardkit::fsdp
