#include "shardkit/base/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>

#include "shardkit/base/fail.h"

namespace shardkit {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

bool terminal_can_redraw() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string_view label, std::chrono::milliseconds delay)
    : label_(label), enabled_(terminal_can_redraw()), next_draw_(started_ + delay) {}

void ProgressBar::erase() {
  if (drawn_) std::cerr << kEraseLine;
  drawn_ = false;
}

void ProgressBar::update(int64_t done, int64_t total, std::string_view detail) {
  constexpr size_t kCells = 20;
  if (!enabled_ || total <= 0) return;
  const Clock::time_point now = Clock::now();
  if (now < next_draw_) return;
  next_draw_ = now + std::chrono::milliseconds(100);

  const double share = std::clamp(static_cast<double>(done) / static_cast<double>(total), 0.0, 1.0);
  const auto filled = static_cast<size_t>(share * kCells);
  std::string line =
      concat(label_, " [", std::string(filled, '#'), std::string(kCells - filled, '-'), "] ",
             static_cast<int>(share * 100), "%  ", detail);
  const double seconds = std::chrono::duration<double>(now - started_).count();
  if (seconds > 1 && done > 0) {
    line +=
        concat("  ", std::fixed, std::setprecision(0), seconds * (1 - share) / share, " s left");
  }
  // A line that wraps could not be erased.
  std::cerr << concat(kEraseLine, line.substr(0, terminal_columns() - 1));
  drawn_ = true;
}

void ProgressBar::update_bytes(int64_t done, int64_t total) {
  if (enabled_ && Clock::now() >= next_draw_)
    update(done, total, size_text(done) + " of " + size_text(total));
}

std::string size_text(int64_t bytes) {
  constexpr std::array<std::string_view, 7> kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  int unit = 0;
  while (bytes >> (10 * unit) >= 1024) ++unit;
  const double size = std::ldexp(static_cast<double>(bytes), -10 * unit);
  return concat(std::fixed, std::setprecision(unit == 0 ? 0 : 1), size, " ", kUnits.at(unit));
}

}  // namespace shardkit
