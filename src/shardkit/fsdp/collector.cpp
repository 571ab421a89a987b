#include "shardkit/fsdp/collector.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "shardkit/base/fail.h"

namespace shardkit::fsdp {
namespace {

namespace autograd = torch::autograd;

[[noreturn]] void refuse_compiled_autograd() {
  fail(
      "compiled autograd is not supported through sharded modules, whose backward gathers and "
      "frees weights as it goes; turn it off, and torch.compile will still compile backward");
}

/// Whether the running backward needs the leaf whose node this is.
bool is_wanted(autograd::Node* gate) {
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (plan == nullptr || plan->empty()) return true;
  const auto entry = plan->find(gate);
  if (entry == plan->end()) return false;
  if (entry->second.captures_ != nullptr) {
    fail("autograd.grad cannot return the gradient of a sharded parameter, which exists only ",
         "once backward has ended; call backward() and read its grad");
  }
  return entry->second.needed_;
}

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
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    refuse_compiled_autograd();
  }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    if (is_wanted(next_edge(0).function.get()) && gradients[0].defined()) {
      collect_(std::move(gradients[0]));
      static_cast<LeafGate&>(*next_edge(0).function).collected = true;
    }
    return {at::Tensor()};
  }

  std::function<void(at::Tensor)> collect_;
};

class Junction final : public autograd::Node {
 public:
  explicit Junction(const at::Tensor& stand_in) : Node(/*sequence_nr=*/UINT64_MAX) {
    add_input_metadata(stand_in);
  }

  std::string name() const override { return "shardkit::Junction"; }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    refuse_compiled_autograd();
  }

  /// The graph became its parent before it ran, and `set_next_edges` refuses such a node.
  void connect(autograd::edge_list edges) { next_edges_ = std::move(edges); }

 private:
  autograd::variable_list apply(autograd::variable_list&& /*gradients*/) override {
    for (const autograd::Edge& edge : next_edges()) {
      static_cast<LeafGate&>(*edge.function).collected = is_wanted(edge.function.get());
    }
    return autograd::variable_list(num_outputs());
  }
};

class CallingHook final : public autograd::FunctionPreHook {
 public:
  explicit CallingHook(std::function<void()> hook) : hook_(std::move(hook)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    hook_();
    return gradients;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    refuse_compiled_autograd();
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

NodePtr gate_of(const at::Tensor& leaf) {
  NodePtr gate = autograd::impl::try_get_grad_accumulator(leaf);
  if (dynamic_cast<LeafGate*>(gate.get()) == nullptr) {
    gate = make_node<LeafGate>(leaf);
    autograd::impl::set_grad_accumulator(leaf, weaken(gate));
  }
  return gate;
}

}  // namespace

NodePtr divert_gradient(const at::Tensor& whole, const at::Tensor& leaf,
                        std::function<void(at::Tensor)> collect) {
  NodePtr gate = gate_of(leaf);
  NodePtr node = autograd::impl::try_get_grad_accumulator(whole);
  if (dynamic_cast<Collector*>(node.get()) != nullptr && node->next_edge(0).function == gate) {
    return node;
  }
  node = make_node<Collector>(whole, std::move(collect));
  node->add_next_edge({std::move(gate), 0});
  autograd::impl::set_grad_accumulator(whole, weaken(node));
  return node;
}

NodePtr make_junction(const at::Tensor& stand_in) {
  NodePtr node = make_node<Junction>(stand_in);
  autograd::impl::set_grad_accumulator(stand_in, weaken(node));
  return node;
}

void connect_junction(const NodePtr& junction, const std::vector<at::Tensor>& leaves) {
  autograd::edge_list edges;
  for (const at::Tensor& leaf : leaves) {
    if (leaf.requires_grad()) edges.emplace_back(gate_of(leaf), 0);
  }
  static_cast<Junction&>(*junction).connect(std::move(edges));
}

bool autograd_is_running() {
  return autograd::get_current_graph_task_id() != -1;
}

bool backward_wants(const at::Tensor& leaf) {
  return leaf.requires_grad() && is_wanted(autograd::impl::try_get_grad_accumulator(leaf).get());
}

void before_node(const NodePtr& node, std::function<void()> hook) {
  node->add_pre_hook(std::make_unique<CallingHook>(std::move(hook)));
}

}  // namespace shardkit::fsdp
