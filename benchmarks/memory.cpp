// One rank of the C++ memory benchmark: what a rank holds between steps, with its gradients.
#include <malloc.h>

#include <fstream>
#include <sstream>
#include <string>

#include "workload.h"

namespace bench {
namespace {

/// This process's proportional share of private and shared memory. Files are left out, since the
/// share of a library depends on what else the machine runs.
int64_t resident_bytes(const shardkit::Mesh& mesh) {
  malloc_trim(0);  // Freed activations are not state.
  // A share of a mapping depends on what the other ranks have touched.
  mesh.barrier();
  std::ifstream file("/proc/self/smaps_rollup");
  int64_t total = 0;
  for (std::string line; std::getline(file, line);) {
    std::string key;
    int64_t kib = 0;
    std::istringstream(line) >> key >> kib;
    if (key == "Pss_Anon:" || key == "Pss_Shmem:") total += 1024 * kib;
  }
  if (total == 0) shardkit::fail("/proc/self/smaps_rollup has no Pss_Anon; it needs Linux 5.3");
  mesh.barrier();
  return total;
}

nlohmann::json measure_memory(const nlohmann::json& job, const shardkit::Mesh& mesh) {
  const Workload workload(job);
  const torch::Tensor windows = workload.windows(mesh.rank());
  const int64_t before = resident_bytes(mesh);
  ShardedTrainer trainer(workload, mesh);
  for (int round = 0; round < job.at("rounds").get<int>(); ++round) trainer.step(windows);
  const int64_t growth = resident_bytes(mesh) - before;

  size_t parameters = 0;
  size_t gradients = 0;
  size_t moments = 0;
  for (const auto& parameter : trainer.optimizer().param_groups().front().params()) {
    parameters += parameter.nbytes();
    gradients += parameter.grad().nbytes();
  }
  for (const auto& [key, state] : trainer.optimizer().state()) {
    const auto& adam = dynamic_cast<const torch::optim::AdamWParamState&>(*state);
    moments += adam.exp_avg().nbytes() + adam.exp_avg_sq().nbytes();
  }
  const auto largest = [&](auto bytes) {
    return mesh.max(torch::tensor(static_cast<int64_t>(bytes))).template item<int64_t>();
  };
  return {{"parameters", largest(parameters)},
          {"gradients", largest(gradients)},
          {"optimizer", largest(moments)},
          {"resident", largest(growth)}};
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_rank(argc, argv, bench::measure_memory);
}
