#include "shardkit/format/unreadable.h"

#include <algorithm>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_tags.h"

namespace shardkit::format {
namespace {

std::string explain_placeholder(const Value& placeholder, const std::string& path) {
  const std::string subject = path.empty() ? "the whole state" : quote(path);
  // A manifest of ours may carry any value under any tag.
  const std::string text = placeholder.inner().is(Value::Kind::kString)
                               ? placeholder.inner().as_string()
                               : to_string(placeholder.inner());
  if (placeholder.tag() == tags::kUnsupported) return concat(subject, ": ", text);
  return concat(subject, " is pickled with ", quote(text), ", which shardkit does not know");
}

void collect_unreadable(const Value& node, const std::string& path, std::vector<Unreadable>& out) {
  const auto visit = [&](const Value& key, const Value& child) {
    if (child.kind() >= Value::Kind::kList) collect_unreadable(child, child_path(path, key), out);
  };
  if (is_unreadable(node)) {
    out.push_back({path, explain_placeholder(node, path)});
  } else if (node.has_items()) {
    int64_t position = 0;
    for (const Value& item : node.items()) visit(position++, item);
  } else if (node.is(Value::Kind::kDict)) {
    for (const auto& [key, value] : node.as_dict()) {
      collect_unreadable(key, path, out);
      visit(key, value);
    }
  } else if (node.is(Value::Kind::kPerRank)) {
    for (const auto& [rank, value] : node.by_rank()) collect_unreadable(value, path, out);
  } else if (node.is(Value::Kind::kTagged)) {
    collect_unreadable(node.inner(), path, out);
  }
}

}  // namespace

bool is_unreadable(const Value& value) {
  return value.is(Value::Kind::kTagged) &&
         (value.tag() == tags::kUnknownClass || value.tag() == tags::kUnsupported);
}

std::vector<Unreadable> find_unreadable(const Value& tree) {
  std::vector<Unreadable> found;
  collect_unreadable(tree, "", found);
  return found;
}

void refuse_unreadable(const Value& tree) {
  constexpr size_t kShown = 5;
  const std::vector<Unreadable> found = find_unreadable(tree);
  if (found.empty()) return;
  std::string text;
  for (size_t i = 0; i < std::min(found.size(), kShown); ++i) text += found[i].reason + "; ";
  if (found.size() > kShown) text += concat(found.size() - kShown, " more cannot be read; ");
  fail_inconclusive(text, "pickles are read as data, and nothing was run. Choose the other ",
                    "entries with --include KEY or --exclude KEY");
}

}  // namespace shardkit::format
