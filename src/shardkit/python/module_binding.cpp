// The engine's view of a unit's Python modules, through shardkit.fsdp._param.FSDPParam.
#include "shardkit/fsdp/module_binding.h"

#include "shardkit/python/slots.h"

namespace shardkit::python {
namespace {

py::handle item(py::handle tuple, Py_ssize_t index) {
  return PyTuple_GET_ITEM(tuple.ptr(), index);
}

void check_status(int status) {
  if (status < 0) throw py::error_already_set();
}

/// Of an FSDPParam.
struct ParamSlots {
  explicit ParamSlots(py::handle type)
      : sharded(type, "sharded"),
        unsharded(type, "unsharded"),
        summoned(type, "summoned"),
        tp_spec(type, "tp_spec"),
        places(type, "places"),
        last_grad(type, "last_grad"),
        stand_in(type, "stand_in") {}

  /// Whether `tensor` is one of the parameter's own forms.
  [[nodiscard]] bool has(py::handle param, py::handle tensor) const {
    return !tensor.is_none() && (tensor.is(sharded.of(param)) || tensor.is(unsharded.of(param)) ||
                                 tensor.is(summoned.of(param)));
  }

  Slot sharded, unsharded, summoned, tp_spec, places, last_grad, stand_in;
};

/// A gather of `shardkit.fsdp._subclasses`.
class SubclassGather final : public comm::Gather {
 public:
  explicit SubclassGather(py::object gather) : gather_(share(std::move(gather))) {}

  void wait() override {
    calling_python([&] { gather_->attr("wait")(); });
  }
  std::vector<at::DataPtr> take() override {
    calling_python([&] { gather_->attr("take")(); });
    return {};
  }

 private:
  std::shared_ptr<py::object> gather_;
};

/// It holds no C++ reference to a sharded parameter or a gradient, since `Module.to` cannot swap a
/// tensor that has one.
class PythonBinding final : public fsdp::ModuleBinding {
 public:
  PythonBinding(const py::type& param_type, const py::tuple& params, const py::list& hooks,
                const py::function& show_attributes, const py::object& collectives)
      : held_(share(py::make_tuple(params, hooks, show_attributes, collectives))),
        params_(params),
        collectives_(collectives),
        slots_(param_type),
        all_gather_(py::type::of(collectives), "all_gather"),
        reduce_(py::type::of(collectives), "reduce") {}

  /// All its references, for the cycle collector.
  [[nodiscard]] py::handle held() const { return *held_; }

  [[nodiscard]] const at::Tensor& sharded(size_t i) const override {
    return unpack(slots_.sharded.of(param(i)));
  }

  [[nodiscard]] const at::Tensor& local(size_t i) const override {
    const py::handle stand_in = slots_.stand_in.of(param(i));
    return unpack(stand_in.is_none() ? dtensors_.local(slots_.sharded.of(param(i))) : stand_in);
  }

  void show(fsdp::View view) override {
    const py::gil_scoped_acquire gil;
    const bool unsharded = view == fsdp::View::kUnsharded;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(params_.ptr()); ++i) put(param(i), unsharded);
    set_direct_call_hooks(!unsharded);
    const bool as_attributes = view == fsdp::View::kUnshardedAttributes;
    if (std::exchange(as_attributes_, as_attributes) != as_attributes) {
      item(held(), 2)(params_, as_attributes);
    }
  }

  void batched(c10::function_ref<void()> work) const override {
    const py::gil_scoped_acquire gil;
    work();
  }

  [[nodiscard]] at::Tensor pattern(size_t i) const override { return sharded(i); }

  at::Tensor make_unsharded(size_t i, const at::Tensor& blank) override {
    return calling_python([&] { return unpack(param(i).attr("make_unsharded")(blank)); });
  }

  void restore_hooks(size_t i) override {
    const py::gil_scoped_acquire gil;
    param(i).attr("restore_hooks")();
  }

  [[nodiscard]] at::Tensor local_of(const at::Tensor& tensor) const override {
    const py::gil_scoped_acquire gil;
    return unpack(dtensors_.local(py::cast(tensor)));
  }

  [[nodiscard]] at::Tensor plain_gradient(size_t i, at::Tensor gradient) const override {
    if (slots_.tp_spec.of(param(i)).is_none()) return gradient;
    const py::gil_scoped_acquire gil;
    return unpack(param(i).attr("plain_gradient")(gradient));
  }

  at::Tensor wrap_gradient(size_t i, const at::Tensor& local, bool reused) override {
    const py::handle last = slots_.last_grad.of(param(i));
    if (!last.is_none() && unpack(dtensors_.local(last)).is_same(local)) return unpack(last);
    return unpack(param(i).attr("wrap_gradient")(local, reused));
  }

  [[nodiscard]] at::Tensor spare_gradient(size_t i) const override {
    const py::handle grad = slots_.last_grad.of(param(i));
    if (grad.is_none() || !is_untouched(grad)) return {};
    const py::handle local = dtensors_.local(grad);
    const bool spare = is_untouched(local) && unpack(local).storage().use_count() == 1 &&
                       dtensors_.spec(grad).is(dtensors_.spec(slots_.sharded.of(param(i))));
    return spare ? unpack(local) : at::Tensor();
  }

  [[nodiscard]] comm::AllGatherRows custom_all_gather() const override {
    if (all_gather_.of(collectives_).is_none()) return {};
    return [this](const at::Tensor& rows) {
      return [wait = calling_python([&] { return share(all_gather_.of(collectives_)(rows)); })] {
        calling_python([&] { (*wait)(); });
      };
    };
  }

  [[nodiscard]] comm::ReduceRows custom_reduce() const override {
    if (reduce_.of(collectives_).is_none()) return {};
    return [this](const at::Tensor& rows, double scale) {
      return calling_python([&] { return unpack(reduce_.of(collectives_)(rows, scale)); });
    };
  }

  std::unique_ptr<comm::Gather> start_gathering_subclasses() override {
    return calling_python([&] {
      return std::make_unique<SubclassGather>(collectives_.attr("gather_subclasses")(params_));
    });
  }

  void free_subclasses() override {
    const py::gil_scoped_acquire gil;
    for (const py::handle param : params_) param.attr("subclass").attr("free")();
  }

  [[nodiscard]] bool announces_steps() const override { return true; }

 private:
  [[nodiscard]] py::handle param(size_t i) const {
    return item(params_, static_cast<Py_ssize_t>(i));
  }

  /// Whether a tensor has one reference of any kind, and the program has left nothing on it.
  static bool is_untouched(py::handle tensor) {
    const at::Tensor& values = unpack(tensor);
    if (Py_REFCNT(tensor.ptr()) != 1 || values.use_count() != 1 || values.requires_grad() ||
        *PyObject_GET_WEAKREFS_LISTPTR(tensor.ptr()) != nullptr) {
      return false;
    }
    return py::reinterpret_steal<py::dict>(PyObject_GenericGetDict(tensor.ptr(), nullptr)).empty();
  }

  /// A place is a `_param.Place`: the module, the name, and the module's `_parameters`.
  void put(py::handle param, bool unsharded) const {
    py::handle tensor = (unsharded ? slots_.unsharded : slots_.summoned).of(param);
    if (tensor.is_none()) tensor = slots_.sharded.of(param);
    const py::handle places = slots_.places.of(param);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(places.ptr()); ++i) {
      const py::handle place = PyList_GET_ITEM(places.ptr(), i);
      PyObject* name = item(place, 1).ptr();
      PyObject* registered = item(place, 2).ptr();
      const auto found = py::reinterpret_steal<py::object>(PyObject_GetItem(registered, name));
      if (!found) PyErr_Clear();
      // Anything else is the user's, and the next pass will follow that change.
      if (found && slots_.has(param, found))
        check_status(PyObject_SetItem(registered, name, tensor.ptr()));
    }
  }

  /// They are there only while the unit rests, so they cost a running model nothing. An entry is a
  /// `_direct_calls._Entry`: the key, the hook, and the module's two dictionaries.
  void set_direct_call_hooks(bool present) const {
    for (const py::handle entry : py::reinterpret_borrow<py::list>(item(held(), 1))) {
      PyObject* key = item(entry, 0).ptr();
      PyObject* hooks = item(entry, 2).ptr();
      PyObject* with_keywords = item(entry, 3).ptr();
      if ((PyDict_Contains(hooks, key) == 1) == present) continue;
      if (present) {
        check_status(PyObject_SetItem(hooks, key, item(entry, 1).ptr()));
        check_status(PyObject_SetItem(with_keywords, key, Py_True));
        if (PyDict_GET_SIZE(hooks) > 1) item(entry, 2).attr("move_to_end")(item(entry, 0), false);
        continue;
      }
      check_status(PyObject_DelItem(hooks, key));
      // Dynamo takes an entry here for a hook, and would give the module a graph of its own.
      if (PyObject_DelItem(with_keywords, key) < 0) PyErr_Clear();
    }
  }

  std::shared_ptr<py::object> held_;
  py::handle params_;
  py::handle collectives_;  ///< A `_collectives.Collectives`.
  ParamSlots slots_;
  Slot all_gather_, reduce_;
  const DTensors& dtensors_ = DTensors::get();
  bool as_attributes_ = false;
};

/// Whether `dict` has just the keys of `entries`, in order, and `fits(value, entry)` for each. An
/// entry is a tuple that begins with the key.
template <typename Fits>
bool items_fit(py::handle dict, py::handle entries, Fits fits) {
  if (PyDict_GET_SIZE(dict.ptr()) != PyTuple_GET_SIZE(entries.ptr())) return false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t i = 0, at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0; ++i) {
    const py::handle entry = item(entries, i);
    if (item(entry, 0).ptr() != key || !fits(py::handle(value), entry)) return false;
  }
  return true;
}

py::object dereference(py::handle weak) {
  return py::reinterpret_steal<py::object>(PyObject_CallNoArgs(weak.ptr()));
}

/// Whether modules have just the parameters and children that `ModuleScan.snapshots` found.
bool snapshots_fit(const py::type& param_type, const py::list& snapshots) {
  static const ParamSlots kSlots(param_type);
  static const py::handle kParameters = intern("_parameters");
  static const py::handle kModules = intern("_modules");
  const auto same_parameter = [](py::handle value, py::handle entry) {
    return value.is(item(entry, 1)) ||
           (!item(entry, 2).is_none() && kSlots.has(item(entry, 2), value));
  };
  const auto same_child = [](py::handle value, py::handle entry) {
    return item(entry, 1).is_none() ? value.is_none()
                                    : !value.is_none() && value.is(dereference(item(entry, 1)));
  };
  for (const py::handle snapshot : snapshots) {
    const py::object module = dereference(item(snapshot, 0));
    if (module.is_none()) return false;
    py::object parameters = module.attr(kParameters);
    if (!PyDict_Check(parameters.ptr())) parameters = parameters.attr("registered");
    if (!parameters.is(item(snapshot, 1)) ||
        !items_fit(parameters, item(snapshot, 2), same_parameter) ||
        !items_fit(py::dict(module.attr(kModules)), item(snapshot, 3), same_child)) {
      return false;
    }
  }
  return true;
}

int traverse_binding(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!py::detail::is_holder_constructed(self)) return 0;
  Py_VISIT(static_cast<PythonBinding&>(py::cast<fsdp::ModuleBinding&>(self)).held().ptr());
  return 0;
}

}  // namespace

void bind_module_binding(py::module_& module) {
  // A hook on a parameter may refer to the model, which owns the binding.
  const py::custom_type_setup collected([](PyHeapTypeObject* type) {
    type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    type->ht_type.tp_traverse = traverse_binding;
  });
  using Binding = std::shared_ptr<fsdp::ModuleBinding>;
  py::class_<fsdp::ModuleBinding, Binding>(module, "ModuleBinding", collected)
      .def(py::init([](const py::type& type, const py::tuple& params, const py::list& hooks,
                       const py::function& show_attributes,
                       const py::object& collectives) -> Binding {
        return std::make_shared<PythonBinding>(type, params, hooks, show_attributes, collectives);
      }));
  module.def("snapshots_fit", &snapshots_fit);
}

}  // namespace shardkit::python
