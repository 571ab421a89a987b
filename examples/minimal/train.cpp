// Fits a line on any number of ranks, and carries on from its checkpoint if there is one.
#include <shardkit/shardkit.h>
#include <torch/torch.h>

#include <filesystem>
#include <iostream>

int main() try {
  auto mesh = shardkit::Mesh::from_environment();
  auto model = shardkit::fully_shard(torch::nn::Linear(4, 3), mesh);
  shardkit::optim::AdamW optimizer(model.parameters(), {.lr = 0.05});
  int64_t step = 0;
  const shardkit::checkpoint::State state{
      {"model", model}, {"optimizer", optimizer}, {"step", step}};
  if (std::filesystem::exists("latest")) shardkit::checkpoint::load(state, "latest");

  torch::manual_seed(mesh.rank());
  torch::Tensor loss;
  for (const int64_t last = step + 100; step < last; ++step) {
    const auto x = torch::randn({8, 4});
    optimizer.zero_grad();
    loss = torch::mse_loss(model(x), 2 * x.slice(1, 0, 3));
    loss.backward();
    optimizer.step();
  }
  shardkit::checkpoint::save(state, "latest");
  const auto mean = mesh.mean(loss).item<double>();
  if (mesh.rank() == 0) std::cout << "step " << step << " loss " << mean << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
