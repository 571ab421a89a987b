#include <csignal>

#include "shardkit/base/fail.h"
#include "shardkit/base/progress_bar.h"
#include "shardkit/cli/commands.h"
#include "shardkit/cli/output.h"

namespace shardkit::cli {
namespace {

volatile std::sig_atomic_t caught_signal = 0;

/// Turns Ctrl-C into an exception, so that the unfinished files are removed. A second one kills.
void catch_first_signal() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // As under nohup.
    action.sa_handler = [](int caught) { caught_signal = caught; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    sigaction(number, &action, nullptr);
  }
  // Past a limit on file sizes, the write should fail and say so.
  std::signal(SIGXFSZ, SIG_IGN);
}

void warn_about(const std::vector<std::string>& keys, std::string_view what) {
  constexpr size_t kShown = 5;
  if (keys.empty()) return;
  std::string text = concat("convert: warning: ", what, ":");
  for (size_t i = 0; i < std::min(keys.size(), kShown); ++i)
    text += concat(i == 0 ? " " : ", ", quote(keys[i]));
  if (keys.size() > kShown) text += concat(" and ", keys.size() - kShown, " more");
  print_notice(text);
}

}  // namespace

int convert(const std::string& source, const std::string& destination,
            store::ConvertOptions options, bool json) {
  catch_first_signal();
  store::ConvertResult result;
  try {
    ProgressBar bar("convert");
    options.progress = [&](int64_t done, int64_t total) {
      if (caught_signal != 0) fail("interrupted");
      bar.update_bytes(done, total);
    };
    result = store::convert(source, destination, options);
  } catch (const Error&) {
    // A shell stops its script only for a command that died of the signal.
    if (caught_signal != 0) std::raise(caught_signal);
    throw;
  }

  const std::string_view format = format_name(result.format);
  warn_about(result.left_out, concat("left out what ", format, " has no place for"));
  warn_about(result.overflowed, "values too large for the new dtype became infinite in");
  if (json) {
    print_json(json_object({{"path", destination},
                            {"format", format},
                            {"tensors", result.tensors},
                            {"bytes", result.bytes},
                            {"left_out", json_array(result.left_out)},
                            {"overflowed", json_array(result.overflowed)}}));
  } else {
    print_line(concat(destination, ": wrote ", count_text(result.tensors, "tensor"), " (",
                      size_text(result.bytes), ") as ", format));
  }
  return 0;
}

}  // namespace shardkit::cli
