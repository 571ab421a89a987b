// soak_worker FOLDER LOCAL: trains until the step in FOLDER/last, and saves FOLDER/result. Rank 0
// notes in FOLDER/events how far it has come, and every rank what its host holds at the start.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <filesystem>
#include <fstream>
#include <iostream>

#include "shardkit/base/fail.h"
#include "shardkit/shardkit.h"
#include "shardkit/store/local/slot.h"

namespace {

namespace checkpoint = shardkit::checkpoint;

void note_slots(const std::string& folder, const std::string& local) {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(local)) {
    const auto slot = shardkit::store::local::SlotReader::open(entry.path());
    if (!slot) continue;
    std::ofstream(folder + "/events", std::ios::app) << shardkit::concat(
        "holds ", slot->label().step, " ", slot->label().id, " ", slot->label().rank, "\n");
  }
}

void train(const std::string& folder, const std::string& local) {
  const shardkit::Mesh mesh = shardkit::Mesh::from_environment();
  std::ofstream events(mesh.rank() == 0 ? folder + "/events" : "/dev/null", std::ios::app);
  const auto note = [&](const char* event, int64_t step) {
    events << event << ' ' << step << '\n' << std::flush;
  };

  torch::manual_seed(0);
  auto model =
      shardkit::fully_shard(torch::nn::Sequential(torch::nn::Linear(7, 301), torch::nn::Tanh(),
                                                  torch::nn::Linear(301, 500)),
                            mesh);
  shardkit::optim::AdamW optimizer(model.parameters(), {.lr = 1e-3});
  at::Generator random = at::make_generator<at::CPUGeneratorImpl>(mesh.rank());
  const checkpoint::State state{
      {"model", model}, {"optimizer", optimizer}, {"random", checkpoint::PerRank(random)}};

  checkpoint::Manager manager(folder + "/run", mesh, {.background = true, .local = local});
  note_slots(folder, local);
  mesh.barrier();
  note("resuming", 0);
  int64_t step = manager.resume(state).value_or(0);
  note("resumed", step);
  while (true) {
    int64_t last = 0;
    if (mesh.max(torch::tensor(std::ifstream(folder + "/last") >> last && step >= last ? 1 : 0))
            .item<int>() == 1)
      break;
    optimizer.zero_grad();
    (model(torch::randn({4, 7}, random)) - 1).square().mean().backward();
    optimizer.step();
    note("finished", ++step);
    manager.snapshot(state, step);
    note("copied", step);
    if (step % 7 == 0) manager.save(state, step);
  }
  checkpoint::save(state, folder + "/result");
  manager.clear_snapshots();
  note("ended", step);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: soak_worker FOLDER LOCAL");
  train(argv[1], argv[2]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
