#include <algorithm>
#include <cstring>

#include "shardkit/base/checked.h"
#include "shardkit/format/tree.h"
#include "shardkit/store/data_file_writer.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/save.h"

namespace shardkit::store {
namespace {

constexpr int64_t kCopyBufferBytes = int64_t{8} << 20;
/// Keeps a file's header far below the limit of safetensors.
constexpr size_t kMaxTensorsPerFile = 100'000;

/// Adds each tensor to the manifest as one cell, and returns the cells of each data file.
std::vector<std::vector<format::CellId>> deal_into_files(const Source& source,
                                                         std::span<const size_t> origins,
                                                         int64_t max_file_bytes,
                                                         format::Manifest& manifest) {
  std::vector<std::vector<format::CellId>> cells;
  int64_t file_bytes = 0;
  for (std::string& name : format::name_tensors(manifest.tree)) {
    const int64_t number = std::ssize(manifest.tensors);
    const TensorInfo& info = source.tensors()[origins[number]];
    blaming([&] { return quote(name); }, [&] { layout::check_dimensions(info.shape.size()); });
    manifest.tensors.push_back({std::move(name), info.dtype, info.shape});
    if (info.bytes() == 0) continue;
    const int64_t bytes = format::max_piece_bytes(manifest.tensors.back());
    if (cells.empty() || checked_add(file_bytes, bytes) > max_file_bytes ||
        cells.back().size() == kMaxTensorsPerFile) {
      cells.emplace_back();
      file_bytes = format::kMaxDataFileOverhead;
    }
    file_bytes = checked_add(file_bytes, bytes);
    cells.back().push_back({number, 0});
    manifest.tensors.back().grids = {
        layout::Grid::of(layout::Box::whole(info.shape), std::ssize(cells) - 1)};
  }
  return cells;
}

void stream_tensor(Source& source, size_t tensor, const format::StoredPiece& piece,
                   std::span<std::byte> buffer, DataFileWriter& writer,
                   const std::function<void(int64_t)>& report) {
  const TensorInfo& info = source.tensors()[tensor];
  const int64_t element_size = dtype_size(info.dtype);
  int64_t held = 0;
  int64_t unread = piece.size;
  for (const layout::Box& slab :
       layout::split_into_slabs(layout::Box::whole(info.shape), kCopyBufferBytes / element_size)) {
    const ReadRequest request{tensor, slab, buffer.data() + held};
    source.read({&request, 1});
    const int64_t bytes = slab.numel() * element_size;
    held += bytes;
    unread -= bytes;
    // Slabs end with rows and checksums with blocks, so part of a block waits for the next slab.
    const int64_t ready = unread == 0 ? held : held - (held % piece.block_size);
    writer.append(buffer.first(ready));
    writer.flush();
    held -= ready;
    std::memmove(buffer.data(), buffer.data() + ready, held);
    report(bytes);
  }
}

}  // namespace

void save_copy(const std::string& path, Source& source, const CopyOptions& options) {
  format::check_tree(source.tree(), source.tensors().size());
  format::Manifest manifest{
      .world_size = source.world_size(), .metrics = source.metrics(), .tree = source.tree()};
  const std::vector<size_t> origins = format::renumber_tensors(manifest.tree);
  const auto cells = deal_into_files(source, origins, options.max_file_bytes, manifest);

  source.check_all();
  const int64_t total = source.bytes();
  int64_t done = 0;
  const auto report = [&](int64_t bytes) {
    done += bytes;
    if (options.progress) options.progress(done, total);
  };

  const std::unique_ptr<Claim> claim = Claim::make(*options.files, path);
  manifest.id = claim->id();
  std::vector<std::byte> buffer(std::min(total, kCopyBufferBytes + format::kMaxBlockBytes));
  for (int64_t number = 0; number < std::ssize(cells); ++number) {
    const format::DataFileHead head =
        format::encode_data_file_head(manifest.id, number, manifest.tensors, cells[number]);
    DataFileWriter writer(*options.files, data_file_path(path, manifest.id, number), head);
    for (const format::StoredPiece& piece : head.pieces) {
      stream_tensor(source, origins[piece.id.tensor], piece, buffer, writer, report);
    }
    writer.finish();
    manifest.files[number] = head.record;
  }
  claim->commit(std::move(manifest));
}

}  // namespace shardkit::store
