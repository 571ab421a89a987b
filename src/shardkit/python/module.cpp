#include "shardkit/base/channel.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/python/slots.h"

namespace shardkit::python {
namespace {

unsigned long main_thread = 0;

void raise_pending_signals() {
  // Only the main thread gets signals, and another must not ask for the GIL while Python exits.
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

at::Tensor local_tensor(py::handle tensor) {
  return unpack(DTensors::get().local(tensor));
}

}  // namespace shardkit::python

PYBIND11_MODULE(_C, module) {
  using namespace shardkit::python;
  module.attr("__version__") = SHARDKIT_VERSION;
  const auto& error =
      py::register_local_exception<shardkit::Error>(module, "Error", PyExc_RuntimeError);
  py::register_local_exception<shardkit::PeerError>(module, "PeerError", error);

  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  shardkit::set_interrupt_check(raise_pending_signals);

  bind_mesh(module);
  bind_module_binding(module);
  bind_fsdp(module);
  bind_operators(module);
  bind_optim(module);
  bind_state(module);
  bind_checkpoint(module);
}
