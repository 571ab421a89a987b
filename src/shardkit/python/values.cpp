#include "shardkit/python/values.h"

#include <pybind11/complex.h>

#include "shardkit/base/fail.h"

namespace shardkit::python {
namespace {

using format::Value;

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Value text_value(py::handle text) {
  Py_ssize_t size = 0;
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) return std::string(data, size);
  PyErr_Clear();
  return checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"))
      .cast<std::string>();
}

Value integer_value(py::handle integer) {
  int overflow = 0;
  const int64_t small = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (overflow == 0) return small;
  return Value::integer_from_hex(integer.attr("__format__")("x").cast<std::string>());
}

format::List item_values(py::handle items) {
  format::List values;
  for (const py::handle item : items) values.push_back(to_value(item));
  return values;
}

py::list python_items(const Value& value, const py::list& objects) {
  py::list items;
  for (const Value& item : value.items()) items.append(from_value(item, objects));
  return items;
}

py::dict python_entries(const format::Dict& entries, const py::list& objects) {
  py::dict mapping;
  for (const auto& [key, value] : entries)
    mapping[from_value(key, objects)] = from_value(value, objects);
  return mapping;
}

}  // namespace

Value to_value(py::handle node) {
  PyObject* object = node.ptr();
  if (PyUnicode_Check(object)) return text_value(node);
  if (node.is_none()) return {};
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) return integer_value(node);
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyBytes_Check(object)) return Value::bytes(node.cast<std::string>());
  if (PyList_Check(object)) return Value::list(item_values(node));
  if (PyTuple_Check(object)) return Value::tuple(item_values(node));
  if (PyDict_Check(object)) {
    format::Dict entries;
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(node)) {
      entries.set(to_value(key), to_value(value));
    }
    return entries;
  }
  if (PyComplex_Check(object)) return node.cast<std::complex<double>>();
  if (PyFrozenSet_Check(object)) return Value::frozen_set(item_values(node));
  if (PyAnySet_Check(object)) return Value::set(item_values(node));
  if (py::isinstance<Value>(node)) return node.cast<Value>();
  if (py::isinstance<ByRank>(node))
    return Value::per_rank(to_value(node.cast<const ByRank&>().values).as_dict());
  const auto& [tag, inner] = node.cast<const Tagged&>();
  return Value::tagged(tag, to_value(inner));
}

Value to_outline(py::handle node, py::list& objects, int levels) {
  PyObject* object = node.ptr();
  if (PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
      PyBool_Check(object) || node.is_none()) {
    return to_value(node);
  }
  if (levels > 0 && PyDict_CheckExact(object)) {
    format::Dict entries;
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(node))
      entries.set(to_outline(key, objects, 0), to_outline(value, objects, levels - 1));
    return entries;
  }
  if (levels > 0 && PyList_CheckExact(object)) {
    format::List items;
    for (const py::handle item : node) items.push_back(to_outline(item, objects, levels - 1));
    return Value::list(std::move(items));
  }
  objects.append(node);
  return Value::tensor(objects.size() - 1);
}

py::object from_value(const Value& value, const py::list& objects) {
  using enum Value::Kind;
  switch (value.kind()) {
    case kNone:
      return py::none();
    case kBool:
      return py::bool_(value.as_bool());
    case kInt:
      return py::int_(value.as_int());
    case kBigInt:
      return checked(PyLong_FromString(value.as_hex().c_str(), nullptr, 16));
    case kFloat:
      return py::float_(value.as_float());
    case kComplex:
      return py::cast(value.as_complex());
    case kString:
      return checked(PyUnicode_DecodeUTF8(value.as_string().data(), std::ssize(value.as_string()),
                                          "surrogatepass"));
    case kBytes:
      return py::bytes(value.as_bytes());
    case kList:
      return python_items(value, objects);
    case kTuple:
      return py::tuple(python_items(value, objects));
    case kSet:
      return py::set(python_items(value, objects));
    case kFrozenSet:
      return py::frozenset(python_items(value, objects));
    case kDict:
      return python_entries(value.as_dict(), objects);
    case kTensor:
      return objects[value.tensor_index()];
    case kPerRank:
      return py::cast(ByRank{python_entries(value.by_rank(), objects)});
    case kTagged:
      return py::cast(Tagged{value.tag(), from_value(value.inner(), objects)});
  }
  fail("the checkpoint holds ", format::to_string(value), ", which has no meaning in Python");
}

}  // namespace shardkit::python
