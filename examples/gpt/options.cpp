#include "options.h"

#include <c10/util/Exception.h>

#include <CLI/CLI.hpp>
#include <iostream>

namespace gpt {

std::optional<Options> parse_options(int argc, char** argv) {
  constexpr int64_t kLargest = 1'000'000'000;
  const CLI::Range count(int64_t{0}, kLargest, "");
  const CLI::Range positive(int64_t{1}, kLargest, "");
  const CLI::Range factor(1e-9, 1e3, "");

  Options options;
  CLI::App app("Trains a byte-level GPT. Start it with `shardkit run -n RANKS`.", "train_gpt");
  app.option_defaults()->always_capture_default();
  app.add_option("text", options.text, "The file to learn from")->required();
  app.add_option("--steps", options.steps, "The step to stop at")->check(count);
  app.add_option("--report-every", options.report_every, "Steps between validations")
      ->check(positive);
  app.add_option("--log", options.log, "A file to append `step training validation` losses to");
  app.add_flag("--int8", options.int8, "Send weights and gradients as int8, for a slow link");
  auto* save = app.add_option("--save", options.save, "The folder for the checkpoint");
  app.add_option("--save-every", options.save_every, "Steps between saves")
      ->check(positive)
      ->needs(save);
  auto* resume = app.add_option("--resume", options.resume, "A checkpoint to carry on from");
  app.add_option("--sample", options.sample, "Bytes to generate at the end")->check(count);
  app.add_option("--prompt", options.prompt, "How the sample starts")->default_str("a new line");
  app.add_option("--temperature", options.temperature, "Lower is more cautious")->check(factor);

  const auto add_to_recipe = [&](const char* name, auto& value, const char* help) {
    return app.add_option(name, value, help)->group("A new run's recipe")->excludes(resume);
  };
  Recipe& recipe = options.recipe;
  add_to_recipe("--layers", recipe.model.layers, "Transformer blocks")->check(positive);
  add_to_recipe("--width", recipe.model.width, "Channels")->check(positive);
  add_to_recipe("--heads", recipe.model.heads, "Attention heads")->check(positive);
  add_to_recipe("--context", recipe.model.context, "Bytes that the model sees")->check(positive);
  add_to_recipe("--batch", recipe.batch, "Windows a step, over all ranks")->check(positive);
  add_to_recipe("--lr", recipe.learning_rate, "The peak learning rate")->check(factor);
  add_to_recipe("--seed", recipe.seed, "For the weights and the batches")->check(count);

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    TORCH_CHECK(false, error.what(), "; see --help");
  }
  TORCH_CHECK(recipe.model.width % recipe.model.heads == 0, "--width ", recipe.model.width,
              " must be a multiple of --heads ", recipe.model.heads);
  TORCH_CHECK(!options.prompt.empty(), "--prompt needs at least one byte");
  return options;
}

}  // namespace gpt
