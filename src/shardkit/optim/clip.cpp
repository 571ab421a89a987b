#include "shardkit/optim/clip.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <unordered_set>

#include "shardkit/base/wire.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/placement.h"
#include "shardkit/optim/local_clip.h"

namespace shardkit::optim {
namespace {

using Lists = std::map<std::pair<at::DeviceType, at::ScalarType>, std::vector<at::Tensor>>;

void add_to(Lists& lists, const at::Tensor& tensor) {
  if (tensor.numel() > 0) lists[{tensor.device().type(), tensor.scalar_type()}].push_back(tensor);
}

/// The norm of two parts whose norms are `a` and `b`. A NaN in either comes through.
double join_norms(double a, double b, double order) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  const double larger = std::max(a, b);
  if (std::isinf(order) || std::isinf(larger) || larger == 0) return larger;
  return larger * std::pow(1 + std::pow(std::min(a, b) / larger, order), 1 / order);
}

at::Tensor norm_of(const at::Tensor& norms, double order) {
  return at::linalg_vector_norm(norms, order, {}, false, at::kDouble);
}

at::Tensor norm_of(const std::vector<at::Tensor>& list, double order) {
  // The norm of a 16-bit tensor would be rounded to 16 bits, or overflow.
  const auto wide = list[0].element_size() == 2 ? std::optional(at::kFloat) : std::nullopt;
  return norm_of(at::stack(at::_foreach_norm(list, order, wide)), order);
}

double local_norm(const Lists& lists, double order) {
  double norm = 0;
  for (const auto& [key, list] : lists)
    norm = join_norms(norm, norm_of(list, order).item<double>(), order);
  return norm;
}

/// The host does not wait. Returns the norm.
at::Tensor clip_on_device(const Lists& all, const Lists& counted, double max_norm, double order,
                          const comm::MeshState& mesh) {
  std::vector<at::Tensor> norms;
  for (const auto& [key, list] : counted) norms.push_back(norm_of(list, order));
  if (norms.empty()) norms.push_back(at::zeros({}, at::dtype(at::kDouble).device(mesh.device)));
  const at::Tensor mine = norms.size() == 1 ? norms[0] : norm_of(at::stack(norms), order);
  const at::Tensor norm = norm_of(mesh.transport->gather_scalars(mine), order);
  const at::Tensor factor = (norm + 1e-6).reciprocal_().mul_(max_norm).clamp_max_(1);
  for (const auto& [key, list] : all) at::_foreach_mul_(list, factor.to(key.second));
  return norm;
}

/// A gradient's norm and two sums. Copies agree in them, up to the rounding of kernels that add in
/// no fixed order, and different gradients do not.
using Sketch = std::array<double, 3>;

Sketch sketch_of(const at::Tensor& gradient) {
  const at::Tensor flat = (gradient.is_complex() ? at::view_as_real(gradient) : gradient).flatten();
  const auto wide = flat.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const at::Tensor numbers =
      at::stack({at::linalg_vector_norm(flat, 2, {}, false, wide),
                 flat.slice(0, 0, {}, 2).sum(wide), flat.slice(0, 1, {}, 2).sum(wide)})
          .to(at::kCPU, at::kDouble);
  const double* values = numbers.const_data_ptr<double>();
  return {values[0], values[1], values[2]};
}

bool are_copies(const Sketch& a, const Sketch& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    if (!(std::abs(a[i] - b[i]) <= 1e-3 * std::max(a[0], std::abs(a[i])))) return false;
  }
  return true;
}

/// For each gradient, whether a lower rank has a copy of it in the same slot.
std::vector<bool> find_copies(const std::vector<LocalGradient>& gradients, Channel& channel) {
  std::map<std::string_view, std::pair<size_t, Sketch>> mine;
  WireWriter out;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].slot.empty() || !gradients[i].counted) continue;
    const Sketch sketch = sketch_of(gradients[i].values);
    mine[gradients[i].slot] = {i, sketch};
    out.put_bytes(gradients[i].slot).put(sketch[0]).put(sketch[1]).put(sketch[2]);
  }
  const std::vector<std::string> all = channel.all_gather("clip_grad_norm_", out.take());
  std::vector<bool> copies(gradients.size());
  for (int rank = 0; rank < channel.rank(); ++rank) {
    for (WireReader in(all[rank]); !in.done();) {
      const auto found = mine.find(in.get_bytes());
      const Sketch theirs = {in.get<double>(), in.get<double>(), in.get<double>()};
      if (found != mine.end() && are_copies(found->second.second, theirs)) {
        copies[found->second.first] = true;
      }
    }
  }
  return copies;
}

}  // namespace

at::Tensor clip_local_gradients(const std::vector<LocalGradient>& gradients, double max_norm,
                                const ClipOptions& options, const comm::MeshState* mesh,
                                bool with_slots) {
  SoloChannel solo;
  Channel& channel = mesh != nullptr ? *mesh->channel : solo;
  const double order = options.norm_type;
  if (!(order > 0)) fail("clip_grad_norm_: norm_type is ", order, " but must be positive");
  const at::NoGradGuard no_grad;
  Lists all;
  Lists counted;
  at::TensorOptions result = at::kFloat;
  const std::vector<bool> copies =
      with_slots ? find_copies(gradients, channel) : std::vector<bool>(gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    const at::Tensor& values = gradients[i].values;
    add_to(all, values);
    if (gradients[i].counted && !copies[i]) add_to(counted, values);
    if (c10::toRealValueType(values.scalar_type()) == at::kDouble)
      result = result.dtype(at::kDouble);
    result = result.device(values.device());
  }
  if (mesh != nullptr && !mesh->device.is_cpu() && !with_slots && !options.error_if_nonfinite) {
    const auto is_elsewhere = [&](const auto& g) { return g.values.device() != mesh->device; };
    if (!channel.any("clip_grad_norm_", std::ranges::any_of(gradients, is_elsewhere))) {
      return clip_on_device(all, counted, max_norm, order, *mesh).to(result.dtype());
    }
  }
  const auto norm =
      WireReader(channel.combine("clip_grad_norm_",
                                 WireWriter().put(local_norm(counted, order)).take(),
                                 [&](std::string_view a, std::string_view b) {
                                   return WireWriter()
                                       .put(join_norms(WireReader(a).get<double>(),
                                                       WireReader(b).get<double>(), order))
                                       .take();
                                 }))
          .get<double>();
  if (options.error_if_nonfinite && !std::isfinite(norm)) {
    fail("clip_grad_norm_: the norm of the gradients is ", norm, ", so they cannot be clipped");
  }
  // The same factor as torch's, which lets a NaN spread to all gradients.
  if (const double factor = max_norm / (norm + 1e-6); !(factor >= 1)) {
    for (const auto& [key, list] : all) at::_foreach_mul_(list, factor);
  }
  return at::scalar_tensor(norm, result);
}

at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                           const ClipOptions& options) {
  std::shared_ptr<comm::MeshState> mesh;
  std::vector<std::optional<comm::Placement>> placements;
  for (const at::Tensor& parameter : parameters) {
    placements.push_back(comm::placement_of(parameter));
    if (!placements.back()) continue;
    const auto own = placements.back()->mesh.lock();
    if (!own) fail("clip_grad_norm_: the mesh of these parameters no longer exists");
    if (!mesh) mesh = own;  // Every mesh has all ranks, so any one's channel will do.
  }
  std::vector<LocalGradient> gradients;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& grad = parameters[i].grad();
    if (!grad.defined() || !seen.insert(parameters[i].unsafeGetTensorImpl()).second) continue;
    if (grad.has_storage()) grad.storage().data();  // It throws for one that is incomplete.
    gradients.push_back(
        {grad, placements[i] ? placements[i]->first_copy : !mesh || mesh->position.rank == 0});
  }
  return clip_local_gradients(gradients, max_norm, options, mesh.get(), /*with_slots=*/false);
}

}  // namespace shardkit::optim
