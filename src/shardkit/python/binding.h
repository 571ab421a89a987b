#pragma once

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <string>
#include <utility>

#include "shardkit/base/fail.h"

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

/// Calls Python from the engine, on any thread. An exception becomes an Error, which the engine can
/// tell the other ranks.
template <typename Call>
auto calling_python(const Call& call) {
  const py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string message = py::str(error.value());
    if (error.matches(py::module_::import("shardkit._C").attr("PeerError")))
      throw PeerError(message);
    fail(message);
  }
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
