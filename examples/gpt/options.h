#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "model.h"

namespace gpt {

/// What defines a run. A checkpoint holds it, so a resume carries on the same run.
struct Recipe {
  Config model;
  int64_t batch = 24;  ///< Over all ranks.
  double learning_rate = 4e-3;
  int64_t seed = 0;
};

struct Options {
  std::string text;
  Recipe recipe;
  int64_t steps = 1000;
  int64_t report_every = 50;
  int64_t save_every = 200;
  bool int8 = false;
  std::string save;
  std::string resume;
  std::string log;
  std::string prompt = "\n";
  int64_t sample = 300;
  double temperature = 0.8;
};

/// Returns nothing once it has printed the help. Throws on wrong usage.
std::optional<Options> parse_options(int argc, char** argv);

}  // namespace gpt
