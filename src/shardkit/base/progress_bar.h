#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace shardkit {

/// Draws on standard error if that is a terminal, and erases itself when it is destroyed.
class ProgressBar {
 public:
  /// Work that ends within `delay` shows nothing.
  explicit ProgressBar(std::string_view label, std::chrono::milliseconds delay = {});
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { erase(); }

  /// `detail` follows the percentage.
  void update(int64_t done, int64_t total, std::string_view detail);
  void update_bytes(int64_t done, int64_t total);
  /// Makes room for other output, until the next update.
  void erase();

 private:
  using Clock = std::chrono::steady_clock;

  std::string_view label_;
  bool enabled_;
  bool drawn_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point next_draw_;
};

/// "1.5 MiB".
std::string size_text(int64_t bytes);

}  // namespace shardkit
