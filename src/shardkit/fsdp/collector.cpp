#include "shardkit/fsdp/collector.h"

#include <torch/csrc/autograd/engine.h>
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
bool is_wanted(autograd::Node* gate, bool if_absent = false) {
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (plan == nullptr || plan->empty()) return true;
  const auto entry = plan->find(gate);
  if (entry == plan->end()) return if_absent;
  if (entry->second.captures_ != nullptr) {
    fail("autograd.grad cannot return the gradient of a sharded parameter, which exists only ",
         "once backward has ended; call backward() and read its grad");
  }
  return entry->second.needed_;
}

/// Accumulates what the loss gives a leaf directly, as a penalty on the weights does. Hooks must
/// see that together with what the ranks reduce, so if there are any it waits for backward's end.
class LeafGate final : public autograd::AccumulateGrad {
 public:
  using AccumulateGrad::AccumulateGrad;

  std::vector<std::unique_ptr<autograd::FunctionPreHook>>& tensor_pre_hooks() noexcept override {
    return tensor_pre_hooks_;
  }

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    if (!gradients[0].defined()) return {};
    has_hooks(variable) ? defer(gradients[0]) : accumulate(std::move(gradients));
    return {};
  }

  at::Tensor deferred;
  AccumulationWrapper wrapper;

 private:
  void accumulate(autograd::variable_list gradients) {
    for (const auto& hook : autograd::impl::hooks(variable)) gradients = (*hook)(gradients);
    if (!wrapper) {
      AccumulateGrad::apply(std::move(gradients));
      return;
    }
    // More is to come, so the hooks that follow a complete gradient must not run.
    wrapper([&] {
      at::Tensor& grad = variable.mutable_grad();
      grad =
          grad.defined() ? grad.add_(gradients[0]) : at::empty_like(variable).copy_(gradients[0]);
    });
  }

  void defer(const at::Tensor& gradient) {
    deferred = deferred.defined() ? deferred + gradient : gradient;
    const NodePtr self = autograd::impl::try_get_grad_accumulator(variable);
    const auto forget = on_destruction([this, self] { deferred.reset(); });
    // Queued twice, so that the engine, which may join this backward later, can take it first.
    at_end_of_backward([this, forget] {
      at_end_of_backward([this, forget] {
        const at::NoGradGuard no_grad;
        if (deferred.defined()) accumulate({std::exchange(deferred, {})});
      });
    });
  }
};

class Collector final : public autograd::Node {
 public:
  // Like AccumulateGrad, it runs as soon as its gradient is ready.
  Collector(const at::Tensor& whole, std::shared_ptr<const GradientSink> collect)
      : Node(/*sequence_nr=*/UINT64_MAX), whole_(whole), collect_(std::move(collect)) {
    add_input_metadata(whole);
  }

  std::string name() const override { return "shardkit::CollectGradient"; }
  /// Hooks that were put on the whole see this rank's gradient, as under FSDP2.
  std::vector<std::unique_ptr<autograd::FunctionPreHook>>& tensor_pre_hooks() noexcept override {
    return autograd::impl::hooks(whole_);
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    refuse_compiled_autograd();
  }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    // If the leaf is no part of this backward, the node runs because the whole is in `inputs`.
    if (is_wanted(next_edge(0).function.get(), /*if_absent=*/true) && gradients[0].defined()) {
      (*collect_)(std::move(gradients[0]));
    }
    return {at::Tensor()};
  }

  at::Tensor whole_;
  std::shared_ptr<const GradientSink> collect_;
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
    for (const autograd::Edge& edge : next_edges())
      is_wanted(edge.function.get());  // It may refuse.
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

}  // namespace

NodePtr gate_of(const at::Tensor& leaf) {
  NodePtr gate = autograd::impl::try_get_grad_accumulator(leaf);
  if (dynamic_cast<LeafGate*>(gate.get()) == nullptr) {
    gate = make_node<LeafGate>(leaf);
    autograd::impl::set_grad_accumulator(leaf, weaken(gate));
  }
  return gate;
}

bool has_hooks(const at::Tensor& leaf) {
  return !autograd::impl::hooks(leaf).empty() || autograd::impl::post_acc_grad_hooks(leaf);
}

at::Tensor take_direct_gradient(const at::Tensor& leaf) {
  const NodePtr node = autograd::impl::try_get_grad_accumulator(leaf);
  auto* gate = dynamic_cast<LeafGate*>(node.get());
  return gate != nullptr ? std::exchange(gate->deferred, {}) : at::Tensor();
}

NodePtr divert_gradient(const at::Tensor& whole, const at::Tensor& leaf,
                        const std::shared_ptr<const GradientSink>& collect) {
  NodePtr gate = gate_of(leaf);
  NodePtr node = autograd::impl::try_get_grad_accumulator(whole);
  if (dynamic_cast<Collector*>(node.get()) != nullptr && node->next_edge(0).function == gate) {
    return node;
  }
  node = make_node<Collector>(whole, collect);
  node->add_next_edge({std::move(gate), 0});
  autograd::impl::set_grad_accumulator(whole, weaken(node));
  return node;
}

NodePtr wrap_accumulation(const at::Tensor& leaf, AccumulationWrapper wrapper) {
  NodePtr gate = gate_of(leaf);
  static_cast<LeafGate&>(*gate).wrapper = std::move(wrapper);
  return gate;
}

void unwrap_accumulation(const NodePtr& node) {
  static_cast<LeafGate&>(*node).wrapper = nullptr;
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

void at_end_of_backward(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

std::shared_ptr<void> on_destruction(std::function<void()> action) {
  return {nullptr, [action = std::move(action)](void*) { action(); }};
}

void before_node(const NodePtr& node, std::function<void()> hook) {
  node->add_pre_hook(std::make_unique<CallingHook>(std::move(hook)));
}

}  // namespace shardkit::fsdp
