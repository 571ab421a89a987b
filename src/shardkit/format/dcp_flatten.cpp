#include "shardkit/format/dcp_flatten.h"

#include <algorithm>
#include <set>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_tags.h"

namespace shardkit::format {
namespace {

class DcpFlattener {
 public:
  DcpFlattener(const Value& tree, PickleWriter::Objects objects) : objects_(objects) {
    if (mapping_of(tree) == nullptr) {
      fail("DCP holds a mapping, but the state is ", to_string(tree), "; choose another format");
    }
    visit(tree);
  }

  FlatState flat;

 private:
  using Kind = Value::Kind;

  static const Dict* mapping_of(const Value& value) {
    if (value.is(Kind::kTagged) && value.tag() == tags::kCounter) return mapping_of(value.inner());
    if (value.is(Kind::kPerRank)) return &value.by_rank();
    return value.is(Kind::kDict) ? &value.as_dict() : nullptr;
  }

  /// DCP enters a list only for a tensor or a mapping in it, and never enters a tuple.
  static bool is_entered_list(const Value& value) {
    return value.is(Kind::kList) && std::ranges::any_of(value.items(), [](const Value& item) {
             return item.is(Kind::kTensor) || mapping_of(item) != nullptr || is_entered_list(item);
           });
  }

  /// DCP looks an entry up by `str(key)`, so any other text would hide it.
  [[nodiscard]] std::string key_text(const Value& key) const {
    std::optional<std::string> text = python_str(key);
    if (!text) {
      fail("the key ", to_string(key), path_.empty() ? "" : " in " + quote(dcp_key(path_)),
           " cannot be written as DCP names it; exclude it, or choose another format");
    }
    return std::move(*text);
  }

  void visit(const Value& value) {
    const auto descend = [&](Value part, const Value& child) {
      path_.push_back(std::move(part));
      visit(child);
      path_.pop_back();
    };
    if (const Dict* mapping = mapping_of(value)) {
      if (mapping->empty() && !path_.empty()) flat.empty_mappings.push_back(dcp_key(path_));
      for (const auto& [key, child] : *mapping) {
        descend(value.is(Kind::kPerRank) ? rank_key(key) : key_text(key), child);
      }
    } else if (is_entered_list(value)) {
      int64_t position = 0;
      for (const Value& item : value.items()) descend(position++, item);
    } else {
      std::string key = dcp_key(path_);
      if (!keys_.insert(key).second) {
        fail("two entries have the key ", quote(key), " once flattened, which DCP cannot hold");
      }
      // A value with no pickled form should stop us now, and not after an hour of copying.
      if (!value.is(Kind::kTensor))
        PickleWriter(objects_).value(value, [](size_t /*tensor*/) {}, key);
      flat.leaves.push_back({{.key = std::move(key), .path = path_}, &value});
    }
  }

  PickleWriter::Objects objects_;
  List path_;
  std::set<std::string> keys_;
};

}  // namespace

FlatState flatten_as_dcp(const Value& tree, PickleWriter::Objects objects) {
  return DcpFlattener(tree, objects).flat;
}

}  // namespace shardkit::format
