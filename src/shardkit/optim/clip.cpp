#include "shardkit/optim/clip.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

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

double local_norm(const Lists& lists, double order) {
  double norm = 0;
  for (const auto& [key, list] : lists) {
    // The norm of a 16-bit tensor would be rounded to 16 bits, or overflow.
    const auto wide = list[0].element_size() == 2 ? std::optional(at::kFloat) : std::nullopt;
    const at::Tensor norms =
        at::stack(at::_foreach_norm(list, order, wide)).to(at::kCPU, at::kDouble);
    norm = join_norms(norm, at::linalg_vector_norm(norms, order).item<double>(), order);
  }
  return norm;
}

}  // namespace

at::Tensor clip_local_gradients(const std::vector<LocalGradient>& gradients, double max_norm,
                                const ClipOptions& options, Channel& channel) {
  const double order = options.norm_type;
  if (!(order > 0)) fail("clip_grad_norm_: norm_type is ", order, " but must be positive");
  const at::NoGradGuard no_grad;
  Lists all;
  Lists counted;
  at::TensorOptions result = at::kFloat;
  for (const auto& [values, is_counted] : gradients) {
    add_to(all, values);
    if (is_counted) add_to(counted, values);
    if (c10::toRealValueType(values.scalar_type()) == at::kDouble)
      result = result.dtype(at::kDouble);
    result = result.device(values.device());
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
    if (mesh && mesh != own) fail("clip_grad_norm_: the parameters are on different meshes");
    mesh = own;
  }
  SoloChannel solo;
  Channel& channel = mesh ? *mesh->channel : solo;
  std::vector<LocalGradient> gradients;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& grad = parameters[i].grad();
    if (!grad.defined() || !seen.insert(parameters[i].unsafeGetTensorImpl()).second) continue;
    gradients.push_back({grad, placements[i] ? placements[i]->first_copy : channel.rank() == 0});
  }
  return clip_local_gradients(gradients, max_norm, options, channel);
}

}  // namespace shardkit::optim
