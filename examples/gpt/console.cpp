#include "console.h"

#include <c10/util/Exception.h>
#include <c10/util/error.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <cmath>
#include <cstdio>
#include <cwchar>
#include <cwctype>
#include <iomanip>
#include <iostream>

namespace gpt {
namespace {

std::string printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    std::mbstate_t state{};
    wchar_t character = 0;
    size_t length = std::mbrtowc(&character, bytes.data(), bytes.size(), &state);
    if (length <= bytes.size() &&
        (std::iswprint(character) != 0 || character == '\n' || character == '\t')) {
      text += bytes.substr(0, length);
    } else {
      length = 1;
      text += c10::str("\\x", std::hex, std::setfill('0'), std::setw(2), bytes[0] & 0xff);
    }
    bytes.remove_prefix(length);
  }
  return text;
}

}  // namespace

Console::Console(int rank, const std::string& log_path)
    : speaks_(rank == 0), has_bar_(speaks_ && isatty(STDERR_FILENO) != 0) {
  std::setlocale(LC_CTYPE, "");
  if (!speaks_ || log_path.empty()) return;
  log_.open(log_path, std::ios::app);
  TORCH_CHECK(log_, "cannot write the log ", std::quoted(log_path), ": ",
              c10::utils::str_error(errno));
  log_.precision(9);
}

void Console::print(std::string_view line) {
  if (!speaks_) return;
  erase_bar();
  std::cout << printable(line) << '\n' << std::flush;
}

void Console::print_losses(int64_t step, std::optional<double> training, double validation) {
  const auto rounded = [](double loss) { return c10::str(std::fixed, std::setprecision(4), loss); };
  print(c10::str("step ", std::setw(5), step, "   training loss ",
                 training ? rounded(*training) : "     -", "   validation loss ",
                 rounded(validation)));
  if (log_.is_open())
    log_ << step << ' ' << training.value_or(NAN) << ' ' << validation << '\n' << std::flush;
}

void Console::show_progress(int64_t done, int64_t total, double loss) {
  constexpr int64_t kWidth = 24;
  const auto now = Clock::now();
  if (!has_bar_ || now < next_draw_) return;
  next_draw_ = now + std::chrono::milliseconds(100);
  const double pace =
      std::chrono::duration<double>(now - started_).count() / static_cast<double>(done);
  std::string bar(kWidth * done / total, '#');
  bar.resize(kWidth, '.');
  std::cerr << c10::str("\r[", bar, "] ", done, "/", total, "  loss ", std::fixed,
                        std::setprecision(3), loss, "  ",
                        std::lround(pace * static_cast<double>(total - done)), " s left\033[K");
  bar_drawn_ = true;
}

void Console::erase_bar() {
  if (bar_drawn_) std::cerr << "\r\033[K";
  bar_drawn_ = false;
}

void print_error(std::string_view reason) {
  std::setlocale(LC_CTYPE, "");
  std::cerr << "train_gpt: " + printable(reason) + "\n";
}

}  // namespace gpt
