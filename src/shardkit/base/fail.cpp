#include "shardkit/base/fail.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace shardkit {

void fail_errno(std::string_view what) {
  const int code = errno;
  fail(what, ": ", std::generic_category().message(code));
}

std::string quote(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string out = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      out += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
      continue;
    }
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out + '"';
}

std::string name_ranks(const std::vector<int>& ranks) {
  const size_t shown = std::min<size_t>(ranks.size(), 16);
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < shown; ++i) out += concat(i == 0 ? "" : ", ", ranks[i]);
  if (shown < ranks.size()) out += concat(" and ", ranks.size() - shown, " more");
  return out;
}

}  // namespace shardkit
