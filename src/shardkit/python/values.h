#pragma once

#include "shardkit/format/value.h"
#include "shardkit/python/binding.h"

// Trees of Python's builtins, in which any other node is a shardkit.checkpoint._values.Mark.
namespace shardkit::python {

format::Value to_value(py::handle node);
/// `mark` is the class Mark.
py::object from_value(const format::Value& value, py::handle mark);

}  // namespace shardkit::python
