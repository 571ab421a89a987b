#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include "shardkit/base/progress_bar.h"

namespace gpt {

/// The job's output: lines, a progress bar if standard error is a terminal, and a log of losses.
/// Only rank 0's console does anything.
class Console {
 public:
  Console(int rank, const std::string& log_path);

  /// Bytes that are not printable text in the user's locale are shown as `\xNN`, so that a sample
  /// cannot steer the terminal.
  void print(std::string_view line);
  void print_losses(int64_t step, std::optional<double> training, double validation);
  void show_progress(int64_t done, int64_t total, double loss);

 private:
  bool speaks_;
  std::ofstream log_;
  shardkit::ProgressBar bar_{"train"};
};

/// On any rank, in one write so that the ranks' lines do not mix.
void print_error(std::string_view reason);

}  // namespace gpt
