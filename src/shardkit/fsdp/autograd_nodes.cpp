#include "shardkit/fsdp/autograd_nodes.h"

#include <ATen/ATen.h>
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

/// It comes before any node has run. `shardkit.fsdp._backward` knows the words, and starts again.
[[noreturn]] void refuse_compiled_autograd() {
  fail("compiled autograd cannot trace a sharded module, whose backward gathers and frees weights");
}

/// Whether the running backward needs the parameter whose node this is.
bool is_wanted(autograd::Node* accumulator, bool if_absent = false) {
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (plan == nullptr || plan->empty()) return true;
  const auto entry = plan->find(accumulator);
  if (entry == plan->end()) return if_absent;
  if (entry->second.captures_ != nullptr) {
    fail("autograd.grad cannot return the gradient of a sharded parameter, which exists only ",
         "once backward has ended; call backward() and read its grad");
  }
  return entry->second.needed_;
}

/// Accumulates what the loss gives a sharded parameter directly, as a penalty on the weights does.
/// Hooks must see that together with what the ranks reduce, so if there are any it waits for
/// backward's end.
class Accumulator final : public autograd::AccumulateGrad {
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
  Collector(const at::Tensor& unsharded, std::shared_ptr<const GradientSink> collect)
      : Node(/*sequence_nr=*/UINT64_MAX), unsharded_(unsharded), collect_(std::move(collect)) {
    add_input_metadata(unsharded);
  }

  std::string name() const override { return "shardkit::CollectGradient"; }
  /// Hooks that were put on the unsharded parameter see this rank's gradient, as under FSDP2.
  std::vector<std::unique_ptr<autograd::FunctionPreHook>>& tensor_pre_hooks() noexcept override {
    return autograd::impl::hooks(unsharded_);
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    refuse_compiled_autograd();
  }
#if __has_include(<torch/csrc/autograd/node.h>)
  /// An intrusive node is not destroyed while it has a weak reference, and `unsharded_` holds one.
  void release_resources() override {
    unsharded_.reset();
    collect_.reset();
    Node::release_resources();
  }
#endif
  /// The sharded parameter's accumulator, or null while the edge is cut.
  NodePtr& next_node() { return next_edges_[0].function; }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    // If the sharded parameter is no part of this backward, the unsharded one is in `inputs`.
    if (is_wanted(next_edge(0).function.get(), /*if_absent=*/true) && gradients[0].defined()) {
      (*collect_)(std::move(gradients[0]));
    }
    return {at::Tensor()};
  }

  at::Tensor unsharded_;
  std::shared_ptr<const GradientSink> collect_;
};

class GraphInput final : public autograd::Node {
 public:
  explicit GraphInput(const at::Tensor& stand_in) : Node(/*sequence_nr=*/UINT64_MAX) {
    add_input_metadata(stand_in);
  }

  std::string name() const override { return "shardkit::GraphInput"; }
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

template <typename Node>
bool is_a(const NodePtr& node) {
  const autograd::Node* plain = node.get();
  return plain != nullptr && typeid(*plain) == typeid(Node);
}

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

NodePtr accumulator_of(const at::Tensor& sharded) {
  NodePtr accumulator = autograd::impl::try_get_grad_accumulator(sharded);
  if (!is_a<Accumulator>(accumulator)) {
    accumulator = make_node<Accumulator>(sharded);
    autograd::impl::set_grad_accumulator(sharded, weaken(accumulator));
  }
  return accumulator;
}

bool has_hooks(const at::Tensor& sharded) {
  return !autograd::impl::hooks(sharded).empty() || autograd::impl::post_acc_grad_hooks(sharded);
}

at::Tensor run_hooks(const at::Tensor& sharded, at::Tensor reduced) {
  const NodePtr node = autograd::impl::try_get_grad_accumulator(sharded);
  if (is_a<Accumulator>(node) && static_cast<Accumulator&>(*node).deferred.defined()) {
    const at::Tensor direct = std::exchange(static_cast<Accumulator&>(*node).deferred, {});
    reduced = (reduced.defined() ? reduced : at::zeros_like(sharded)).add_(direct);
  }
  if (!reduced.defined()) return {};
  autograd::variable_list sum = {std::move(reduced)};
  for (const auto& hook : autograd::impl::hooks(sharded)) sum = (*hook)(sum);
  return sum[0];
}

NodePtr divert_gradient(const at::Tensor& unsharded, const at::Tensor& sharded,
                        const std::shared_ptr<const GradientSink>& collect) {
  NodePtr accumulator = accumulator_of(sharded);
  NodePtr node = autograd::impl::try_get_grad_accumulator(unsharded);
  if (is_a<Collector>(node) && node->next_edge(0).function == accumulator) {
    return node;
  }
  node = make_node<Collector>(unsharded, collect);
  node->add_next_edge({std::move(accumulator), 0});
  autograd::impl::set_grad_accumulator(unsharded, weaken(node));
  return node;
}

void CutEdges::cut_running_node() {
  const auto* plan = autograd::get_current_graph_task_exec_info();
  NodePtr node = autograd::get_current_node();
  if ((plan != nullptr && !plan->empty()) || !is_a<Collector>(node)) return;
  // With another reference it may be awaiting a direct gradient too, or have hooks.
  NodePtr& next = static_cast<Collector&>(*node).next_node();
  if (next.use_count() == 1) edges_.emplace_back(std::move(node), std::move(next));
}

void CutEdges::clear() {
  for (auto& [node, next] : edges_) static_cast<Collector&>(*node).next_node() = std::move(next);
  edges_.clear();
}

NodePtr wrap_accumulation(const at::Tensor& sharded, AccumulationWrapper wrapper) {
  NodePtr accumulator = accumulator_of(sharded);
  static_cast<Accumulator&>(*accumulator).wrapper = std::move(wrapper);
  return accumulator;
}

void unwrap_accumulation(const NodePtr& node) {
  static_cast<Accumulator&>(*node).wrapper = nullptr;
}

NodePtr make_graph_input(const at::Tensor& stand_in) {
  NodePtr node = make_node<GraphInput>(stand_in);
  autograd::impl::set_grad_accumulator(stand_in, weaken(node));
  return node;
}

void connect_graph_input(const NodePtr& node, const std::vector<at::Tensor>& params) {
  autograd::edge_list edges;
  for (const at::Tensor& sharded : params) {
    if (sharded.requires_grad()) edges.emplace_back(accumulator_of(sharded), 0);
  }
  static_cast<GraphInput&>(*node).connect(std::move(edges));
}

bool autograd_is_running() {
  return autograd::get_current_graph_task_id() != -1;
}

bool backward_wants(const at::Tensor& sharded) {
  return sharded.requires_grad() &&
         is_wanted(autograd::impl::try_get_grad_accumulator(sharded).get());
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
