// Walks the parameters and the state of Python's optimizers, so that a step runs no Python for
// each.
#include <torch/csrc/autograd/variable.h>

#include <unordered_map>
#include <unordered_set>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/optim/fused.h"
#include "shardkit/optim/local_clip.h"
#include "shardkit/python/binding.h"

namespace shardkit::python {
namespace {

/// A DTensor's spec, or None.
py::object spec_of(py::handle tensor) {
  static const py::handle kSpec = intern("_spec");
  return py::getattr(tensor, kSpec, py::none());
}

bool lie_alike(const py::object& a, const py::object& b) {
  static const py::handle kMesh = intern("mesh");
  static const py::handle kPlacements = intern("placements");
  if (a.is(b)) return true;
  return !a.is_none() && !b.is_none() && a.attr(kMesh).equal(b.attr(kMesh)) &&
         a.attr(kPlacements).equal(b.attr(kPlacements));
}

/// The local part of a parameter's gradient. `align` is called for one that is placed otherwise,
/// as tensor parallelism can leave it.
at::Tensor local_gradient(py::handle param, const at::Tensor& leaf, const py::function& align) {
  if (!lie_alike(spec_of(param), spec_of(py::cast(leaf.grad())))) align(param);
  return local_tensor(py::cast(leaf.grad()));
}

/// Calls `visit(param, shard, gradient, state)` for each parameter that has a gradient. `state` is
/// null if there is none yet.
template <typename Visit>
void for_each_to_step(const py::list& params, const py::dict& states, const py::function& align,
                      Visit visit) {
  // By address, since hashing a tensor runs Python.
  std::unordered_map<const PyObject*, py::handle> state_of;
  for (const auto& [param, state] : states) state_of.emplace(param.ptr(), state);
  std::unordered_set<const PyObject*> seen;
  for (const py::handle param : params) {
    const auto leaf = param.cast<at::Tensor>();
    if (!leaf.grad().defined() || !seen.insert(param.ptr()).second) continue;
    torch::autograd::impl::bump_version(leaf);
    const auto found = state_of.find(param.ptr());
    visit(param, local_tensor(param), local_gradient(param, leaf, align),
          found == state_of.end() ? py::handle() : found->second);
  }
}

bool holds(py::handle state, py::handle key) {
  return state && state.contains(key) && !state[key].is_none();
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
    const py::object spec = spec_of(param);
    const size_t kind =
        std::ranges::find_if(kinds,
                             [&](const py::object& other) { return lie_alike(spec, other); }) -
        kinds.begin();
    if (kind == kinds.size()) kinds.push_back(spec);
    const auto leaf = param.cast<at::Tensor>();
    if (leaf.grad().defined())
      found.emplace_back(local_gradient(param, leaf, align), kind, seen.size());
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
  SoloChannel solo;
  return optim::clip_local_gradients(gradients, max_norm, {norm_type, error_if_nonfinite},
                                     mesh ? *mesh->state()->channel : solo, with_slots);
}

}  // namespace

void bind_optim(py::module_& module) {
  py::class_<optim::AdamStep>(module, "AdamStep")
      .def(py::init<double, double, double, double, double, bool, bool, bool>())
      .def("run", &step_adam);
  py::class_<optim::SgdStep>(module, "SgdStep")
      .def(py::init<double, double, double, double, bool, bool>())
      .def("run", &step_sgd);
  module.def("clip", &clip);
  module.def("drop_gradients", [](const py::list& params) {
    for (const py::handle param : params) param.cast<at::Tensor>().mutable_grad().reset();
  });
}

}  // namespace shardkit::python
