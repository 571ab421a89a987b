// One rank of the C++ step benchmark: times the floor and both transports, in turn.
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "workload.h"

namespace bench {
namespace {

using shardkit::Mesh;
using shardkit::TransportKind;
using Step = std::function<torch::Tensor(const torch::Tensor& windows)>;

/// What no sharding scheme can beat: the plain model's forward and backward, one fused AdamW step
/// on a flat tensor of this rank's share of the parameters, and no communication.
Step make_floor(const Workload& workload, int ranks) {
  gpt::Gpt model = workload.model(std::nullopt);
  const auto parameters = model->parameters();
  int64_t count = 0;
  for (const auto& parameter : parameters) count += parameter.numel();
  const torch::Tensor flat = torch::randn({count / ranks}).requires_grad_();
  flat.mutable_grad() = torch::randn_like(flat);
  auto optimizer = std::make_shared<shardkit::optim::AdamW>(std::vector{flat});

  return [=](const torch::Tensor& windows) mutable {
    for (const auto& parameter : parameters) parameter.mutable_grad().reset();
    const torch::Tensor loss = gpt::next_byte_loss(model, windows);
    loss.backward();
    optimizer->step();
    return loss.detach();
  };
}

Step make_sharded(const Workload& workload, TransportKind transport) {
  auto trainer =
      std::make_shared<ShardedTrainer>(workload, Mesh::from_environment({.transport = transport}));
  return [trainer](const torch::Tensor& windows) { return trainer->step(windows); };
}

nlohmann::json time_steps(const nlohmann::json& job, const Mesh& mesh) {
  const Workload workload(job);
  std::vector<std::pair<std::string, Step>> contenders;
  for (const auto& name : job.at("contenders").get<std::vector<std::string>>()) {
    const auto transport = name == "shm" ? TransportKind::kSharedMemory : TransportKind::kC10d;
    contenders.emplace_back(name, name == "floor" ? make_floor(workload, mesh.size())
                                                  : make_sharded(workload, transport));
  }
  const torch::Tensor windows = workload.windows(mesh.rank());

  nlohmann::json result;
  for (int round = 0; round < job.at("rounds").get<int>(); ++round) {
    for (const auto& [name, step] : contenders) {
      mesh.barrier();
      const auto start = std::chrono::steady_clock::now();
      const torch::Tensor loss = step(windows);
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      result[name]["seconds"].push_back(mesh.max(torch::tensor(taken.count())).item<double>());
      result[name]["losses"].push_back(mesh.mean(loss).item<double>());
    }
  }
  return result;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_rank(argc, argv, bench::time_steps);
}
