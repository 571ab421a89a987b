#pragma once

// Writing the text of an Error, and throwing it.

#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/error.h"

namespace shardkit {

/// A failure that says nothing against a file, which may well be intact: the system refused an
/// operation, or this release does not support what the file holds.
class InconclusiveError : public Error {
 public:
  using Error::Error;
};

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

template <typename... Parts>
[[noreturn]] void fail_inconclusive(const Parts&... parts) {
  throw InconclusiveError(concat(parts...));
}

/// Throws `what` followed by the system's reason for the current `errno`.
[[noreturn]] void fail_errno(std::string_view what);

/// `text` in double quotes, with control characters escaped so that it cannot steer a terminal.
std::string quote(std::string_view text);

/// "rank 2", "ranks 0, 3", or the first few of a long list.
std::string name_ranks(const std::vector<int>& ranks);

/// Runs `work`, and begins the message of any Error with `subject()`. One that is inconclusive
/// stays so.
template <typename Subject, typename Work>
auto blaming(const Subject& subject, const Work& work) {
  try {
    return work();
  } catch (const InconclusiveError& error) {
    fail_inconclusive(subject(), ": ", error.what());
  } catch (const Error& error) {
    fail(subject(), ": ", error.what());
  }
}

/// `blaming` for work on one file.
template <typename Work>
auto in_file(const std::string& path, const Work& work) {
  return blaming([&] { return quote(path); }, work);
}

/// Runs `read`, which involves no other rank, and returns why its files are damaged: missing, cut
/// short, malformed or at odds with a checksum. Empty if they are not. Other failures are thrown.
template <typename Read>
std::string find_damage(const Read& read) {
  try {
    read();
    return {};
  } catch (const InconclusiveError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace shardkit
