#include "shardkit/checkpoint/backup.h"
#include "shardkit/checkpoint/checkpoint.h"
#include "shardkit/checkpoint/convert.h"
#include "shardkit/checkpoint/load.h"
#include "shardkit/checkpoint/run.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/format/tree.h"
#include "shardkit/python/binding.h"
#include "shardkit/python/values.h"
#include "shardkit/state/groups.h"
#include "shardkit/store/convert.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::python {
namespace {

using checkpoint::Saver;
using state::StateDict;

/// A DTensor's whole shape, and this rank's parts of it.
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

StateDict make_state_dict(
    py::handle tree, const std::vector<std::tuple<at::Tensor, const ShardLayout*, bool>>& leaves) {
  StateDict dict{.tree = to_value(tree)};
  for (const auto& [local, cut, is_buffer] : leaves) {
    const state::Role role = is_buffer ? state::Role::kBuffer : state::Role::kValue;
    if (cut != nullptr) {
      dict.add({local, cut->shape, cut->parts, true, role});
    } else {
      dict.add(local.is_nested() ? state::Leaf{local} : state::Leaf::whole(local, role));
    }
  }
  format::for_each_tensor(dict.tree, [&](const std::string& path, const format::Value& node) {
    state::check_storable(dict.leaf(node).local, path);
  });
  return dict;
}

/// Python keeps `dict` alive, so the engine never drops the last reference to a tensor, for which
/// it would need the GIL.
checkpoint::SaveTask task_of(const StateDict& dict, std::string path) {
  return {.collect = [&dict] { return dict; }, .path = std::move(path)};
}

void bind_saving(py::module_& module) {
  py::class_<ShardLayout>(module, "Layout").def(py::init(&make_layout));
  py::class_<StateDict>(module, "StateDict").def(py::init(&make_state_dict));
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
        mesh.state()->channel->together(operation, [&] {
          if (reason) fail(*reason);
        });
      },
      ReleaseGil());
  module.def(
      "save",
      [](const StateDict& dict, const std::string& path, const Mesh& mesh) {
        return Saver::of(mesh).save(task_of(dict, path));
      },
      ReleaseGil());
  module.def(
      "start_save",
      [](const StateDict& dict, const std::string& path, const Mesh& mesh) {
        return Saver::of(mesh).start(task_of(dict, path));
      },
      ReleaseGil());
  module.def("finish_saves", &checkpoint::finish_saves, ReleaseGil());
}

at::Tensor read_box(store::Source& source, size_t position, const layout::Shape& offsets,
                    const layout::Shape& sizes) {
  at::Tensor values = at::empty(sizes, tensor::to_scalar_type(source.tensors().at(position).dtype));
  const store::ReadRequest request{
      position, {offsets, sizes}, static_cast<std::byte*>(values.mutable_data_ptr())};
  source.read({&request, 1});
  return values;
}

/// For each live group its saved one and its keys, and then the problems.
py::tuple match_saved_groups(py::handle live, py::handle saved, py::handle aliases,
                             const py::function& have_same_options, bool strict) {
  state::Groups groups{.aliases = to_value(aliases).as_dict(),
                       .have_same_options = [&](size_t a, size_t b) {
                         return have_same_options(a, b).cast<bool>();
                       }};
  for (const py::handle names : live) groups.live.push_back(to_value(names).items());
  for (const py::handle keys : saved) groups.saved.push_back(to_value(keys).items());
  state::GroupMatch match = state::match_groups(groups, strict);
  py::list found;
  for (auto& [options, keys] : match.groups) {
    found.append(
        py::make_tuple(options, from_value(format::Value::list(std::move(keys)), py::none())));
  }
  return py::make_tuple(found, match.problems);
}

void bind_loading(py::module_& module) {
  py::class_<store::Source>(module, "Source")
      .def("world_size", &store::Source::world_size)
      .def("show_buffers_of", &store::Source::show_buffers_of)
      .def("tree", [](const store::Source& source,
                      py::handle mark) { return from_value(source.tree(), mark); })
      .def("describe",
           [](const store::Source& source, size_t position) {
             const store::TensorInfo& info = source.tensors().at(position);
             return std::pair(tensor::to_scalar_type(info.dtype), info.shape);
           })
      .def("read", &read_box, ReleaseGil());
  py::class_<state::Match>(module, "Match")
      .def("tree", [](const state::Match& match,
                      py::handle mark) { return from_value(match.loaded.tree, mark); })
      .def("warnings", [](const state::Match& match) { return match.findings.warnings; })
      .def("filled",
           [](const state::Match& match) {
             std::vector<size_t> positions;
             for (const state::Fill& fill : match.fills) positions.push_back(fill.leaf);
             return positions;
           })
      .def("new_tensors",
           [](const state::Match& match) {
             std::vector<std::pair<at::Tensor, std::optional<size_t>>> made;
             for (const state::Fill& fill : match.fills) {
               if (fill.is_new) made.emplace_back(match.loaded.tensors[fill.leaf].local, fill.like);
             }
             return made;
           })
      .def(
          "read",
          [](const state::Match& match, store::Source& source, const Mesh& mesh) {
            checkpoint::read_fills(match, source, *mesh.state()->channel);
          },
          ReleaseGil());
  module.attr("KEPT_GROUP_KEYS") = py::frozenset(py::cast(state::kKeptGroupKeys));
  module.def("match_groups", &match_saved_groups);
  py::class_<checkpoint::Backup>(module, "Backup")
      .def(py::init([](const std::vector<at::Tensor>& tensors) {
        return std::make_unique<checkpoint::Backup>(tensors);
      }))
      .def("put_back", &checkpoint::Backup::put_back);
  module.def(
      "any_rank",
      [](const Mesh& mesh, const std::string& operation, bool mine) {
        return mesh.state()->channel->any(operation, mine);
      },
      ReleaseGil());
  module.def(
      "open_source",
      [](const std::string& path, const Mesh& mesh) { return checkpoint::open_source(path, mesh); },
      ReleaseGil());
  module.def(
      "match",
      [](const StateDict& wanted, const store::Source& source, const Mesh& mesh) {
        return checkpoint::agree_on_match(wanted, source, *mesh.state()->channel);
      },
      ReleaseGil());
}

/// Keeps the warnings, which Python issues once it has the GIL again.
struct QuietManager {
  std::shared_ptr<std::vector<std::string>> warnings;
  checkpoint::Run run;
};

QuietManager make_manager(const std::string& root, const Mesh& mesh, int keep_last, int keep_best,
                          const std::string& metric, bool higher_is_better, bool background,
                          bool catch_sigterm) {
  const py::gil_scoped_release released;
  auto warnings = std::make_shared<std::vector<std::string>>();
  const auto keep = [warnings](const std::string& line) { warnings->push_back(line); };
  return {warnings,
          {root,
           mesh,
           {keep_last, keep_best, metric, higher_is_better, background, catch_sigterm, keep}}};
}

void bind_manager(py::module_& module) {
  using Newest = std::optional<std::pair<int64_t, std::unique_ptr<store::Source>>>;
  module.def("heed_sigterm_only_from", &checkpoint::heed_sigterm_only_from);
  py::class_<QuietManager>(module, "Manager")
      .def(py::init(&make_manager))
      .def("take_warnings", [](QuietManager& self) { return std::exchange(*self.warnings, {}); })
      .def(
          "open_newest",
          [](QuietManager& self) -> Newest {
            store::NewestStep newest = self.run.open_newest();
            return newest.step ? Newest({*newest.step, std::move(newest.source)}) : std::nullopt;
          },
          ReleaseGil())
      .def(
          "save",
          [](QuietManager& self, const StateDict& dict, int64_t step,
             const checkpoint::Manager::Metrics& metrics) {
            self.run.save(task_of(dict, ""), step, metrics);
          },
          ReleaseGil())
      .def(
          "save_if_terminated",
          [](QuietManager& self, int64_t step, const py::function& save_step) {
            return self.run.save_if_terminated(step, [&] {
              const py::gil_scoped_acquire held;
              save_step();
            });
          },
          ReleaseGil())
      .def(
          "wait", [](QuietManager& self) { self.run.wait(); }, ReleaseGil())
      .def(
          "steps", [](QuietManager& self) { return self.run.steps(); }, ReleaseGil())
      .def(
          "best_step", [](QuietManager& self) { return self.run.best_step(); }, ReleaseGil())
      .def("path", [](QuietManager& self, int64_t step) { return py::bytes(self.run.path(step)); });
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
  bind_saving(module);
  bind_loading(module);
  bind_manager(module);
  module.def("convert", &convert_checkpoint, ReleaseGil());
}

}  // namespace shardkit::python
