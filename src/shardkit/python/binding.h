#pragma once

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <utility>

namespace shardkit::python {

namespace py = pybind11;

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

/// A reference that may be copied and dropped without the GIL.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

/// A name for attribute and dictionary lookups. It is never freed.
inline py::handle intern(const char* name) {
  return PyUnicode_InternFromString(name);
}

/// The plain tensor inside a DTensor, or the tensor itself.
at::Tensor local_tensor(py::handle tensor);

void bind_mesh(py::module_& module);
void bind_module_binding(py::module_& module);
void bind_fsdp(py::module_& module);
void bind_operators(py::module_& module);
void bind_optim(py::module_& module);
void bind_state(py::module_& module);
void bind_checkpoint(py::module_& module);

}  // namespace shardkit::python
