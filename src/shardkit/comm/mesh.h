#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace shardkit {

namespace comm {
struct MeshState;
}

/// A sharded module's parameters. The type leads LibTorch's `clip_grad_norm_` to ours.
struct Shards : std::vector<at::Tensor> {
  using vector::operator=;
};

enum class TransportKind : uint8_t {
  kAuto,  ///< What SHARDKIT_TRANSPORT says; or else, on CPUs, shared memory within each host.
  kSharedMemory,
  kC10d,
};

struct MeshOptions {
  /// There are `replicas` copies of the model, each split over `shards` consecutive ranks. A 0 is
  /// worked out from the number of ranks; with both 0 there is one copy.
  int replicas = 0;
  int shards = 0;
  TransportKind transport = TransportKind::kAuto;
  /// How long a rank waits for another. 0 means SHARDKIT_TIMEOUT, in seconds, or else 10 minutes.
  std::chrono::milliseconds timeout{0};
  /// Where models compute. `at::kCUDA` is the GPU with this rank's number on its host, modulo
  /// the number that it can see.
  at::Device device = at::kCPU;
};

/// The ranks that train one model together. Copies share one set of connections, which lasts while
/// a copy or a model sharded over it does. One thread may use it at a time.
class Mesh {
 public:
  /// Joins the ranks started by `shardkit run`, torchrun, Slurm or mpirun; without a launcher, the
  /// mesh has one rank. Every rank must call it, with the same options.
  static Mesh from_environment(const MeshOptions& options = {});

  explicit Mesh(std::shared_ptr<comm::MeshState> state) : state_(std::move(state)) {}

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int replicas() const;
  [[nodiscard]] int shards() const;
  [[nodiscard]] at::Device device() const;
  /// "shm", "c10d", or "shm+c10d" for shared memory within each host and c10d between them.
  [[nodiscard]] std::string_view transport() const;

  // Every rank must make these calls. They are meant for small things, such as a loss.
  void barrier() const;
  [[nodiscard]] at::Tensor sum(const at::Tensor& value) const;
  [[nodiscard]] at::Tensor mean(const at::Tensor& value) const;
  [[nodiscard]] at::Tensor max(const at::Tensor& value) const;

  /// For shardkit's own layers.
  [[nodiscard]] const std::shared_ptr<comm::MeshState>& state() const { return state_; }

 private:
  std::shared_ptr<comm::MeshState> state_;
};

}  // namespace shardkit
