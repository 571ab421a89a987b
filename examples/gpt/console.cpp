#include "console.h"

#include <c10/util/Exception.h>
#include <c10/util/error.h>

#include <cerrno>
#include <clocale>
#include <cmath>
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

Console::Console(int rank, const std::string& log_path) : speaks_(rank == 0) {
  std::setlocale(LC_CTYPE, "");
  if (!speaks_ || log_path.empty()) return;
  log_.open(log_path, std::ios::app);
  TORCH_CHECK(log_, "cannot write the log ", std::quoted(log_path), ": ",
              c10::utils::str_error(errno));
  log_.precision(9);
}

void Console::print(std::string_view line) {
  if (!speaks_) return;
  bar_.erase();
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
  if (!speaks_) return;
  bar_.update(done, total,
              c10::str(done, "/", total, "  loss ", std::fixed, std::setprecision(3), loss));
}

void print_error(std::string_view reason) {
  std::setlocale(LC_CTYPE, "");
  std::cerr << "train_gpt: " + printable(reason) + "\n";
}

}  // namespace gpt
