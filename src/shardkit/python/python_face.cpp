#include "shardkit/python/python_face.h"

#include "shardkit/base/fail.h"

namespace shardkit::python {
namespace {

struct FaceNames {
  py::handle leaf = intern("leaf");
  py::handle whole = intern("whole");
  py::handle summoned = intern("summoned");
  py::handle places = intern("places");
  py::handle guards = intern("guards");
  py::handle parameters = intern("_parameters");
  py::handle modules = intern("_modules");
  py::handle registered = intern("registered");
  py::handle pre_hooks = intern("_forward_pre_hooks");
  py::handle with_keywords = intern("_forward_pre_hooks_with_kwargs");
  py::handle pop = intern("pop");
  py::handle like_leaf = intern("like_leaf");
  /// Hooks are keyed by counting numbers, so this one is ours.
  py::handle guard_key = py::int_(-1).release();
};

const FaceNames& face_names() {
  static const FaceNames names;
  return names;
}

py::handle item(py::handle tuple, Py_ssize_t index) {
  return PyTuple_GET_ITEM(tuple.ptr(), index);
}

bool is_of_face(py::handle tensor, py::handle face) {
  const FaceNames& names = face_names();
  return tensor && !tensor.is_none() &&
         (tensor.is(face.attr(names.leaf)) || tensor.is(face.attr(names.whole)) ||
          tensor.is(face.attr(names.summoned)));
}

/// Whether `dict` has as many items as `entries`, and `fits(value, entry)` for each. An entry is a
/// tuple that begins with the key.
template <typename Fits>
bool items_fit(py::handle dict, py::handle entries, Fits fits) {
  if (PyDict_GET_SIZE(dict.ptr()) != PyTuple_GET_SIZE(entries.ptr())) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(entries.ptr()); ++i) {
    const py::handle entry = item(entries, i);
    const py::handle value = PyDict_GetItem(dict.ptr(), item(entry, 0).ptr());
    if (!value || !fits(value, entry)) return false;
  }
  return true;
}

class PythonFace final : public fsdp::Face {
 public:
  explicit PythonFace(const py::object& face)
      : weak_(share(py::weakref(face))), distributed_whole_(!face.attr("inner").is_none()) {}

  [[nodiscard]] at::Tensor leaf() const override {
    const py::gil_scoped_acquire gil;
    return get().attr(face_names().leaf).cast<at::Tensor>();
  }

  [[nodiscard]] at::Tensor pattern() const override { return leaf(); }

  [[nodiscard]] at::Tensor local_of(const at::Tensor& tensor) const override {
    const py::gil_scoped_acquire gil;
    return local_tensor(py::cast(tensor));
  }

  [[nodiscard]] at::Tensor like_leaf(const at::Tensor& local) const override {
    const py::gil_scoped_acquire gil;
    return get().attr(face_names().like_leaf)(local).cast<at::Tensor>();
  }

  at::Tensor make_whole(const at::Tensor& blank) override {
    const py::gil_scoped_acquire gil;
    return get().attr("make_whole")(blank).cast<at::Tensor>();
  }

  [[nodiscard]] at::Tensor plain_gradient(const at::Tensor& gradient) const override {
    if (!distributed_whole_) return gradient;
    const py::gil_scoped_acquire gil;
    return get().attr("plain_gradient")(gradient).cast<at::Tensor>();
  }

  void show(fsdp::View view) override {
    const py::gil_scoped_acquire gil;
    const py::object face = (*weak_)();
    if (face.is_none()) return;
    show_face(face, view == fsdp::View::kWholes);
    const bool as_attribute = view == fsdp::View::kWholeAttributes;
    if (std::exchange(as_attribute_, as_attribute) != as_attribute) {
      face.attr("show_as_attribute")(as_attribute);
    }
  }

  void restore_hooks() override {
    const py::gil_scoped_acquire gil;
    get().attr("restore_hooks")();
  }

  [[nodiscard]] bool checks_steps() const override { return true; }

 private:
  [[nodiscard]] py::object get() const {
    py::object face = (*weak_)();
    if (face.is_none()) fail("a sharded module was deleted while it was in use");
    return face;
  }

  std::shared_ptr<py::object> weak_;
  bool distributed_whole_;  ///< Tensor parallelism has made it a DTensor.
  bool as_attribute_ = false;
};

}  // namespace

void show_face(py::handle face, bool whole) {
  const FaceNames& names = face_names();
  py::object tensor = face.attr(whole ? names.whole : names.summoned);
  if (tensor.is_none()) tensor = face.attr(names.leaf);
  for (const py::handle place : py::list(face.attr(names.places))) {
    const py::handle name = item(place, 1);
    const py::handle parameters = item(place, 2);
    // Anything else is the user's, and the next pass will follow that change.
    if (PySequence_Contains(parameters.ptr(), name.ptr()) == 1 &&
        is_of_face(py::object(parameters[name]), face)) {
      parameters[name] = tensor;
    }
  }
  // Guards are there only while the unit rests, so they cost a running model nothing.
  for (const py::handle entry : py::list(face.attr(names.guards))) {
    const py::object module = item(entry, 0)();
    if (module.is_none()) continue;
    const py::object hooks = module.attr(names.pre_hooks);
    // Dynamo takes an entry here for a hook, and would give the module a graph of its own.
    const py::object with_keywords = module.attr(names.with_keywords);
    if (whole) {
      hooks.attr(names.pop)(names.guard_key, py::none());
      with_keywords.attr(names.pop)(names.guard_key, py::none());
      continue;
    }
    hooks[names.guard_key] = item(entry, 1);
    with_keywords[names.guard_key] = true;
    if (py::len(hooks) > 1) hooks.attr("move_to_end")(names.guard_key, /*last=*/false);
  }
}

bool outlines_fit(const py::list& outlines) {
  const FaceNames& names = face_names();
  const auto same_parameter = [](py::handle value, py::handle entry) {
    return value.is(item(entry, 1)) ||
           (!item(entry, 2).is_none() && is_of_face(value, item(entry, 2)));
  };
  const auto same_child = [](py::handle value, py::handle entry) {
    return item(entry, 1).is_none() ? value.is_none()
                                    : !value.is_none() && value.is(item(entry, 1)());
  };
  for (const py::handle outline : outlines) {
    const py::object module = item(outline, 0)();
    if (module.is_none()) return false;
    py::object parameters = module.attr(names.parameters);
    if (!PyDict_Check(parameters.ptr())) parameters = parameters.attr(names.registered);
    if (!parameters.is(item(outline, 1)) ||
        !items_fit(parameters, item(outline, 2), same_parameter) ||
        !items_fit(py::dict(module.attr(names.modules)), item(outline, 3), same_child)) {
      return false;
    }
  }
  return true;
}

std::shared_ptr<fsdp::Face> make_face(const py::object& face) {
  return std::make_shared<PythonFace>(face);
}

}  // namespace shardkit::python
