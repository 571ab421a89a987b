#include <algorithm>
#include <set>
#include <utility>

#include "shardkit/format/dcp_metadata.h"
#include "shardkit/format/pickle_writer.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_tags.h"
#include "shardkit/store/foreign/staged_files.h"
#include "shardkit/store/foreign/tensor_stream.h"
#include "shardkit/store/foreign/writers.h"

namespace shardkit::store::foreign {
namespace {

/// Flattens a tree exactly as DCP flattens the state that it is asked to load, so that keys match.
class DcpFlattener {
 public:
  struct Leaf {
    format::DcpEntry entry;
    const format::Value* value;
  };

  explicit DcpFlattener(const format::Value& tree) {
    if (mapping_of(tree) == nullptr) {
      fail("DCP holds a mapping, but the state is ", to_string(tree), "; choose another format");
    }
    visit(tree);
  }

  std::vector<Leaf> leaves;
  std::vector<std::string> empty_mappings;

 private:
  using Kind = format::Value::Kind;

  static const format::Dict* mapping_of(const format::Value& value) {
    if (value.is(Kind::kTagged) && value.tag() == format::tags::kCounter)
      return mapping_of(value.inner());
    if (value.is(Kind::kPerRank)) return &value.by_rank();
    return value.is(Kind::kDict) ? &value.as_dict() : nullptr;
  }

  /// DCP enters a list only for a tensor or a mapping in it, and never enters a tuple.
  static bool is_entered_list(const format::Value& value) {
    return value.is(Kind::kList) &&
           std::ranges::any_of(value.items(), [](const format::Value& item) {
             return item.is(Kind::kTensor) || mapping_of(item) != nullptr || is_entered_list(item);
           });
  }

  /// DCP looks an entry up by `str(key)`, so any other text would hide it.
  [[nodiscard]] std::string key_text(const format::Value& key) const {
    std::optional<std::string> text = format::python_str(key);
    if (!text) {
      fail("the key ", to_string(key), path_.empty() ? "" : " in " + quote(format::dcp_key(path_)),
           " cannot be written as DCP names it; exclude it, or choose another format");
    }
    return std::move(*text);
  }

  void visit(const format::Value& value) {
    const auto descend = [&](format::Value part, const format::Value& child) {
      path_.push_back(std::move(part));
      visit(child);
      path_.pop_back();
    };
    if (const format::Dict* mapping = mapping_of(value)) {
      if (mapping->empty() && !path_.empty()) empty_mappings.push_back(format::dcp_key(path_));
      for (const auto& [key, child] : *mapping) {
        descend(value.is(Kind::kPerRank) ? format::rank_key(key) : key_text(key), child);
      }
    } else if (is_entered_list(value)) {
      int64_t position = 0;
      for (const format::Value& item : value.items()) descend(position++, item);
    } else {
      std::string key = format::dcp_key(path_);
      if (!keys_.insert(key).second) {
        fail("two entries have the key ", quote(key), " once flattened, which DCP cannot hold");
      }
      // A value with no pickled form should stop us now, and not after an hour of copying.
      format::PickleWriter().value(value, [](size_t /*tensor*/) {}, key);
      leaves.push_back({{.key = std::move(key), .path = path_}, &value});
    }
  }

  format::List path_;
  std::set<std::string> keys_;
};

}  // namespace

std::vector<std::string> write_dcp(const std::string& folder, Source& source,
                                   const CopyOptions& options) {
  // A rank that wants any part of a chunk makes DCP load all of it.
  constexpr int64_t kMaxChunkBytes = int64_t{64} << 20;
  constexpr int64_t kArchiveOverhead = 2048;
  const int64_t chunk_bytes =
      std::clamp<int64_t>(options.max_file_bytes - kArchiveOverhead, 4096, kMaxChunkBytes);

  DcpFlattener flat(source.tree());
  StagedFiles out(folder, *options.files);
  TensorStream stream(source, options.progress);
  const format::ZipWriter::Sink sink = [&](std::string_view bytes) { out.append(bytes); };
  std::string file;
  int file_count = 0;
  const auto write_item = [&](layout::Box box, int64_t bytes, const auto& write) {
    if (file.empty() || out.size() + bytes + kArchiveOverhead > options.max_file_bytes) {
      file = concat("__0_", file_count++, ".distcp");
      out.begin(file);
    }
    const int64_t offset = out.size();
    write();
    return format::DcpItem{std::move(box), file, offset, out.size() - offset};
  };

  std::vector<format::DcpEntry> entries;
  for (DcpFlattener::Leaf& leaf : flat.leaves) {
    format::DcpEntry& entry = entries.emplace_back(std::move(leaf.entry));
    if (!leaf.value->is(format::Value::Kind::kTensor)) {
      entry.items.push_back(
          write_item({}, 0, [&] { stream.archive(*leaf.value, entry.key, sink); }));
      continue;
    }
    const size_t index = leaf.value->tensor_index();
    const TensorInfo& tensor = source.tensors()[index];
    entry.dtype = tensor.dtype;
    entry.shape = tensor.shape;
    const int64_t element_size = dtype_size(tensor.dtype);
    const layout::Box whole = layout::Box::whole(tensor.shape);
    for (const layout::Box& box :
         whole.empty() ? std::vector{whole}
                       : layout::split_into_slabs(whole, chunk_bytes / element_size)) {
      entry.items.push_back(
          write_item(box, box.numel() * element_size, [&] { stream.archive(index, box, sink); }));
    }
  }
  out.begin(".metadata");
  out.append(format::encode_dcp_metadata(entries));
  out.commit();
  return std::move(flat.empty_mappings);
}

}  // namespace shardkit::store::foreign
