#include "shardkit/store/dcp_view.h"

#include <map>

#include "shardkit/format/data_file.h"
#include "shardkit/format/dcp_flatten.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"
#include "shardkit/store/foreign/tensor_stream.h"
#include "shardkit/store/neighbours.h"

namespace shardkit::store {
namespace {

/// The program that saves has pickled them itself, and DCP would have done the same.
constexpr auto kOwnObjects = format::PickleWriter::Objects::kEmbed;

/// Each tensor's chunks. They follow from the manifest, so no data file is read.
std::vector<std::vector<format::DcpItem>> list_chunks(const format::Manifest& manifest) {
  std::vector<std::vector<format::DcpItem>> chunks(manifest.tensors.size());
  std::map<int64_t, std::vector<format::CellId>> cells_by_file;
  for (int64_t tensor = 0; tensor < std::ssize(manifest.tensors); ++tensor) {
    for (const layout::Grid& grid : manifest.tensors[tensor].grids) {
      for (int64_t cell = 0; cell < grid.cell_count(); ++cell) {
        cells_by_file[grid.cell_owner(cell)].push_back({tensor, std::ssize(chunks[tensor])});
        chunks[tensor].push_back({.box = grid.cell_box(cell)});
      }
    }
  }
  for (auto& [number, cells] : cells_by_file) {
    const format::DataFileHead head = format::encode_data_file_head(
        manifest.id, number, manifest.tensors, std::move(cells), manifest.packing);
    const std::string name = data_file_name(manifest.id, number, manifest.packing);
    for (size_t i = 0; i < head.pieces.size(); ++i) {
      const format::StoredPiece& piece = head.pieces[i];
      const int64_t before = std::ssize(head.envelopes[i]->before());
      format::DcpItem& chunk = chunks[piece.id.tensor][piece.id.cell];
      chunk.file = name;
      chunk.offset = piece.offset - before;
      chunk.length = before + piece.size + head.envelopes[i]->after_size();
    }
  }
  return chunks;
}

/// A file that takes many small writes.
class BufferedFile {
 public:
  explicit BufferedFile(std::unique_ptr<io::WritableFile> file) : file_(std::move(file)) {}

  [[nodiscard]] int64_t size() const { return size_; }

  void append(std::string_view bytes) {
    size_ += std::ssize(bytes);
    buffer_ += bytes;
    if (std::ssize(buffer_) >= io::kHugePageBytes)
      file_->append(io::as_bytes(std::exchange(buffer_, {})));
  }

  void finish() {
    file_->append(io::as_bytes(buffer_));
    file_->sync_and_close();
  }

 private:
  std::unique_ptr<io::WritableFile> file_;
  std::string buffer_;
  int64_t size_ = 0;
};

}  // namespace

void check_fits_dcp(const format::Value& tree) {
  format::flatten_as_dcp(tree, kOwnObjects);
}

void write_dcp_view(io::FileSystem& files, const std::string& folder,
                    const format::Manifest& manifest) {
  const std::vector<std::vector<format::DcpItem>> chunks = list_chunks(manifest);
  // DCP keeps a tuple as one value, with any tensors in it. Those are read back for that.
  const std::unique_ptr<Source> source = open_native(folder, manifest, files);
  foreign::TensorStream stream(*source, {});
  const std::string name = data_file_name(manifest.id, manifest.world_size, manifest.packing);
  BufferedFile values(files.create(io::join_path(folder, name)));
  const format::ZipWriter::Sink sink = [&](std::string_view bytes) { values.append(bytes); };

  std::vector<format::DcpEntry> entries;
  for (auto& [described, value] : format::flatten_as_dcp(manifest.tree, kOwnObjects).leaves) {
    format::DcpEntry& entry = entries.emplace_back(std::move(described));
    if (value->is(format::Value::Kind::kTensor)) {
      entry.dtype = manifest.tensors[value->tensor_index()].dtype;
      entry.shape = manifest.tensors[value->tensor_index()].shape;
      entry.items = chunks[value->tensor_index()];
    }
    if (!entry.items.empty()) continue;
    // A plain value, or a tensor with no elements.
    const int64_t offset = values.size();
    stream.archive(*value, entry.key, sink, kOwnObjects);
    entry.items = {{layout::Box::whole(entry.shape), name, offset, values.size() - offset}};
  }
  values.finish();

  const std::unique_ptr<io::WritableFile> index = files.create(dcp_index_path(folder, manifest.id));
  index->append(
      io::as_bytes(format::stamp_dcp_metadata(format::encode_dcp_metadata(entries), manifest.id)));
  index->sync_and_close();
}

void verify_dcp_view(io::FileSystem& files, const std::string& folder) {
  if (!has_manifest(files, folder) || has_live_dcp(files, folder)) return;
  const format::Manifest manifest = read_manifest(files, folder);
  if (manifest.packing != format::Packing::kDcp) return;
  if (own_dcp_id(files, folder) != manifest.id) {
    fail(quote(folder), " opens in shardkit but not in PyTorch: its .metadata is missing or ",
         "another save's. A copy left out that hidden file, or the save was interrupted");
  }
  foreign::open(folder, files)->verify({});
}

}  // namespace shardkit::store
