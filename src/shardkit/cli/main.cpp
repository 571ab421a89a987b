// Reads the command line.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <exception>
#include <iostream>
#include <map>
#include <span>
#include <sstream>

#include "shardkit/cli/commands.h"
#include "shardkit/cli/output.h"

namespace shardkit::cli {
namespace {

/// How many words of the command line are ours. After `run`'s PROGRAM, even `--` and `--help`
/// belong to the program, so the parser must not see them.
size_t count_own_words(std::span<char*> words) {
  if (words.size() < 2 || std::string_view(words[1]) != "run") return words.size();
  for (size_t i = 2; i < words.size(); ++i) {
    const std::string_view word = words[i];
    if (word == "-n" || word == "--ranks" || word == "--max-restarts") {
      ++i;
    } else if (word == "--") {
      return std::min(i + 2, words.size());
    } else if (!word.starts_with('-')) {
      return i + 1;
    }
  }
  return words.size();
}

/// For a command line that the parser has refused.
bool asks_for_json(std::span<char*> words) {
  return std::ranges::any_of(words, [](std::string_view word) { return word == "--json"; });
}

/// "5GB" is 5,000,000,000 bytes, as on the Hugging Face hub, and "5GiB" is 5 << 30.
int64_t parse_size(const std::string& text) {
  const std::map<std::string, double> units = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  std::string unit;
  for (; *end != '\0'; ++end) {
    if (*end != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(*end)));
  }
  const double bytes = units.contains(unit) ? number * units.at(unit) : 0;
  if (bytes >= 1 && bytes < 0x1p62) return std::llround(bytes);
  fail(quote(text), " is not a size such as 5GB, 512MiB or 1000000");
}

struct Arguments {
  std::string first;
  std::string second;
  bool json = false;
  int max_restarts = 0;
  int ranks = 0;
  store::Selection selection;
  double tolerance = 0;
  bool ignore_dtypes = false;
  std::optional<std::string> format;
  std::optional<std::string> dtype;
  std::optional<std::string> max_file_size;
};

void define_selection(CLI::App& command, store::Selection& selection) {
  command
      .add_option("--include", selection.include,
                  "Only the keys that match this glob, or lie below a match; repeatable")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  command
      .add_option("--exclude", selection.exclude, "Not the keys that match this one; repeatable")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  command
      .add_option("--strip-prefix", selection.strip_prefix, "Then take this from the front of keys")
      ->type_name("PREFIX");
}

void define_commands(CLI::App& app, Arguments& to) {
  CLI::App* run = app.add_subcommand("run", "Start the ranks of a job on this host");
  run->add_option("-n,--ranks", to.ranks, "How many ranks to start")
      ->required()
      ->check(CLI::Range(1, 4096));
  run->add_option("--max-restarts", to.max_restarts,
                  "How often to start all ranks again after a failure")
      ->check(CLI::Range(0, INT32_MAX - 1));
  run->add_option("PROGRAM", to.first, "What each rank runs, followed by its arguments")
      ->required();
  run->footer("Exits as the first rank to fail did.");

  CLI::App* inspect = app.add_subcommand("inspect", "List what a checkpoint holds");
  inspect->add_option("PATH", to.first, "A checkpoint")->required();
  inspect->footer("Reads no tensor data; `verify` does.");

  CLI::App* verify = app.add_subcommand("verify", "Read a whole checkpoint and check it");
  verify->add_option("PATH", to.first, "A checkpoint")->required();
  verify->footer(
      "Exits with 0 if it is sound, with 1 if it is damaged, and with 2 if it cannot tell.");

  CLI::App* diff = app.add_subcommand("diff", "Compare two checkpoints, entry by entry");
  diff->add_option("FIRST", to.first, "A checkpoint")->required();
  diff->add_option("SECOND", to.second, "Another, in any format")->required();
  diff->add_option("--tolerance", to.tolerance, "Accept absolute differences up to this");
  diff->add_flag("--ignore-dtypes", to.ignore_dtypes, "Compare tensors by their values alone");
  define_selection(*diff, to.selection);
  diff->footer("Exits with 0 if they are the same, and with 1 if they differ.");

  CLI::App* convert = app.add_subcommand("convert", "Copy a checkpoint into another format");
  convert->add_option("SOURCE", to.first, "A checkpoint")->required();
  convert->add_option("DESTINATION", to.second, "A new file, or a folder with no checkpoint in it")
      ->required();
  convert
      ->add_option("--format", to.format,
                   "shardkit, dcp, safetensors or torch. By default shardkit,\n"
                   "unless DESTINATION ends in .safetensors, .pt, .pth or .bin")
      ->type_name("FORMAT");
  convert
      ->add_option("--dtype", to.dtype,
                   "Make floating-point tensors float16, bfloat16, float32 or float64")
      ->type_name("DTYPE");
  convert->add_option("--max-file-size", to.max_file_size, "For a folder's files; 5GB by default")
      ->type_name("SIZE");
  define_selection(*convert, to.selection);
  convert->footer(
      "Example: the model alone, for from_pretrained\n"
      "  shardkit convert run/latest export --format safetensors --include model --strip-prefix "
      "model");

  for (CLI::App* command : {inspect, verify, diff, convert}) {
    command->add_flag("--json", to.json, "Print one JSON object");
  }
  // Last, or the commands would inherit it.
  app.footer(
      "A checkpoint is shardkit's own, a DCP folder, a safetensors file or folder, or a\n"
      "torch.save file. A command that cannot do its job exits with 2.");
}

store::ConvertOptions convert_options(const Arguments& given) {
  store::ConvertOptions options{.selection = given.selection};
  if (given.format) options.format = store::format_from_name(*given.format);
  if (given.max_file_size) options.max_file_bytes = parse_size(*given.max_file_size);
  if (given.dtype) {
    options.dtype = dtype_from_name(*given.dtype);
    if (!options.dtype) {
      fail("there is no dtype ", quote(*given.dtype),
           "; choose float16, bfloat16, float32 or float64");
    }
  }
  return options;
}

int work_on_checkpoints(std::string_view command, const Arguments& given) {
  if (command == "inspect") return inspect(given.first, given.json);
  if (command == "verify") return verify(given.first, given.json);
  if (command == "convert")
    return convert(given.first, given.second, convert_options(given), given.json);
  if (given.tolerance < 0 || std::isnan(given.tolerance)) {
    fail("the tolerance must be 0 or more, but is ", given.tolerance);
  }
  return diff(given.first, given.second, {given.selection, given.tolerance, given.ignore_dtypes},
              given.json);
}

int dispatch(std::span<char*> words) {
  CLI::App app("Starts sharded training jobs and works on their checkpoints.", "shardkit");
  app.set_version_flag("--version", "shardkit " SHARDKIT_VERSION);
  app.require_subcommand(0, 1);
  Arguments given;
  define_commands(app, given);

  const size_t own = count_own_words(words);
  try {
    app.parse(static_cast<int>(own), words.data());
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) == 0) return 0;
    if (asks_for_json(words.first(own))) print_json(json_object({{"error", error.what()}}));
    return kExitTrouble;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kExitTrouble;
  }
  const std::string command = app.get_subcommands().front()->get_name();
  try {
    if (command == "run")
      return run(given.ranks, given.max_restarts, {words.begin() + own - 1, words.end()});
    const int status = work_on_checkpoints(command, given);
    if (!std::cout.flush()) fail_errno("cannot write the output");
    return status;
  } catch (const std::exception& error) {
    if (given.json) print_json(json_object({{"error", error.what()}}));
    print_notice(concat(command, ": ", error.what()));
    return kExitTrouble;
  }
}

}  // namespace
}  // namespace shardkit::cli

int main(int argc, char** argv) {
  return shardkit::cli::dispatch({argv, static_cast<size_t>(argc)});
}
