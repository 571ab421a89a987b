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

/// Visits each living module of a list of (weak reference, value).
template <typename Visit>
void for_each_module(const py::list& entries, Visit visit) {
  for (const py::handle entry : entries) {
    const py::object module = py::handle(PyTuple_GET_ITEM(entry.ptr(), 0))();
    if (!module.is_none()) visit(module, py::handle(PyTuple_GET_ITEM(entry.ptr(), 1)));
  }
}

py::object resting_tensor(py::handle face) {
  py::object summoned = face.attr(face_names().summoned);
  return summoned.is_none() ? py::object(face.attr(face_names().leaf)) : summoned;
}

class PythonFace final : public fsdp::Face {
 public:
  explicit PythonFace(const py::object& face)
      : weak_(share(py::weakref(face))), distributed_whole_(!face.attr("inner").is_none()) {}

  void refresh() override {
    const py::gil_scoped_acquire gil;
    const py::object face = get();
    const py::object expected =
        showing_whole_ ? face.attr(face_names().whole) : resting_tensor(face);
    bool replaced = false;
    for_each_module(face.attr(face_names().places), [&](py::handle module, py::handle name) {
      replaced |= !module.attr(face_names().parameters).attr("get")(name).is(expected);
    });
    if (replaced) face.attr("follow_replacement")(expected);
  }

  [[nodiscard]] at::Tensor leaf() const override {
    const py::gil_scoped_acquire gil;
    return get().attr(face_names().leaf).cast<at::Tensor>();
  }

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

  void show(bool whole) override {
    const py::gil_scoped_acquire gil;
    showing_whole_ = whole;
    if (const py::object face = (*weak_)(); !face.is_none()) show_face(face, whole);
  }

 private:
  [[nodiscard]] py::object get() const {
    py::object face = (*weak_)();
    if (face.is_none()) fail("a sharded module was deleted while it was in use");
    return face;
  }

  std::shared_ptr<py::object> weak_;
  bool distributed_whole_;  ///< Tensor parallelism has made it a DTensor.
  bool showing_whole_ = false;
};

}  // namespace

void show_face(py::handle face, bool whole) {
  const FaceNames& names = face_names();
  const py::object tensor = whole ? face.attr(names.whole) : resting_tensor(face);
  for_each_module(face.attr(names.places), [&](py::handle module, py::handle name) {
    module.attr(names.parameters)[name] = tensor;
  });
  // Guards are there only while the unit rests, so they cost a running model nothing.
  for_each_module(face.attr(names.guards), [&](py::handle module, py::handle guard) {
    const py::object hooks = module.attr(names.pre_hooks);
    // Dynamo takes an entry here for a hook, and would give the module a graph of its own.
    const py::object with_keywords = module.attr(names.with_keywords);
    if (whole) {
      hooks.attr(names.pop)(names.guard_key, py::none());
      with_keywords.attr(names.pop)(names.guard_key, py::none());
      return;
    }
    hooks[names.guard_key] = guard;
    with_keywords[names.guard_key] = true;
    if (py::len(hooks) > 1) hooks.attr("move_to_end")(names.guard_key, /*last=*/false);
  });
}

std::shared_ptr<fsdp::Face> make_face(const py::object& face) {
  return std::make_shared<PythonFace>(face);
}

}  // namespace shardkit::python
