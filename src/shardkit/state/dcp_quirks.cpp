#include "shardkit/state/dcp_quirks.h"

#include <algorithm>

#include "shardkit/format/tree.h"

namespace shardkit::state {

using format::Value;

Value as_dcp_key(const Value& key) {
  return format::child_path("", key);
}

bool DcpQuirks::drops(const Value& value) const {
  const auto dropped = [&](const Value& inner) { return drops(inner); };
  if (!is_dcp_) return false;
  if (value.is(Value::Kind::kList))
    return !value.items().empty() && std::ranges::all_of(value.items(), dropped);
  return value.is(Value::Kind::kDict) &&
         std::ranges::all_of(value.as_dict(), dropped, &format::Dict::Entry::value);
}

std::vector<DcpQuirks::Entry> DcpQuirks::entries(const format::Dict& wanted,
                                                 const format::Dict& saved) const {
  std::vector<Entry> entries;
  for (const auto& [key, value] : saved) entries.emplace_back(&key, &value);
  if (!is_dcp_) return entries;
  format::Dict positions;
  for (const auto& [key, value] : saved) positions.set(key, std::ssize(positions));
  for (const auto& [key, value] : wanted) {
    if (positions.find(key) != nullptr) continue;
    if (const Value* position = positions.find(as_dcp_key(key))) {
      entries[position->as_int()].first = &key;
    } else if (drops(value)) {
      entries.emplace_back(&key, &value);
    }
  }
  return entries;
}

std::vector<const Value*> DcpQuirks::items(const format::List& wanted,
                                           const format::List& saved) const {
  std::vector<const Value*> items;
  for (size_t at = 0;; ++at) {
    const bool is_gap = at >= saved.size() || saved[at].is(Value::Kind::kNone);
    const bool was_dropped = is_gap && at < wanted.size() && drops(wanted[at]);
    if (!was_dropped && at >= saved.size()) return items;
    items.push_back(was_dropped ? &wanted[at] : &saved[at]);
  }
}

}  // namespace shardkit::state
