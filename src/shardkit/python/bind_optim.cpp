// Walks the parameters and the state of Python's optimizers, so that a step runs no Python for
// each.
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_set>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/optim/fused.h"
#include "shardkit/optim/local_clip.h"
#include "shardkit/optim/muon.h"
#include "shardkit/python/slots.h"

namespace shardkit::python {
namespace {

bool same_placements(py::handle a, py::handle b) {
  static const py::handle kMesh = intern("mesh");
  static const py::handle kPlacements = intern("placements");
  if (a.is(b)) return true;
  return !a.is_none() && !b.is_none() && a.attr(kMesh).equal(b.attr(kMesh)) &&
         a.attr(kPlacements).equal(b.attr(kPlacements));
}

/// The local part of a parameter's gradient. `align` is called for one that is placed otherwise,
/// as tensor parallelism can leave it.
const at::Tensor& local_gradient(py::handle param, const py::function& align) {
  const DTensors& dtensors = DTensors::get();
  py::object grad = py::cast(unpack(param).grad());
  if (!same_placements(dtensors.spec(param), dtensors.spec(grad))) {
    align(param);
    grad = py::cast(unpack(param).grad());
  }
  return unpack(dtensors.local(grad));  // The parameter keeps it alive.
}

/// Calls `visit(param, shard, gradient, state)` for each parameter that has a gradient. `state` is
/// null if there is none yet.
template <typename Visit>
void for_each_to_step(const py::list& params, const py::dict& states, const py::function& align,
                      Visit visit) {
  struct Known {
    py::handle state;
    bool visited = false;
  };
  // By address, since hashing a tensor runs Python.
  ska::flat_hash_map<const PyObject*, Known> known(2 * params.size());
  for (const auto& [param, state] : states) known.emplace(param.ptr(), Known{state});
  for (const py::handle param : params) {
    const at::Tensor& tensor = unpack(param);
    Known& found = known[param.ptr()];
    if (!tensor.grad().defined() || std::exchange(found.visited, true)) continue;
    torch::autograd::impl::bump_version(tensor);
    visit(param, local_tensor(param), local_gradient(param, align), found.state);
  }
}

bool holds(py::handle state, py::handle key) {
  const py::handle value = state ? PyDict_GetItem(state.ptr(), key.ptr()) : nullptr;
  return value && !value.is_none();
}

int64_t count_step(const at::Tensor& step) {
  if (step.is_cpu() && step.scalar_type() == at::kFloat) {
    return static_cast<int64_t>(++*step.mutable_data_ptr<float>());
  }
  return step.add_(1).item<int64_t>();
}

void step_adam(const optim::AdamStep& options, const py::list& params, const py::dict& states,
               const py::function& align, const py::function& complete_state) {
  static const py::handle kStep = intern("step");
  static const py::handle kAverage = intern("exp_avg");
  static const py::handle kSquares = intern("exp_avg_sq");
  static const py::handle kMaxSquares = intern("max_exp_avg_sq");
  std::vector<optim::AdamTensors> tensors;
  for_each_to_step(
      params, states, align,
      [&](py::handle param, at::Tensor shard, at::Tensor grad, py::handle found) {
        const py::object state = holds(found, options.amsgrad ? kMaxSquares : kSquares)
                                     ? py::reinterpret_borrow<py::object>(found)
                                     : complete_state(param);
        tensors.push_back({std::move(shard), std::move(grad), local_tensor(state[kAverage]),
                           local_tensor(state[kSquares]),
                           options.amsgrad ? local_tensor(state[kMaxSquares]) : at::Tensor(),
                           count_step(local_tensor(state[kStep]))});
      });
  const py::gil_scoped_release no_gil;
  optim::adam_step(options, tensors);
}

void step_sgd(const optim::SgdStep& options, const py::list& params, const py::dict& states,
              const py::function& align, const py::function& complete_state) {
  static const py::handle kBuffer = intern("momentum_buffer");
  std::vector<optim::SgdTensors> tensors;
  for_each_to_step(params, states, align,
                   [&](py::handle param, at::Tensor shard, at::Tensor grad, py::handle found) {
                     optim::SgdTensors& added = tensors.emplace_back();
                     added = {std::move(shard), std::move(grad)};
                     if (options.momentum == 0) return;
                     added.first = !holds(found, kBuffer);
                     const py::object state = added.first
                                                  ? complete_state(param)
                                                  : py::reinterpret_borrow<py::object>(found);
                     added.momentum_buffer = local_tensor(state[kBuffer]);
                   });
  const py::gil_scoped_release no_gil;
  optim::sgd_step(options, tensors);
}

/// `plan` is given one spec for each way in which the parameters lie. It returns the mesh to agree
/// over, and for each spec whether this rank counts its elements, and its place in that spec's mesh
/// if that has only some of the ranks.
at::Tensor clip(const py::list& params, double max_norm, double norm_type, bool error_if_nonfinite,
                const py::function& align, const py::function& plan) {
  std::vector<py::object> kinds;
  std::vector<std::tuple<at::Tensor, size_t, size_t>> found;
  std::unordered_set<const PyObject*> seen;
  for (const py::handle param : params) {
    if (!seen.insert(param.ptr()).second) continue;
    const auto spec = py::reinterpret_borrow<py::object>(DTensors::get().spec(param));
    const size_t kind =
        std::ranges::find_if(
            kinds, [&](const py::object& other) { return same_placements(spec, other); }) -
        kinds.begin();
    if (kind == kinds.size()) kinds.push_back(spec);
    if (!unpack(param).grad().defined()) continue;
    found.emplace_back(local_gradient(param, align), kind, seen.size());
  }
  const auto [mesh, counted, places] =
      plan(kinds)
          .cast<std::tuple<std::optional<Mesh>, std::vector<bool>, std::vector<std::string>>>();
  std::vector<optim::LocalGradient> gradients;
  for (auto& [values, kind, number] : found) {
    const std::string& place = places.at(kind);
    gradients.push_back(
        {std::move(values), counted.at(kind), place.empty() ? "" : concat(number, place)});
  }
  const bool with_slots = !std::ranges::all_of(places, &std::string::empty);
  const py::gil_scoped_release no_gil;
  return optim::clip_local_gradients(gradients, max_norm, {norm_type, error_if_nonfinite},
                                     mesh ? mesh->state().get() : nullptr, with_slots);
}

void bind_muon(py::module_& module) {
  using optim::MuonStep;
  using Parts = std::vector<std::tuple<layout::Shape, layout::Shape, layout::Shape>>;
  using Listed = std::vector<
      std::tuple<at::Tensor, at::Tensor, at::Tensor, size_t, size_t, optim::MuonOptions>>;
  py::class_<optim::MuonOptions>(module, "MuonOptions")
      .def(py::init<double, double, double, bool, std::tuple<double, double, double>, double,
                    int64_t, std::optional<std::string>>());
  py::class_<MuonStep>(module, "MuonStep")
      .def(py::init([](const std::optional<Mesh>& mesh) {
        return std::make_unique<MuonStep>(mesh ? mesh->state() : nullptr);
      }))
      .def(
          "add_layout",
          [](MuonStep& self, const layout::Shape& shape, const Parts& listed) {
            std::vector<optim::MatrixLayout::Part> parts;
            for (const auto& [offsets, sizes, local] : listed)
              parts.push_back({{offsets, sizes}, local});
            return self.add_layout(shape, parts);
          },
          ReleaseGil())
      .def(
          "run",
          [](MuonStep& self, const Listed& listed) {
            std::vector<optim::MuonTensors> tensors;
            for (const auto& each : listed)
              tensors.push_back(std::make_from_tuple<optim::MuonTensors>(each));
            self.run(tensors);
          },
          ReleaseGil());
}

}  // namespace

void bind_optim(py::module_& module) {
  bind_muon(module);
  py::class_<optim::AdamStep>(module, "AdamStep")
      .def(py::init<double, double, double, double, double, bool, bool, bool>())
      .def("run", &step_adam);
  py::class_<optim::SgdStep>(module, "SgdStep")
      .def(py::init<double, double, double, double, bool, bool>())
      .def("run", &step_sgd);
  module.def("clip", &clip);
  module.def("drop_gradients", [](const py::list& params) {
    for (const py::handle param : params) unpack(param).mutable_grad().reset();
  });
}

}  // namespace shardkit::python
