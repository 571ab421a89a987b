// Trains a byte-level GPT on a text file: shardkit run -n 2 train_gpt TEXT --save runs/gpt
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>

#include "console.h"
#include "corpus.h"
#include "model.h"
#include "options.h"
#include "shardkit/shardkit.h"

namespace gpt {
namespace {

namespace checkpoint = shardkit::checkpoint;
using shardkit::Mesh;
using Model = shardkit::Sharded<Gpt>;

constexpr double kWarmupSteps = 30;
constexpr double kSteadySteps = 500;
constexpr double kMaxGradientNorm = 1;
constexpr int64_t kValidationBatches = 8;

checkpoint::State state_of(Recipe& recipe) {
  return {{"layers", recipe.model.layers},
          {"width", recipe.model.width},
          {"heads", recipe.model.heads},
          {"context", recipe.model.context},
          {"batch", recipe.batch},
          {"learning_rate", recipe.learning_rate},
          {"seed", recipe.seed}};
}

/// The schedule does not depend on the last step, so a finished run can be extended.
double learning_rate(const Recipe& recipe, int64_t step) {
  const auto t = static_cast<double>(step);
  return recipe.learning_rate * std::min({t / kWarmupSteps, 1.0, std::sqrt(kSteadySteps / t)});
}

/// The loss on this rank's rows of `batch`, weighted so that the mean over the ranks is the loss on
/// all of it, even where the rows do not divide evenly.
torch::Tensor local_loss(Model& model, const torch::Tensor& batch, const Mesh& mesh) {
  const torch::Tensor rows = batch.tensor_split(mesh.size())[mesh.rank()];
  return next_byte_loss(model, rows) * (rows.size(0) * mesh.size()) / batch.size(0);
}

double validation_loss(Model& model, const torch::Tensor& windows, const Mesh& mesh) {
  const torch::NoGradGuard no_grad;
  torch::Tensor total = torch::zeros({});
  for (const auto& batch : windows.chunk(kValidationBatches))
    total += local_loss(model, batch, mesh);
  return mesh.mean(total).item<double>() / kValidationBatches;
}

/// A sharded model's forward needs every rank, so all of them generate the same text.
std::string sample(Model& model, const Options& options) {
  const torch::NoGradGuard no_grad;
  const auto generator = at::detail::createCPUGenerator(options.recipe.seed);
  std::string text = options.prompt;
  for (int64_t i = 0; i < options.sample; ++i) {
    const auto seen = torch::from_blob(text.data(), {1, std::ssize(text)}, torch::kUInt8)
                          .slice(1, -options.recipe.model.context);
    const auto odds = (model(seen.to(torch::kInt64))[0][-1] / options.temperature).softmax(0);
    text += static_cast<char>(odds.multinomial(1, false, generator).item<int64_t>());
  }
  return text;
}

void train(Options options, const Mesh& mesh) {
  Recipe& recipe = options.recipe;
  const bool resuming = !options.resume.empty();
  // A load fills only what it is asked for, and the recipe is needed to build the rest.
  if (resuming) checkpoint::load({{"recipe", state_of(recipe)}}, options.resume, {.mesh = mesh});
  TORCH_CHECK(recipe.batch >= mesh.size(), "a batch of ", recipe.batch, " cannot be shared by ",
              mesh.size(), " ranks; use fewer ranks");
  const Corpus corpus(options.text, recipe.model.context);
  const torch::Tensor held_out = corpus.validation_batch(kValidationBatches * recipe.batch);

  torch::manual_seed(recipe.seed);
  shardkit::ShardOptions sharding;
  if (options.int8) sharding.compression = {.weights = torch::kInt8, .gradients = torch::kInt8};
  Model model = shardkit::fully_shard(Gpt(recipe.model, mesh, sharding), mesh, sharding);
  const auto parameters = model.parameters();
  shardkit::optim::AdamW optimizer(parameters, {.betas = {0.9, 0.99}});
  int64_t step = 0;
  const checkpoint::State state{
      {"recipe", state_of(recipe)}, {"model", model}, {"optimizer", optimizer}, {"step", step}};
  if (resuming) checkpoint::load(state, options.resume);

  Console console(mesh.rank(), options.log);
  console.print(c10::str(resuming ? "resuming" : "training", " on ", mesh.size(),
                         mesh.size() == 1 ? " rank" : " ranks", ", transport ", mesh.transport()));
  console.print_losses(step, std::nullopt, validation_loss(model, held_out, mesh));

  const int64_t first = step;
  while (step < options.steps) {
    ++step;
    for (auto& group : optimizer.param_groups())
      group.options().set_lr(learning_rate(recipe, step));
    optimizer.zero_grad();
    const auto loss =
        local_loss(model, corpus.training_batch(recipe.batch, recipe.seed, step), mesh);
    loss.backward();
    // A run that has diverged stops here, before it can overwrite a good checkpoint.
    shardkit::optim::clip_grad_norm_(parameters, kMaxGradientNorm, {.error_if_nonfinite = true});
    optimizer.step();

    const auto mean_loss = mesh.mean(loss.detach()).item<double>();
    console.show_progress(step - first, options.steps - first, mean_loss);
    if (step % options.report_every == 0 || step == options.steps) {
      console.print_losses(step, mean_loss, validation_loss(model, held_out, mesh));
    }
    if (!options.save.empty() && step % options.save_every == 0 && step < options.steps) {
      checkpoint::save(state, options.save);
    }
  }
  if (!options.save.empty()) {
    checkpoint::save(state, options.save);
    console.print(c10::str("saved step ", step, " in ", options.save));
  }
  if (options.sample > 0) console.print("sample:\n" + sample(model, options));
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  try {
    if (const auto options = gpt::parse_options(argc, argv)) {
      gpt::train(*options, shardkit::Mesh::from_environment());
    }
    return 0;
  } catch (const c10::Error& error) {
    gpt::print_error(error.what_without_backtrace());
  } catch (const std::exception& error) {
    gpt::print_error(error.what());
  }
  return 1;
}
