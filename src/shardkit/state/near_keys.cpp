#include "shardkit/state/near_keys.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "shardkit/base/fail.h"
#include "shardkit/store/rename.h"

namespace shardkit::state {
namespace {

size_t common_ending(const std::string& a, const std::string& b) {
  return std::ranges::mismatch(std::views::reverse(a), std::views::reverse(b)).in1 - a.rbegin();
}

/// How many characters the two share at their ends.
size_t likeness(const std::string& a, const std::string& b) {
  const auto beginning = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  return std::min({beginning + common_ending(a, b), a.size(), b.size()});
}

}  // namespace

std::string suggest_key(const std::string& wanted, const std::vector<std::string>& missing,
                        const std::vector<std::string>& saved) {
  const auto nearest = std::ranges::max_element(saved, {}, [&](const std::string& key) {
    return std::pair(likeness(wanted, key), -std::ssize(key));
  });
  if (nearest == saved.end() ||
      4 * likeness(wanted, *nearest) < 3 * std::min(wanted.size(), nearest->size())) {
    return "";
  }
  std::string hint = concat("; it has ", quote(*nearest));

  // The parts before the longest ending that is whole words in both.
  const std::string dotted = "." + wanted;
  const size_t dot = dotted.find('.', dotted.size() - common_ending(dotted, "." + *nearest));
  if (dot == std::string::npos) return hint;
  const size_t ending = dotted.size() - dot - 1;
  const std::string from = nearest->substr(0, nearest->size() - ending);
  const std::string to = wanted.substr(0, dot);
  const store::Rename rename = store::rename_by_prefix({{from, to}});
  const std::unordered_set<std::string> lacking(missing.begin(), missing.end());
  const auto found = std::ranges::count_if(
      saved, [&](const std::string& key) { return lacking.contains(rename(key).value_or("")); });
  if (found < 2) return hint;
  return concat(hint, ", and rename={", quote(from), ": ", quote(to), "} would find ", found,
                " of the missing keys");
}

}  // namespace shardkit::state
