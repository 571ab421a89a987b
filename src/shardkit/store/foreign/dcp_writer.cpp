#include <algorithm>
#include <utility>

#include "shardkit/format/dcp_flatten.h"
#include "shardkit/store/foreign/staged_files.h"
#include "shardkit/store/foreign/tensor_stream.h"
#include "shardkit/store/foreign/writers.h"

namespace shardkit::store::foreign {

std::vector<std::string> write_dcp(const std::string& folder, Source& source,
                                   const CopyOptions& options) {
  // A rank that wants any part of a chunk makes DCP load all of it.
  constexpr int64_t kMaxChunkBytes = int64_t{64} << 20;
  constexpr int64_t kArchiveOverhead = 2048;
  const int64_t chunk_bytes =
      std::clamp<int64_t>(options.max_file_bytes - kArchiveOverhead, 4096, kMaxChunkBytes);

  format::FlatState flat =
      format::flatten_as_dcp(source.tree(), format::PickleWriter::Objects::kRefuse);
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
  for (format::FlatState::Leaf& leaf : flat.leaves) {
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
