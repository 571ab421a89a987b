// The operators through which compiled graphs reach the engine. Their fake kernels and their
// gradient, which run only while tracing, are in shardkit/fsdp/_operators.py.
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cmath>
#include <mutex>
#include <unordered_map>

#include "shardkit/fsdp/engine.h"
#include "shardkit/python/binding.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::python {
namespace {

/// Stands for a unit in a graph. A number would be built into the graph, which could then serve no
/// other unit; a tensor that holds the number is an input.
class Handle {
 public:
  explicit Handle(const std::shared_ptr<fsdp::Unit>& unit) : unit_(unit) {
    // Not under the lock: a dispatch mode may run Python, and with it another handle's destructor.
    const c10::InferenceMode ordinary(false);
    tensor_ = at::full({1}, number_, at::kDouble).set_requires_grad(true);
    node_ = fsdp::make_graph_input(tensor_);
    const std::scoped_lock lock(registry().mutex);
    registry().handles.emplace(number_, this);
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    const std::scoped_lock lock(registry().mutex);
    registry().handles.erase(number_);
  }

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }

  struct Target {
    std::shared_ptr<fsdp::Unit> unit;
    fsdp::NodePtr node;
  };

  static Target find(const at::Tensor& tensor) {
    const std::scoped_lock lock(registry().mutex);
    const auto found = registry().handles.find(std::llround(*tensor.const_data_ptr<double>()));
    auto unit = found == registry().handles.end() ? nullptr : found->second->unit_.lock();
    if (!unit) fail("a sharded module was deleted while it was in use");
    return {std::move(unit), found->second->node_};
  }

 private:
  struct Registry {
    std::mutex mutex;  ///< Guards `handles`.
    std::unordered_map<int64_t, const Handle*> handles;
    std::atomic<int64_t> next_number = 1;
  };

  static Registry& registry() {
    static auto* const all = new Registry;  // Modules may outlive static objects.
    return *all;
  }

  std::weak_ptr<fsdp::Unit> unit_;
  int64_t number_ = registry().next_number++;
  at::Tensor tensor_;
  fsdp::NodePtr node_;
};

/// A call that a graph has entered, carried by a tensor.
struct CallToken {
  static at::Tensor issue(std::shared_ptr<fsdp::Unit> unit, std::shared_ptr<fsdp::Call> call) {
    auto* token = new CallToken{{}, {std::move(unit), std::move(call)}};
    return tensor::over({token->room.data(), token, destroy, at::kCPU}, {1}, at::kByte);
  }

  static void leave(const at::Tensor& tensor, const fsdp::Outputs& outputs) {
    auto* token = tensor.storage().data_ptr().cast_context<CallToken>(destroy);
    if (token == nullptr) fail("the compiler has copied the token of a sharded call");
    token->call.leave(outputs);
  }

  static void destroy(void* token) { delete static_cast<CallToken*>(token); }

  alignas(64) std::array<std::byte, 64> room;  ///< Inductor may reuse the tensor.
  fsdp::OpenCall call;
};

at::Tensor open_pass(const at::Tensor& handle, int64_t /*call*/, bool with_gradients) {
  const auto unit = Handle::find(handle).unit;
  return CallToken::issue(unit, unit->engine().enter_compiled(*unit, with_gradients));
}

void close_pass(const at::Tensor& token, at::TensorList /*after*/) {
  const at::NoGradGuard nothing_to_watch;
  CallToken::leave(token, {});
}

int64_t count_edits(const std::vector<at::Tensor>& sharded) {
  int64_t edits = 0;
  for (const at::Tensor& param : sharded) edits += tensor::version_of(param);
  return edits;
}

/// Forward saves it for backward's gather, which must find the same weights.
at::Tensor stamp_unit(const at::Tensor& handle, int64_t /*call*/,
                      const std::optional<at::Tensor>& /*after*/) {
  return at::full({1}, count_edits(Handle::find(handle).unit->sharded_params()), at::kLong);
}

std::vector<at::Tensor> gather_unit(const at::Tensor& handle, const at::Tensor& stamp,
                                    std::string_view /*shapes*/,
                                    const std::vector<std::string>& dtypes,
                                    const c10::List<bool>& trainable, at::Device /*device*/,
                                    bool with_gradients) {
  const auto [unit, node] = Handle::find(handle);
  std::vector<at::Tensor> unsharded = unit->engine().gather_copies(*unit, with_gradients);
  const bool in_forward = !fsdp::autograd_is_running();
  const std::vector<at::Tensor> sharded = unit->sharded_params();
  if (!in_forward && count_edits(sharded) != *stamp.const_data_ptr<int64_t>()) {
    fail("backward: a parameter of unit ", quote(unit->name()), " has been modified by an inplace ",
         "operation since forward; run forward again");
  }
  // The compiler's guards looked at the parameters before the engine adopted any that are new.
  bool same = unsharded.size() == dtypes.size();
  for (size_t i = 0; same && i < unsharded.size(); ++i) {
    same = tensor::type_name(unsharded[i].scalar_type()) == dtypes[i] &&
           (!in_forward || !with_gradients || sharded[i].requires_grad() == trainable[i]);
  }
  if (!same) {
    fail("the parameters of unit ", quote(unit->name()), " were replaced by others of another ",
         "dtype or requires_grad after this graph was chosen; call the model again");
  }
  if (in_forward && with_gradients) fsdp::connect_graph_input(node, sharded);
  return unsharded;
}

at::Tensor reduce_unit(const at::Tensor& handle, int64_t /*call*/,
                       const c10::List<std::optional<at::Tensor>>& gradients) {
  const auto unit = Handle::find(handle).unit;
  const std::vector<at::Tensor> sharded = unit->sharded_params();
  std::vector<at::Tensor> wanted;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const std::optional<at::Tensor> gradient = gradients[i];
    wanted.push_back(gradient && fsdp::backward_wants(sharded.at(i)) ? *gradient : at::Tensor());
  }
  unit->engine().reduce_copies(*unit, wanted);
  return at::zeros_like(handle);
}

}  // namespace

TORCH_LIBRARY(shardkit, library) {
  library.set_python_module("shardkit.fsdp._operators");
  // `call` numbers a unit's calls in one graph. The compiler merges operators with equal arguments,
  // and two reductions of the same gradients are not one.
  for (const char* schema : {
           "open_pass(Tensor handle, int call, bool with_gradients) -> Tensor",
           "close_pass(Tensor token, Tensor[] after) -> ()",
           "stamp(Tensor handle, int call, Tensor? after) -> Tensor",
           ("gather(Tensor handle, Tensor stamp, str shapes, str[] dtypes, bool[] trainable, "
            "Device device, bool with_gradients) -> Tensor[]"),
           "reduce(Tensor handle, int call, Tensor?[] gradients) -> Tensor",
       }) {
    library.def(schema, {at::Tag::cudagraph_unsafe});
  }
}

TORCH_LIBRARY_IMPL(shardkit, CompositeExplicitAutograd, library) {
  library.impl("open_pass", open_pass);
  library.impl("close_pass", close_pass);
  library.impl("stamp", stamp_unit);
  library.impl("gather", gather_unit);
  library.impl("reduce", reduce_unit);
}

void bind_operators(py::module_& module) {
  py::class_<Handle>(module, "Handle")
      .def(py::init<const std::shared_ptr<fsdp::Unit>&>())
      .def_property_readonly("tensor", &Handle::tensor);

  // For a graph that runs under autograd as it stands, and so can use the engine's own tensors.
  module.def(
      "enter_eagerly",
      [](const at::Tensor& handle) {
        const auto unit = Handle::find(handle).unit;
        std::vector<at::Tensor> result = {
            CallToken::issue(unit, unit->engine().enter(*unit, fsdp::Caller::kCompiledGraph))};
        for (const auto& group : unit->groups()) {
          for (size_t i = 0; i < group->size(); ++i) result.push_back(group->unsharded[i].tensor());
        }
        return result;
      },
      ReleaseGil());
  module.def(
      "leave_eagerly",
      [](const at::Tensor& token, std::vector<at::Tensor> outputs, bool may_hide_more) {
        CallToken::leave(token, {std::move(outputs), may_hide_more});
      },
      ReleaseGil());
}

}  // namespace shardkit::python
