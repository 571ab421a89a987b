#pragma once

#include <iostream>
#include <nlohmann/json.hpp>

#include "gpt/model.h"
#include "shardkit/base/fail.h"

namespace bench {

/// The same weights and batches as in step.py, so that the two languages reach the same loss.
struct Workload {
  gpt::Config config;
  int64_t batch;  ///< Of one rank.

  explicit Workload(const nlohmann::json& job)
      : config{job.at("layers"), job.at("width"), job.at("heads"), job.at("tokens")},
        batch(job.at("batch")) {}

  [[nodiscard]] gpt::Gpt model(const std::optional<shardkit::Mesh>& mesh) const {
    torch::manual_seed(0);
    return gpt::Gpt(config, mesh);
  }

  [[nodiscard]] torch::Tensor windows(int rank) const {
    torch::manual_seed(1 + rank);
    return torch::randint(gpt::kVocabulary, {batch, config.context + 1}, torch::kInt64);
  }
};

constexpr double kLearningRate = 1e-4;

class ShardedTrainer {
 public:
  ShardedTrainer(const Workload& workload, const shardkit::Mesh& mesh)
      : model_(shardkit::fully_shard(workload.model(mesh), mesh)),
        optimizer_(model_.parameters(), {.lr = kLearningRate}) {}

  torch::Tensor step(const torch::Tensor& windows) {
    optimizer_.zero_grad();
    const torch::Tensor loss = gpt::next_byte_loss(model_, windows);
    loss.backward();
    optimizer_.step();
    return loss.detach();
  }

  [[nodiscard]] const torch::optim::Optimizer& optimizer() const { return optimizer_; }

 private:
  shardkit::Sharded<gpt::Gpt> model_;
  shardkit::optim::AdamW optimizer_;
};

/// A rank's `main`. The job is its one argument, and rank 0 prints the result; both are JSON.
inline int run_rank(int argc, char** argv,
                    nlohmann::json (*measure)(const nlohmann::json& job,
                                              const shardkit::Mesh& mesh)) {
  try {
    if (argc != 2) shardkit::fail("expected one argument, the job; use benchmarks/run.py");
    torch::set_num_threads(1);
    const auto mesh = shardkit::Mesh::from_environment();
    const nlohmann::json result = measure(nlohmann::json::parse(argv[1]), mesh);
    if (mesh.rank() == 0) std::cout << result << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << shardkit::concat(argv[0], ": ", error.what(), "\n");
    return 1;
  }
}

}  // namespace bench
