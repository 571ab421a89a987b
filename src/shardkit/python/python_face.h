#pragma once

#include <memory>

#include "shardkit/fsdp/face.h"
#include "shardkit/python/binding.h"

namespace shardkit::python {

/// The engine's view of a `shardkit.fsdp._face.Face`. It holds that object weakly, so the cycle
/// collector sees every strong reference to a Python object, and no reference to the leaf's
/// TensorImpl outlasts a call, since `Module.to_empty` cannot swap a tensor that has one.
std::shared_ptr<fsdp::Face> make_face(const py::object& face);

/// Puts a Face's whole in its modules, or its resting tensor.
void show_face(py::handle face, bool whole);

/// Whether modules have just the parameters and children that `shardkit.fsdp._survey` found.
bool outlines_fit(const py::list& outlines);

}  // namespace shardkit::python
