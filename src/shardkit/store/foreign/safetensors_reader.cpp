#include <algorithm>

#include "shardkit/base/checked.h"
#include "shardkit/format/safetensors.h"
#include "shardkit/store/foreign/chunked_source.h"
#include "shardkit/store/foreign/lost_ranks.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store::foreign {
namespace {

/// Gathers the entries of several files into one flat mapping of tensors.
class SafetensorsGatherer {
 public:
  SafetensorsGatherer(const format::WeightMap& index, io::FileSystem& files)
      : index_(index), catalog_(files) {
    catalog_.has_checksums = false;
  }

  /// A file that is `alone` is taken for what it holds, even if that is shards of something larger.
  void add_file(const std::string& path, bool alone) {
    const size_t file = catalog_.files.add(path);
    const io::ReadableFile& handle = catalog_.files.open(file);
    in_file(path, [&] {
      const int64_t length = format::decode_safetensors_length(
          handle.read_string(0, std::min(handle.size(), format::kSafetensorsPrefix)),
          handle.size());
      const int64_t start = format::kSafetensorsPrefix + length;
      const format::SafetensorsHeader header = format::decode_safetensors_header(
          handle.read_string(format::kSafetensorsPrefix, length), handle.size() - start);
      const auto info = header.metadata.find(std::string(format::kShardingInfoKey));
      std::map<std::string, layout::Shape> shards;
      if (!alone && info != header.metadata.end())
        shards = format::decode_sharding_info(info->second);

      for (const format::SafetensorsEntry& entry : header.entries) {
        const auto listed = index_.find(entry.name);
        if (listed != index_.end() && listed->second != path) continue;
        const auto shard = shards.find(entry.name);
        if (shard != shards.end()) catalog_.shapes_are_inferred = true;
        add_entry(entry, {.file = file, .offset = start + entry.offset},
                  shard == shards.end() ? layout::Shape(entry.shape.size(), 0) : shard->second);
      }
    });
  }

  std::unique_ptr<Source> finish(const std::string& path,
                                 const std::vector<std::string>& parts) && {
    check_index_is_met(index_, state_);
    if (catalog_.shapes_are_inferred && index_.empty())
      catalog_.doubt = suspect_lost_ranks(path, parts, catalog_);
    return std::move(catalog_).finish("safetensors", path, std::move(state_));
  }

 private:
  void add_entry(const format::SafetensorsEntry& entry, Storage storage,
                 const layout::Shape& offsets) {
    if (state_.find(entry.name) == nullptr) {
      state_.set(entry.name,
                 catalog_.add_tensor(entry.dtype, layout::Shape(entry.shape.size(), 0), {}));
    }
    const size_t number = state_.at(entry.name).tensor_index();
    TensorInfo& tensor = catalog_.tensors[number];
    std::vector<Chunk>& chunks = catalog_.chunks[number];
    if (layout::numel(entry.shape) > 0 && !chunks.empty() &&
        chunks.front().box.offsets == offsets) {
      fail_inconclusive(quote(entry.name), " is also in ",
                        quote(catalog_.files.path(chunks.front().view.storage.file)),
                        "; name the one file to read");
    }
    if (entry.dtype != tensor.dtype || entry.shape.size() != tensor.shape.size() ||
        offsets.size() != tensor.shape.size()) {
      fail(quote(entry.name), " is ", dtype_name(entry.dtype), " ", layout::to_string(entry.shape),
           " at ", layout::to_string(offsets), ", which is no shard of ", dtype_name(tensor.dtype),
           " with ", tensor.shape.size(), " dimensions");
    }
    // No file says how large the whole is.
    for (size_t d = 0; d < offsets.size(); ++d) {
      tensor.shape[d] = std::max(tensor.shape[d], checked_add(offsets[d], entry.shape[d]));
    }
    const layout::Box box{offsets, entry.shape};
    if (box.empty()) return;
    storage.bytes = box.numel() * dtype_size(entry.dtype);
    chunks.push_back({box, {.storage = storage, .strides = layout::row_major_strides(box.sizes)}});
  }

  const format::WeightMap& index_;
  Catalog catalog_;
  format::Dict state_;
};

}  // namespace

std::unique_ptr<Source> open_safetensors(const std::string& path,
                                         const std::vector<std::string>& parts,
                                         const format::WeightMap& index, io::FileSystem& files) {
  SafetensorsGatherer gatherer(index, files);
  for (const std::string& part : parts) gatherer.add_file(part, part == path);
  return std::move(gatherer).finish(path, parts);
}

}  // namespace shardkit::store::foreign
