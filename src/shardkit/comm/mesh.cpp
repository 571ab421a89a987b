#include "shardkit/comm/mesh.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>

#include <mutex>
#include <vector>

#include "shardkit/base/wire.h"
#include "shardkit/comm/accelerator_backend.h"
#include "shardkit/comm/connect.h"
#include "shardkit/comm/environment.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/rendezvous.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/memory.h"

namespace shardkit {
namespace {

std::mutex living_meshes_mutex;
std::vector<std::weak_ptr<comm::MeshState>> living_meshes;

using Fold = at::Tensor (*)(const at::Tensor&, const at::Tensor&);

at::Tensor fold_values(Channel& channel, const char* name, const at::Tensor& value, Fold fold) {
  const auto decode = [&](std::string_view bytes) {
    return tensor::from_bytes(bytes, value.scalar_type()).view(value.sizes());
  };
  // The channel compares the operations, and so the shapes and dtypes too.
  const std::string all = channel.combine(
      concat(name, " of ", tensor::type_name(value.scalar_type()), ' ', value.sizes()),
      tensor::to_bytes(value),
      [&](auto a, auto b) { return tensor::to_bytes(fold(decode(a), decode(b))); });
  return decode(all).to(value.device());
}

}  // namespace

Mesh Mesh::from_environment(const MeshOptions& options) {
  const comm::Launch launch = comm::read_launch();
  const comm::Position position =
      comm::arrange(launch.rank, launch.size, options.replicas, options.shards);
  const auto timeout = options.timeout.count() > 0 ? options.timeout : comm::default_timeout();
  comm::Connection connection{.position = position, .kind = options.transport};
  if (at::Device device = options.device; !device.is_cpu()) {
    if (!device.has_index()) {
      const int index = comm::own_device_index(at::accelerator::deviceCount());
      device.set_index(static_cast<at::DeviceIndex>(index));
    }
    connection.device = device;
    connection.make_backend = comm::use_accelerator(device);
  }
  connection.peers = comm::meet(launch, timeout);
  auto state = comm::connect(connection);
  const std::scoped_lock lock(living_meshes_mutex);
  std::erase_if(living_meshes, [](const auto& other) { return other.expired(); });
  living_meshes.push_back(state);
  return Mesh(std::move(state));
}

Mesh comm::default_mesh() {
  {
    const std::scoped_lock lock(living_meshes_mutex);
    for (const auto& candidate : living_meshes) {
      if (auto state = candidate.lock()) return Mesh(std::move(state));
    }
  }
  return Mesh::from_environment();
}

int Mesh::rank() const {
  return state_->position.rank;
}

int Mesh::size() const {
  return state_->position.size();
}

int Mesh::replicas() const {
  return state_->position.replicas;
}

int Mesh::shards() const {
  return state_->position.shards;
}

at::Device Mesh::device() const {
  return state_->device;
}

std::string_view Mesh::transport() const {
  return state_->transport_name;
}

void Mesh::barrier() const {
  state_->channel->barrier("barrier");
}

at::Tensor Mesh::sum(const at::Tensor& value) const {
  return fold_values(*state_->channel, "sum", value,
                     [](const at::Tensor& a, const at::Tensor& b) { return a + b; });
}

at::Tensor Mesh::mean(const at::Tensor& value) const {
  return sum(value) / size();
}

at::Tensor Mesh::max(const at::Tensor& value) const {
  return fold_values(*state_->channel, "max", value,
                     [](const at::Tensor& a, const at::Tensor& b) { return at::maximum(a, b); });
}

}  // namespace shardkit
