#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/cli/run.h"

namespace shardkit::cli {
namespace {

constexpr int kExitTrouble = 2;

/// How many words of the command line are ours. After `run`'s PROGRAM, even `--` and `--help`
/// belong to the program, so the parser must not see them.
size_t count_own_words(std::span<char*> words) {
  if (words.size() < 2 || std::string_view(words[1]) != "run") return words.size();
  for (size_t i = 2; i < words.size(); ++i) {
    const std::string_view word = words[i];
    if (word == "-n" || word == "--ranks") {
      ++i;
    } else if (word == "--") {
      return std::min(i + 2, words.size());
    } else if (!word.starts_with('-')) {
      return i + 1;
    }
  }
  return words.size();
}

int dispatch(std::span<char*> words) {
  CLI::App app("Starts sharded training jobs and works on their checkpoints.", "shardkit");
  app.set_version_flag("--version", "shardkit " SHARDKIT_VERSION);
  app.require_subcommand(1);

  int ranks = 0;
  std::string program;
  CLI::App* run_command = app.add_subcommand("run", "Start the ranks of a job on this host");
  run_command->add_option("-n,--ranks", ranks, "How many ranks to start")
      ->required()
      ->check(CLI::Range(1, 4096));
  run_command->add_option("PROGRAM", program, "What each rank runs, followed by its arguments")
      ->required();

  const size_t own = count_own_words(words);
  try {
    app.parse(static_cast<int>(own), words.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitTrouble;
  }
  const auto command = words.subspan(own - 1);
  return run(ranks, {command.begin(), command.end()});
}

}  // namespace
}  // namespace shardkit::cli

int main(int argc, char** argv) {
  try {
    return shardkit::cli::dispatch({argv, static_cast<size_t>(argc)});
  } catch (const std::exception& error) {
    std::cerr << "shardkit: " << error.what() << '\n';
    return shardkit::cli::kExitTrouble;
  }
}
