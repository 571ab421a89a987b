#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include "shardkit/format/tree.h"
#include "shardkit/python/values.h"
#include "shardkit/state/exchange.h"
#include "shardkit/state/optimizer_dict.h"
#include "shardkit/state/undo.h"

namespace shardkit::python {
namespace {

using format::Value;
using state::LocalTensor;
using state::StateDict;

/// A DTensor's full shape, and this rank's parts of it.
struct ShardLayout {
  layout::Shape shape;
  std::vector<state::Part> parts;
};

ShardLayout make_layout(layout::Shape shape,
                        const std::vector<std::array<layout::Shape, 3>>& parts) {
  ShardLayout made{std::move(shape)};
  for (const auto& [offsets, sizes, local_offsets] : parts)
    made.parts.push_back({{offsets, sizes}, local_offsets});
  return made;
}

LocalTensor make_local(const at::Tensor& local, const ShardLayout* shard, state::Role role) {
  if (shard != nullptr) return {local, shard->shape, shard->parts, true, role};
  return local.is_nested() ? LocalTensor{local} : LocalTensor::full(local, role);
}

Value add_tensor(StateDict& dict, const at::Tensor& local, const ShardLayout* shard,
                 state::Role role) {
  const Value node = dict.add(make_local(local, shard, role));
  dict.tensors.back().placed_like = node.tensor_index();
  return node;
}

auto tensors_from(const StateDict& dict, size_t first) {
  std::vector<std::pair<at::Tensor, std::optional<size_t>>> found;
  for (const LocalTensor& tensor : std::span(dict.tensors).subspan(first))
    found.emplace_back(tensor.local, tensor.placed_like);
  return found;
}

void set_tree(StateDict& dict, py::handle tree) {
  dict.tree = to_value(tree);
  format::for_each_tensor(dict.tree, [&](const std::string& path, const Value& node) {
    dict.leaf(node).check_storable(path);
  });
}

state::Request& request_at(StateDict& dict, const py::tuple& path) {
  state::Request* request = &dict.request;
  for (const py::handle key : path) request = &(*request)[to_value(key)];
  return *request;
}

void request_optimizer(StateDict& dict, const py::tuple& path, bool flat,
                       const std::vector<std::tuple<py::object, Value, bool>>& parameters) {
  state::OptimizerRequest request{.flat = flat};
  for (const auto& [name, node, elementwise] : parameters)
    request.parameters.push_back({to_value(name), dict.leaf(node), elementwise});
  request_at(dict, path).optimizer = std::move(request);
}

void bind_trees(py::module_& module) {
  py::enum_<state::Role>(module, "Role")
      .value("VALUE", state::Role::kValue)
      .value("PARAMETER", state::Role::kParameter)
      .value("BUFFER", state::Role::kBuffer);
  py::enum_<state::LoadMode>(module, "LoadMode")
      .value("OWN_KEYS", state::LoadMode::kOwnKeys)
      .value("SAVED_KEYS", state::LoadMode::kSavedKeys)
      .value("AS_SAVED", state::LoadMode::kAsSaved)
      .value("NOTHING", state::LoadMode::kNothing);
  const py::class_<Value> tensor_node(module, "TensorNode");
  py::class_<Tagged>(module, "Tagged")
      .def(py::init<std::string, py::object>())
      .def_readonly("tag", &Tagged::tag)
      .def_readonly("inner", &Tagged::inner);
  py::class_<ByRank>(module, "ByRank")
      .def(py::init<py::dict>())
      .def_readonly("values", &ByRank::values);
  py::class_<ShardLayout>(module, "Layout").def(py::init(&make_layout));
  py::class_<StateDict>(module, "StateDict")
      .def("add", &add_tensor)
      .def("tensors_from", &tensors_from)
      .def("tree", [](const StateDict& dict,
                      const py::list& tensors) { return from_value(dict.tree, tensors); })
      .def("set_tree", &set_tree)
      .def("request_mode", [](StateDict& dict, const py::tuple& path,
                              state::LoadMode mode) { request_at(dict, path).mode = mode; })
      .def("request_optimizer", &request_optimizer);
}

py::tuple assign_saved(const state::ParameterNames& names, const py::dict& saved, bool strict) {
  py::list objects;
  const auto same_option = [&](const Value& a, const Value& b) {
    const py::object option = from_value(a, objects);
    // A load may not have read a tensor yet.
    return THPVariable_Check(option.ptr()) || option.equal(from_value(b, objects));
  };
  Value outline = to_outline(saved, objects);
  auto [options, states, rest, problems] =
      state::assign(std::move(outline.as_dict()), names, strict, same_option);
  return py::make_tuple(from_value(Value::list(std::move(options)), objects),
                        from_value(std::move(states), objects),
                        from_value(std::move(rest), objects), problems);
}

void bind_optimizer_dicts(py::module_& module) {
  module.attr("KEPT_GROUP_KEYS") = py::frozenset(py::cast(state::kKeptGroupKeys));
  py::class_<state::ParameterNames>(module, "ParameterNames")
      .def(py::init(&state::name_parameters))
      .def("groups",
           [](const state::ParameterNames& names) {
             py::list groups;
             for (const format::List& group : names.groups)
               groups.append(from_value(Value::list(group), py::list()));
             return groups;
           })
      .def("assign", &assign_saved);
  module.def("flatten", [](const py::dict& nested) {
    py::list objects;
    return from_value(state::flatten(to_outline(nested, objects).as_dict()), objects);
  });
}

}  // namespace

void bind_state(py::module_& module) {
  bind_trees(module);
  bind_optimizer_dicts(module);
  py::class_<state::Backup>(module, "Backup")
      .def(py::init())
      .def("add", &state::Backup::add)
      .def("put_back", &state::Backup::put_back);
  module.def("apply_all", &state::apply_all);
  module.def(
      "broadcast_full",
      [](const at::Tensor& full, const at::Tensor& local, const ShardLayout* shard,
         const state::SendBytes& send, const at::Tensor& buffer) {
        const LocalTensor target = make_local(local, shard, state::Role::kValue);
        state::broadcast_full(full, {&target, 1}, send, buffer);
      },
      ReleaseGil());
}

}  // namespace shardkit::python
