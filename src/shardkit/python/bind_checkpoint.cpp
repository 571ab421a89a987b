#include <pybind11/functional.h>

#include "shardkit/checkpoint/convert.h"
#include "shardkit/checkpoint/load.h"
#include "shardkit/checkpoint/manager.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/format/unreadable.h"
#include "shardkit/python/values.h"
#include "shardkit/state/describe.h"
#include "shardkit/store/convert.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::python {
namespace {

using checkpoint::Manager;
using checkpoint::State;
using Warn = decltype(checkpoint::Options::warn);

/// Calls a method of a shardkit.checkpoint._objects.Objects, from the engine, which lacks the GIL.
template <typename Result = void, typename... Arguments>
Result call_objects(py::handle objects, const char* method, Arguments... arguments) {
  const py::gil_scoped_acquire gil;
  try {
    return objects.attr(method)(arguments...).template cast<Result>();
  } catch (const py::error_already_set& error) {
    fail(objects.attr("explain")(error.value()).cast<std::string>());
  }
}

/// Python's objects as a State, which is all that the engine knows of them. They must outlive it.
State state_of(py::handle objects) {
  const auto restorer = [objects](const format::Value& /*root*/, state::Restore& restore) {
    if (restore.undoes) {
      call_objects(objects, "plan_undo");
    } else {
      std::ranges::move(call_objects<std::vector<std::string>>(objects, "plan", &restore.loaded),
                        std::back_inserter(restore.findings.warnings));
    }
    restore.changes.emplace_back(
        [objects, undoes = restore.undoes] { call_objects(objects, "apply", undoes); });
  };
  const auto describe = [objects, restorer](state::Walk& walk, const std::string& /*path*/) {
    walk.has_own_setters =
        call_objects<bool>(objects, "describe", &walk.out, walk.rank, walk.loading);
    return state::Described{std::move(walk.out.tree), restorer, std::move(walk.out.request)};
  };
  return state::Describer::make(describe);
}

void bind_saving_and_loading(py::module_& module) {
  py::class_<State>(module, "State").def(py::init(&state_of));
  py::class_<checkpoint::Options>(module, "Options")
      .def(py::init([](const Mesh& mesh, const Warn& warn, const std::string& format) {
        return checkpoint::Options{mesh, warn, store::format_from_name(format)};
      }));
  py::class_<checkpoint::SaveJob, std::shared_ptr<checkpoint::SaveJob>>(module, "SaveJob")
      .def("mark_told", &checkpoint::SaveJob::mark_told)
      .def("outcome", [](const checkpoint::SaveJob& job) -> std::optional<py::bytes> {
        std::optional<py::gil_scoped_release> released(std::in_place);
        const std::optional<std::string> failure = job.outcome(/*interruptible=*/false);
        released.reset();
        return failure ? std::optional(py::bytes(*failure)) : std::nullopt;
      });
  module.def(
      "agree",
      [](const Mesh& mesh, const std::string& operation, const std::optional<std::string>& reason) {
        mesh.state()->channel->fail_together(operation, [&] {
          if (reason) fail(*reason);
        });
      },
      ReleaseGil());
  module.def("save", &checkpoint::save, ReleaseGil());
  module.def(
      "start_save",
      [](const State& state, const std::string& path, const checkpoint::Options& options) {
        return checkpoint::Saver::of(choose_mesh(state, options.mesh))
            .start(state, {path, options.format});
      },
      ReleaseGil());
  module.def("finish_saves", &checkpoint::finish_saves, ReleaseGil());
  module.def("wait_for_saves", &checkpoint::wait_for_saves, ReleaseGil());
  module.def(
      "load",
      [](const State& state, const std::string& path, checkpoint::Options options, bool strict,
         checkpoint::Rename rename) {
        options.strict = strict;
        options.rename = std::move(rename);
        const checkpoint::LoadResult result = checkpoint::load(state, path, options);
        return std::pair(result.missing_keys, result.unexpected_keys);
      },
      ReleaseGil());
  module.def("rename_by_prefix", &checkpoint::rename_by_prefix);
}

at::Tensor read_box(store::Source& source, size_t position, const layout::Shape& offsets,
                    const layout::Shape& sizes) {
  at::Tensor values = at::empty(sizes, tensor::to_scalar_type(source.tensors().at(position).dtype));
  const store::ReadRequest request{
      position, {offsets, sizes}, static_cast<std::byte*>(values.mutable_data_ptr())};
  source.read({&request, 1});
  return values;
}

void bind_source(py::module_& module) {
  py::class_<store::Source>(module, "Source")
      .def("world_size", &store::Source::world_size)
      .def("require_sure_shapes", &store::Source::require_sure_shapes)
      .def("has_unreadable",
           [](const store::Source& source) {
             return !format::find_unreadable(source.tree()).empty();
           })
      .def("show_buffers_of", &store::Source::show_buffers_of)
      .def("tree", [](const store::Source& source,
                      const py::list& tensors) { return from_value(source.tree(), tensors); })
      .def("tensors",
           [](const store::Source& source) {
             std::vector<std::pair<at::ScalarType, layout::Shape>> found;
             for (const store::TensorInfo& info : source.tensors())
               found.emplace_back(tensor::to_scalar_type(info.dtype), info.shape);
             return found;
           })
      .def("stored_boxes",
           [](const store::Source& source, size_t tensor) {
             std::vector<std::pair<layout::Shape, layout::Shape>> found;
             for (const layout::Box& box : source.stored_boxes(tensor))
               found.emplace_back(box.offsets, box.sizes);
             return found;
           })
      .def("read", &read_box, ReleaseGil());
  module.def("open_source", &checkpoint::open_source, ReleaseGil());
}

Manager make_manager(const std::string& root, const Mesh& mesh, int keep_last, int keep_best,
                     const std::string& metric, bool higher_is_better, bool background,
                     bool catch_sigterm, const Warn& warn, const std::string& format,
                     bool incremental, const std::string& local) {
  const py::gil_scoped_release released;
  return {root,
          mesh,
          {keep_last, keep_best, metric, higher_is_better, background, catch_sigterm, warn,
           store::format_from_name(format), incremental, local}};
}

void bind_manager(py::module_& module) {
  module.def("heed_sigterm_only_from", &checkpoint::heed_sigterm_only_from);
  py::class_<Manager>(module, "Manager")
      .def(py::init(&make_manager))
      .def("resume", &Manager::resume, ReleaseGil())
      .def("save", &Manager::save, ReleaseGil())
      .def("save_if_terminated", &Manager::save_if_terminated, ReleaseGil())
      .def("snapshot", &Manager::snapshot, ReleaseGil())
      .def("clear_snapshots", &Manager::clear_snapshots, ReleaseGil())
      .def("resumed_from", [](const Manager& self) { return py::bytes(self.resumed_from()); })
      .def("wait", &Manager::wait, ReleaseGil())
      .def("steps", &Manager::steps, ReleaseGil())
      .def("best_step", &Manager::best_step, ReleaseGil())
      .def("path", [](const Manager& self, int64_t step) { return py::bytes(self.path(step)); });
}

auto convert_checkpoint(const std::string& source, const std::string& destination,
                        const std::optional<std::string>& format, std::vector<std::string> include,
                        std::vector<std::string> exclude, std::string strip_prefix,
                        std::optional<at::ScalarType> dtype,
                        std::optional<int64_t> max_file_bytes) {
  const checkpoint::ConvertResult result = checkpoint::convert(
      source, destination,
      {.format = format ? std::optional(store::format_from_name(*format)) : std::nullopt,
       .include = std::move(include),
       .exclude = std::move(exclude),
       .strip_prefix = std::move(strip_prefix),
       .dtype = dtype,
       .max_file_bytes = max_file_bytes});
  return std::tuple(std::string(store::format_name(result.format)), result.tensors, result.bytes,
                    result.left_out, result.overflowed);
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  bind_saving_and_loading(module);
  bind_source(module);
  bind_manager(module);
  module.def("convert", &convert_checkpoint, ReleaseGil());
}

}  // namespace shardkit::python
