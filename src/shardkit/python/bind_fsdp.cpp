#include "shardkit/fsdp/engine.h"
#include "shardkit/python/binding.h"
#include "shardkit/python/python_face.h"

namespace shardkit::python {
namespace {

using fsdp::Call;
using fsdp::Unit;
using UnitPtr = std::shared_ptr<Unit>;
using CallPtr = std::shared_ptr<Call>;

/// Name, shape, dimension and Face.
using ParamArgument = std::tuple<std::string, layout::Shape, int64_t, py::object>;

UnitPtr make_unit(const Mesh& mesh, std::string type_name, const std::vector<ParamArgument>& params,
                  std::vector<std::pair<std::string, UnitPtr>> children,
                  std::optional<at::ScalarType> param_dtype,
                  std::optional<at::ScalarType> reduce_dtype, bool offload, bool pin_memory,
                  int keep_across) {
  fsdp::UnitInit init{std::move(type_name),
                      {},
                      {},
                      std::move(children),
                      {param_dtype, reduce_dtype, offload, pin_memory, keep_across}};
  for (const auto& [name, shape, dim, face] : params) {
    init.params.push_back({name, tensor::Split(shape, dim, mesh.shards()), make_face(face)});
  }
  const py::gil_scoped_release no_gil;
  return std::make_shared<Unit>(mesh, std::move(init));
}

template <typename T>
void def_setting(py::class_<Unit, UnitPtr>& unit, const char* name,
                 T fsdp::Group::Settings::* member) {
  unit.def_property(
      name, [member](const Unit& self) { return self.group().settings.*member; },
      [member](Unit& self, T value) { self.group().settings.*member = value; });
}

}  // namespace

void bind_fsdp(py::module_& module) {
  const py::class_<Call, CallPtr> call(module, "Call");

  py::class_<UnitSummary>(module, "UnitSummary")
      .def_readonly("name", &UnitSummary::name)
      .def_readonly("gathers", &UnitSummary::gathers)
      .def_readonly("reductions", &UnitSummary::reductions)
      .def_readonly("bytes_gathered", &UnitSummary::bytes_gathered)
      .def_readonly("bytes_reduced", &UnitSummary::bytes_reduced)
      .def_readonly("gather_seconds", &UnitSummary::gather_seconds)
      .def_readonly("reduce_seconds", &UnitSummary::reduce_seconds)
      .def_readonly("shard_bytes", &UnitSummary::shard_bytes)
      .def_readonly("whole_bytes", &UnitSummary::whole_bytes);
  module.def("summary_table",
             [](const std::vector<UnitSummary>& units) { return to_string(units); });

  // The GIL is released before the engine is entered, since the engine may take it under its lock.
  py::class_<Unit, UnitPtr> unit(module, "Unit");
  unit.def(py::init(&make_unit), py::arg("mesh"), py::arg("type_name"), py::arg("params"),
           py::arg("children"), py::arg("param_dtype"), py::arg("reduce_dtype"), py::arg("offload"),
           py::arg("pin_memory"), py::arg("keep_across"))
      .def_static("check_same_everywhere", &Unit::check_same_everywhere, ReleaseGil())
      .def_property_readonly("name", &Unit::name)
      .def_readwrite("reshard_after_forward", &Unit::reshard_after_forward)
      .def_readwrite("gather_in_backward", &Unit::gather_in_backward)
      .def_readwrite("prefetch", &Unit::prefetch)
      .def_property_readonly("is_nested", &Unit::is_nested)
      .def_property_readonly("reshards_after_forward", &Unit::reshards_after_forward)
      .def("set_memory_budget", &Unit::set_memory_budget)
      .def("summary", [](const Unit& self, bool reset) { return self.group().summary(reset); })
      .def("borrow_from", &Unit::borrow_from)
      .def(
          "enter", [](Unit& self) { return self.engine().enter(self); }, ReleaseGil())
      .def("leave",
           // This wrapper also turns the engine's warnings into Python's.
           torch::wrap_pybind_function_no_gil([](Unit& self, const CallPtr& call,
                                                 const std::vector<at::Tensor>& tensors,
                                                 bool may_hide_more, bool stay_gathered) {
             self.engine().leave(call, {tensors, may_hide_more, stay_gathered});
           }))
      .def(
          "unwind", [](Unit& self, const CallPtr& call) { self.engine().unwind(call); },
          ReleaseGil())
      .def(
          "unshard", [](Unit& self) { self.engine().unshard(self); }, ReleaseGil())
      .def("reset_iter_state", &Unit::reset_iter_state, ReleaseGil())
      .def("reshard", [](Unit& self) { self.engine().reshard(self); }, ReleaseGil());
  def_setting(unit, "sync", &fsdp::Group::Settings::sync);
  def_setting(unit, "across_replicas", &fsdp::Group::Settings::across_replicas);
  def_setting(unit, "reshard_after_backward", &fsdp::Group::Settings::reshard_after_backward);
  def_setting(unit, "divide_factor", &fsdp::Group::Settings::divide_factor);

  module.def("show_face", &show_face);
  module.def("shard_of", [](const at::Tensor& whole, int64_t dim, const Mesh& mesh) {
    return tensor::Split(whole.sizes().vec(), dim, mesh.shards())
        .shard_of(whole, mesh.rank() % mesh.shards());
  });
}

}  // namespace shardkit::python
