#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

namespace shardkit::cli {

/// Draws on standard error if that is a terminal, and erases itself when it is destroyed.
class ProgressBar {
 public:
  explicit ProgressBar(std::string_view label);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { erase(); }

  /// `detail` follows the percentage.
  void update(int64_t done, int64_t total, std::string_view detail);
  /// Makes room for other output, until the next update.
  void erase();

 private:
  using Clock = std::chrono::steady_clock;

  std::string_view label_;
  bool enabled_;
  bool drawn_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point next_draw_ = started_;
};

}  // namespace shardkit::cli
