#include "shardkit/fsdp/engine.h"
#include "shardkit/python/binding.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::python {
namespace {

using fsdp::OpenCall;
using fsdp::Unit;
using Settings = fsdp::GradientSync::Settings;
using UnitPtr = std::shared_ptr<Unit>;
using BindingPtr = std::shared_ptr<fsdp::ModuleBinding>;

/// For each: its name, shape and dimension, and its number if the unit has it already.
using ParamArguments =
    std::vector<std::tuple<std::string, layout::Shape, int64_t, std::optional<size_t>>>;

using CompressionArguments =
    std::pair<std::optional<at::ScalarType>, std::optional<at::ScalarType>>;

fsdp::ParamList to_params(const Mesh& mesh, BindingPtr binding, const ParamArguments& params) {
  fsdp::ParamList list{std::move(binding)};
  for (const auto& [name, shape, dim, previous] : params) {
    list.entries.push_back({name, tensor::Split(shape, dim, mesh.shards()), previous});
  }
  return list;
}

void set_before_pass(Unit& unit, const py::function& function) {
  unit.before_pass = [function = share(function)](fsdp::Caller caller) {
    calling_python([&] { (*function)(caller); });
  };
}

UnitPtr make_unit(const Mesh& mesh, std::string type_name, BindingPtr binding,
                  const ParamArguments& params, std::optional<at::ScalarType> param_dtype,
                  std::optional<at::ScalarType> reduce_dtype, bool offload, bool pin_memory,
                  int keep_across, bool subclasses, bool reduce_in_own_dtype,
                  const CompressionArguments& compression, std::optional<Mesh> host) {
  const fsdp::UnitInit init{std::move(type_name),
                            to_params(mesh, std::move(binding), params),
                            {param_dtype,
                             reduce_dtype,
                             offload,
                             pin_memory,
                             keep_across,
                             subclasses,
                             reduce_in_own_dtype,
                             {compression.first, compression.second}},
                            std::move(host)};
  const py::gil_scoped_release no_gil;
  return std::make_shared<Unit>(mesh, init);
}

/// A copy of `rows` in the memory format of a tensor with these strides and this shape.
at::Tensor copy_in_format(const at::Tensor& rows, at::IntArrayRef strides, at::IntArrayRef shape,
                          at::Device device) {
  const tensor::DimOrder order(at::empty_strided(shape, strides, at::kMeta));
  const at::TensorOptions options = rows.options().device(device);
  return (order.is_row_major() ? at::empty(rows.sizes(), options)
                               : at::empty_permuted(rows.sizes(), order.dims(), options))
      .copy_(rows);
}

template <typename T>
void def_setting(py::class_<Unit, UnitPtr>& unit, const char* name, T Settings::* member) {
  unit.def_property(
      name, [member](const Unit& self) { return self.group().gradients.settings.*member; },
      [member](Unit& self, T value) { self.group().gradients.settings.*member = value; });
}

}  // namespace

void bind_fsdp(py::module_& module) {
  py::class_<OpenCall>(module, "Call", py::release_gil_before_calling_cpp_dtor())
      .def("leave",
           torch::wrap_pybind_function_no_gil(
               [](OpenCall& self, const std::vector<at::Tensor>& tensors, bool may_hide_more,
                  bool stay_unsharded) { self.leave({tensors, may_hide_more, stay_unsharded}); }))
      .def("unwind", &OpenCall::unwind, ReleaseGil());
  py::enum_<fsdp::Caller>(module, "Caller")
      .value("FORWARD", fsdp::Caller::kForward)
      .value("UNSHARD", fsdp::Caller::kUnshard)
      .value("COMPILED_GRAPH", fsdp::Caller::kCompiledGraph);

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
  unit.def(py::init(&make_unit), py::arg("mesh"), py::arg("type_name"), py::arg("binding"),
           py::arg("params"), py::arg("param_dtype"), py::arg("reduce_dtype"), py::arg("offload"),
           py::arg("pin_memory"), py::arg("keep_across"), py::arg("subclasses"),
           py::arg("reduce_in_own_dtype"), py::arg("compression"), py::arg("host"))
      .def_static("check_same_everywhere", &Unit::check_same_everywhere, ReleaseGil())
      .def_property_readonly("name", &Unit::name)
      .def_readwrite("reshard_after_forward", &Unit::reshard_after_forward)
      .def_readwrite("gather_in_backward", &Unit::gather_in_backward)
      .def_readwrite("prefetch", &Unit::prefetch)
      .def_property(
          "reshard_after_backward",
          [](const Unit& self) { return self.group().unsharded.reshard_after_backward; },
          [](Unit& self, bool value) { self.group().unsharded.reshard_after_backward = value; })
      .def_property_readonly("is_nested", &Unit::is_nested)
      .def_property_readonly("reshards_after_forward", &Unit::reshards_after_forward)
      .def("set_memory_budget", &Unit::set_memory_budget)
      .def("summary", [](const Unit& self, bool reset) { return self.group().summary(reset); })
      .def("set_tied_owners", &Unit::set_tied_owners)
      .def(
          "set_params",
          [](Unit& self, BindingPtr binding, const ParamArguments& params) {
            self.set_params(to_params(self.mesh(), std::move(binding), params));
          },
          ReleaseGil())
      .def("set_children", &Unit::set_children)
      .def("set_before_pass", &set_before_pass)
      .def_property_readonly("is_idle", [](const Unit& self) { return self.engine().is_idle(); })
      .def_property_readonly("has_pending",
                             [](const Unit& self) { return self.group().gradients.has_pending(); })
      .def_property_readonly("is_held",
                             [](const Unit& self) {
                               return std::ranges::any_of(
                                   self.groups(), [](auto& g) { return g->unsharded.is_held(); });
                             })
      .def("shows_attribute",
           [](const Unit& self, size_t i) { return self.group().unsharded.shows_attribute(i); })
      .def("check_synced",
           [](const Unit& self, const std::vector<size_t>& params) {
             self.group().gradients.check_synced(params);
           })
      .def(
          "before_step",
          [](Unit& self, const std::vector<size_t>& params) {
            self.engine().before_step(self.group(), params);
          },
          ReleaseGil())
      .def(
          "keep_writes", [](Unit& self) { self.engine().keep_writes(self.group()); }, ReleaseGil())
      .def(
          "gather_for_backward", [](Unit& self) { self.engine().gather_for_backward(self); },
          ReleaseGil())
      .def("finish_backward", &Unit::finish_backward, ReleaseGil())
      .def(
          "enter",
          [](const UnitPtr& self) {
            return std::make_unique<OpenCall>(self, self->engine().enter(*self));
          },
          ReleaseGil())
      .def(
          "unshard", [](Unit& self) { self.engine().unshard(self); }, ReleaseGil())
      .def("reset_iter_state", &Unit::reset_iter_state, ReleaseGil())
      .def("reshard", [](Unit& self) { self.engine().reshard(self); }, ReleaseGil());
  def_setting(unit, "sync", &Settings::sync);
  def_setting(unit, "across_replicas", &Settings::across_replicas);
  def_setting(unit, "zeros_for_unused", &Settings::zeros_for_unused);
  def_setting(unit, "divide_factor", &Settings::divide_factor);

  module.def("compression_problem", [](const CompressionArguments& compression,
                                       const std::vector<at::ScalarType>& dtypes) {
    return fsdp::compression_problem({compression.first, compression.second}, dtypes);
  });
  module.def("watch_alias", &tensor::EditWatch::watch_alias);
  module.def("report_edit", &tensor::EditWatch::report_edit);
  module.def("release", &tensor::release);
  module.def("refill", [](const at::Tensor& released) {
    const auto bytes = static_cast<int64_t>(released.storage().nbytes());
    tensor::refill(released, tensor::take_memory(at::empty(
                                 {bytes}, at::dtype(at::kByte).device(released.device()))));
  });
  module.def("copy_in_format", &copy_in_format);
  module.def("shard_of", [](const at::Tensor& full, int64_t dim, const Mesh& mesh) {
    return tensor::Split(full.sizes().vec(), dim, mesh.shards())
        .shard_of(full, mesh.rank() % mesh.shards());
  });
}

}  // namespace shardkit::python
