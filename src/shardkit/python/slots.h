#pragma once

// Reads `__slots__` by their offsets. That needs no GIL and no look-up by name, which the engine
// would otherwise pay several times for each parameter and step.

#include <torch/csrc/autograd/python_variable.h>

#include "shardkit/base/fail.h"
#include "shardkit/python/binding.h"

// After Python.h.
#include <structmember.h>

namespace shardkit::python {

class Slot {
 public:
  Slot(py::handle type, const char* name) {
    const py::object descriptor = type.attr(name);
    if (!Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)) fail(name, " is not in __slots__");
    offset_ = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
  }

  /// A borrowed reference. `object` is of the slot's type.
  [[nodiscard]] py::handle of(py::handle object) const {
    PyObject* value =
        *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
    // The cycle collector empties slots.
    if (value == nullptr) fail("a sharded module was deleted while it was in use");
    return value;
  }

 private:
  Py_ssize_t offset_ = 0;
};

class DTensors {
 public:
  /// The first call needs the GIL.
  static const DTensors& get() {
    PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<DTensors> once;
    return once.call_once_and_store_result([] { return DTensors(); }).get_stored();
  }

  /// The plain tensor inside a DTensor, or the tensor itself.
  [[nodiscard]] py::handle local(py::handle tensor) const {
    return is_one(tensor) ? local_.of(tensor) : tensor;
  }
  /// None for a plain tensor.
  [[nodiscard]] py::handle spec(py::handle tensor) const {
    return is_one(tensor) ? spec_.of(tensor) : py::handle(Py_None);
  }

 private:
  [[nodiscard]] bool is_one(py::handle tensor) const {
    return PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())) != 0;
  }

  py::object type_ = py::module_::import("torch.distributed.tensor").attr("DTensor");
  Slot local_{type_, "_local_tensor"};
  Slot spec_{type_, "_spec"};
};

/// The C++ tensor inside a Python one, which lives as long as that. It needs no GIL.
inline const at::Tensor& unpack(py::handle tensor) {
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) == 0) {
    fail("expected a tensor, found a ", Py_TYPE(tensor.ptr())->tp_name);
  }
  return THPVariable_Unpack(tensor.ptr());
}

}  // namespace shardkit::python
