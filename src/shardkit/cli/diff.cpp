#include <map>

#include "shardkit/base/checked.h"
#include "shardkit/base/progress_bar.h"
#include "shardkit/cli/commands.h"
#include "shardkit/cli/output.h"
#include "shardkit/cli/tensor_distance.h"
#include "shardkit/format/elements.h"
#include "shardkit/format/unreadable.h"

namespace shardkit::cli {
namespace {

/// One of the two checkpoints, cut down to the selection.
struct Side {
  Side(const std::string& path, const store::Selection& selection)
      : source(store::open(path)), selected(store::select(source->tree(), selection)) {
    source->require_sure_shapes();
    // Two objects of which only the class is known would pass for equal.
    in_file(path, [&] { format::refuse_unreadable(selected.tree); });
    if (!selection.include.empty()) return;
    for (const std::string& companion : source->companions()) {
      print_notice(concat("diff: ", quote(companion), " is compared only if it is named itself"));
    }
  }

  /// Null for a plain value.
  [[nodiscard]] const store::TensorInfo* tensor(const format::Value& value) const {
    return value.is(format::Value::Kind::kTensor) ? &source->tensors()[value.tensor_index()]
                                                  : nullptr;
  }

  /// None for an entry that this side lacks.
  [[nodiscard]] format::Value describe(const format::Value* value) const {
    if (value == nullptr) return {};
    const store::TensorInfo* info = tensor(*value);
    if (info == nullptr) return to_string(*value, 60);
    return concat(dtype_name(info->dtype), " ", layout::to_string(info->shape));
  }

  std::unique_ptr<store::Source> source;
  store::Selected selected;
};

/// The entries of one key.
struct Match {
  std::string key;
  const format::Value* first = nullptr;
  const format::Value* second = nullptr;
  std::string_view difference;  ///< Empty if they are the same.
  std::optional<Distance> distance;
};

std::vector<Match> match_entries(const Side& first, const Side& second) {
  std::vector<Match> matches;
  // Entries that share a key pair up in their order.
  std::multimap<std::string, size_t> waiting;
  for (const store::Entry& entry : store::list_entries(first.selected.tree)) {
    waiting.emplace(entry.key, matches.size());
    matches.push_back({.key = entry.key, .first = entry.value});
  }
  for (const store::Entry& entry : store::list_entries(second.selected.tree)) {
    const auto found = waiting.lower_bound(entry.key);
    if (found == waiting.end() || found->first != entry.key) {
      matches.push_back({.key = entry.key, .second = entry.value});
    } else {
      matches[found->second].second = entry.value;
      waiting.erase(found);
    }
  }
  return matches;
}

/// The difference that shows without reading a tensor, or "elements" if they have to be read.
std::string_view outward_difference(const Match& match, const Side& first, const Side& second) {
  if (match.second == nullptr) return "only_first";
  if (match.first == nullptr) return "only_second";
  const store::TensorInfo* a = first.tensor(*match.first);
  const store::TensorInfo* b = second.tensor(*match.second);
  if (a == nullptr || b == nullptr) return *match.first == *match.second ? "" : "value";
  if (a->shape != b->shape) return "shape";
  const bool comparable =
      is_complex(a->dtype) == is_complex(b->dtype) &&
      format::numbers_per_element(a->dtype) == format::numbers_per_element(b->dtype);
  return comparable ? "elements" : "dtype";
}

void find_differences(std::vector<Match>& matches, const Side& first, const Side& second,
                      const DiffOptions& options) {
  int64_t total = 0;
  for (Match& match : matches) {
    match.difference = outward_difference(match, first, second);
    if (match.difference == "elements")
      total = checked_add(total, first.tensor(*match.first)->bytes());
  }
  ProgressBar bar("diff");
  int64_t done = 0;
  TensorComparer comparer(*first.source, *second.source, [&](int64_t bytes) {
    done += bytes;
    bar.update_bytes(done, total);
  });
  for (Match& match : matches) {
    if (match.difference != "elements") continue;
    match.distance = comparer.measure(match.first->tensor_index(), match.second->tensor_index());
    if (!options.ignore_dtypes &&
        first.tensor(*match.first)->dtype != second.tensor(*match.second)->dtype) {
      match.difference = "dtype";
    } else if (match.distance->largest <= options.tolerance) {
      match.difference = "";
    }
  }
}

std::string difference_text(const Match& match, const Side& first, const Side& second) {
  if (match.second == nullptr) return concat("only in ", first.source->path());
  if (match.first == nullptr) return concat("only in ", second.source->path());
  std::string text;
  if (match.difference != "elements") {
    text = concat(first.describe(match.first).as_string(), " vs ",
                  second.describe(match.second).as_string(), match.distance ? "; " : "");
  }
  if (!match.distance) return text;
  return concat(
      text, "largest difference ", match.distance->largest, "; ", match.distance->elements, " of ",
      count_text(layout::numel(first.tensor(*match.first)->shape), "element"), " changed");
}

format::Value difference_json(const Match& match, const Side& first, const Side& second) {
  return json_object(
      {{"name", match.key},
       {"kind", match.difference},
       {"first", first.describe(match.first)},
       {"second", second.describe(match.second)},
       {"largest_difference", match.distance ? match.distance->largest : format::Value()},
       {"changed_elements", match.distance ? match.distance->elements : format::Value()}});
}

}  // namespace

int diff(const std::string& first, const std::string& second, const DiffOptions& options,
         bool json) {
  const Side a(first, options.selection);
  const Side b(second, options.selection);
  for (const std::string& pattern : a.selected.unmatched) {
    if (b.selected.unmatched.contains(pattern))
      fail(quote(pattern), " matches no key in either checkpoint");
  }
  std::vector<Match> matches = match_entries(a, b);
  const int64_t compared = std::ssize(matches);
  if (compared == 0 && !store::list_entries(a.source->tree()).empty())
    fail("the selection leaves nothing to compare");
  find_differences(matches, a, b, options);
  double largest = 0;
  for (const Match& match : matches)
    largest = std::max(largest, match.distance.value_or(Distance()).largest);
  std::erase_if(matches, [](const Match& match) { return match.difference.empty(); });

  if (json) {
    format::List differences;
    for (const Match& match : matches) differences.push_back(difference_json(match, a, b));
    print_json(json_object({{"same", matches.empty()},
                            {"entries", compared},
                            {"largest_difference", largest},
                            {"differences", format::Value::list(std::move(differences))}}));
  } else {
    std::vector<std::vector<std::string>> rows;
    rows.reserve(matches.size());
    for (const Match& match : matches) rows.push_back({match.key, difference_text(match, a, b)});
    print_table(rows);
    print_line(concat(matches.empty() ? "same: " : "different: ", matches.size(), " of ", compared,
                      " entries differ",
                      largest > 0 ? concat("; largest difference ", largest) : ""));
  }
  return matches.empty() ? 0 : kExitFinding;
}

}  // namespace shardkit::cli
