#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit {

/// Every failure that shardkit reports. The text names the operation, the thing at fault, what was
/// expected and found, and the remedy where there is one.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Joins anything that can be streamed.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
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

}  // namespace shardkit
