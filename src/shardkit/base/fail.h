#pragma once

// Writing the text of an Error, and throwing it.

#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/error.h"

namespace shardkit {

/// Joins anything that can be streamed. Keys and files are made with it, so the program's locale
/// must not group a number's digits.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

/// Throws `what` followed by the system's reason for the current `errno`.
[[noreturn]] void fail_errno(std::string_view what);

/// `text` in double quotes, with control characters escaped so that it cannot steer a terminal.
std::string quote(std::string_view text);

/// "rank 2", "ranks 0, 3", or the first few of a long list.
std::string name_ranks(const std::vector<int>& ranks);

/// Runs `work`, and begins the message of any Error with `subject()`.
template <typename Subject, typename Work>
auto blaming(const Subject& subject, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(subject(), ": ", error.what());
  }
}

/// `blaming` for work on one file.
template <typename Work>
auto in_file(const std::string& path, const Work& work) {
  return blaming([&] { return quote(path); }, work);
}

}  // namespace shardkit
