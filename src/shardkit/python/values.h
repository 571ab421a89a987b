#pragma once

#include <string>

#include "shardkit/format/value.h"
#include "shardkit/python/binding.h"

// State trees as trees of Python's builtins, with these two for the nodes that are none.
namespace shardkit::python {

/// A value of a type that Python encodes and decodes by itself, such as a NumPy array.
struct Tagged {
  std::string tag;
  py::object inner;
};

/// From each rank to its value.
struct ByRank {
  py::dict values;
};

/// A tensor is given as the node that `StateDict::add` returned.
format::Value to_value(py::handle node);

/// For work on the layout of any objects: only scalars and the first levels of dicts and lists are
/// converted. Anything else is appended to `objects`, and is a tensor node with its position.
format::Value to_outline(py::handle node, py::list& objects, int levels = 4);

/// The reverse of both. A tensor node becomes the object at its position.
py::object from_value(const format::Value& value, const py::list& objects);

}  // namespace shardkit::python
