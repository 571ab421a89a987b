#include <algorithm>
#include <map>
#include <set>

#include "shardkit/format/data_file.h"
#include "shardkit/store/block_reader.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/piece_index.h"
#include "shardkit/store/source.h"

namespace shardkit::store {
namespace {

constexpr int64_t kProgressStrideBytes = int64_t{8} << 20;

Source::Contents contents_of(const std::string& path, format::Manifest& manifest) {
  Source::Contents contents{.format = "shardkit",
                            .path = path,
                            .tree = std::move(manifest.tree),
                            .world_size = manifest.world_size,
                            .rank_copies = std::move(manifest.rank_copies),
                            .rank_values = std::move(manifest.rank_values),
                            .metrics = manifest.metrics,
                            .writer = manifest.writer};
  contents.tensors.reserve(manifest.tensors.size());
  for (const format::StoredTensor& tensor : manifest.tensors) {
    contents.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  return contents;
}

/// How many elements of `stored` come before the one at `offsets`.
int64_t position_in(const layout::Box& stored, const layout::Shape& offsets) {
  int64_t position = 0;
  for (size_t d = 0; d < offsets.size(); ++d)
    position = (position * stored.sizes[d]) + offsets[d] - stored.offsets[d];
  return position;
}

class NativeSource final : public Source {
 public:
  NativeSource(const std::string& path, format::Manifest manifest, io::FileSystem& files,
               std::set<int64_t> verified)
      : Source(contents_of(path, manifest)),
        index_(path, std::move(manifest), files),
        verified_(std::move(verified)) {}

  [[nodiscard]] uint64_t identity() const override { return index_.manifest().id; }

  [[nodiscard]] std::vector<layout::Box> stored_boxes(size_t tensor) const override {
    std::vector<layout::Box> boxes;
    for (const layout::Grid& grid : stored_tensors().at(tensor).grids) {
      for (int64_t i = 0; i < grid.cell_count(); ++i) boxes.push_back(grid.cell_box(i));
    }
    return boxes;
  }

  void verify(const VerifyOptions& options) override {
    const std::map<int64_t, FileShare> shares = files_of_part(options);
    int64_t total = 0;
    for (const auto& [number, share] : shares) total = checked_add(total, share.bytes);
    int64_t done = 0;
    for (const auto& [number, share] : shares) {
      verify_file(index_.owner_file(number, share.first_tensor), share.cells, [&](int64_t bytes) {
        if (options.progress) options.progress(done += bytes, total);
      });
      index_.forget();  // Memory must not grow with the number of files.
    }
  }

 private:
  using Location = PieceIndex::Location;

  /// What the manifest says that a file holds.
  struct FileShare {
    int64_t first_tensor = 0;
    int64_t cells = 0;
    int64_t bytes = 0;
  };

  /// One stored cell that a request needs some of.
  struct Overlap : Location {
    const ReadRequest* request;
    const layout::Grid* grid;
    int64_t cell;
  };

  [[nodiscard]] const std::vector<format::StoredTensor>& stored_tensors() const {
    return index_.manifest().tensors;
  }

  /// Calls `read(item, reader)` for each, in the order of the files' bytes.
  template <typename Item, typename Read>
  void read_in_order(std::vector<Item> items, const Read& read) {
    std::ranges::stable_sort(items, {}, [](const Location& item) {
      return std::pair(item.file->number, item.piece->offset);
    });
    for (auto next = items.begin(); next != items.end();) {
      const PieceIndex::File& file = *next->file;
      BlockReader reader(index_.open(file), file.path, file.record.head_checksum, stored_tensors());
      for (; next != items.end() && next->file == &file; ++next) read(*next, reader);
      reader.flush();
    }
  }

  void prefetch_boxes(std::span<const ReadRequest> requests) override {
    std::set<int64_t> owners;
    for (const ReadRequest& request : requests) {
      for_each_stored_cell(
          stored_tensors()[request.tensor], request.box,
          [&](const layout::Grid&, int64_t, int64_t, int64_t owner) { owners.insert(owner); });
    }
    index_.prefetch_heads(std::vector(owners.begin(), owners.end()));

    std::map<const PieceIndex::File*, std::vector<io::ByteRange>> ranges;
    for (const Overlap& overlap : find_overlaps(requests)) {
      const layout::Box stored = overlap.grid->cell_box(overlap.cell);
      const layout::Box shared = layout::intersect(stored, overlap.request->box).value_or(stored);
      layout::Shape last = shared.offsets;
      for (size_t d = 0; d < last.size(); ++d) last[d] += shared.sizes[d] - 1;
      const format::StoredPiece& piece = *overlap.piece;
      const int64_t element = dtype_size(stored_tensors()[overlap.request->tensor].dtype);
      const int64_t first = position_in(stored, shared.offsets) * element / piece.block_size;
      const int64_t count =
          ceil_div((position_in(stored, last) + 1) * element, piece.block_size) - first;
      const int64_t begin = first * piece.block_size;
      ranges[overlap.file].push_back(
          {piece.offset + begin, std::min(count * piece.block_size, piece.size - begin)});
      ranges[overlap.file].push_back({piece.checksums_offset + (first * format::kChecksumBytes),
                                      count * format::kChecksumBytes});
    }
    for (const auto& [file, of_file] : ranges) index_.open(*file).prefetch(of_file);
  }

  void check_files(std::span<const ReadRequest> requests) override { find_overlaps(requests); }

  void read_boxes(std::span<const ReadRequest> requests) override {
    read_in_order(find_overlaps(requests), [&](const Overlap& overlap, BlockReader& reader) {
      read_overlap(overlap, reader);
    });
  }

  void verify_boxes(std::span<const ReadRequest> requests) override {
    std::vector<ReadRequest> untargeted(requests.begin(), requests.end());
    for (ReadRequest& request : untargeted) request.target = nullptr;
    std::vector<Overlap> overlaps = find_overlaps(untargeted);
    std::erase_if(overlaps,
                  [&](const Overlap& overlap) { return verified_.contains(overlap.file->number); });
    read_in_order(std::move(overlaps), [&](const Overlap& overlap, BlockReader& reader) {
      read_overlap(overlap, reader);
    });
  }

  void read_overlap(const Overlap& overlap, BlockReader& reader) const {
    const ReadRequest& request = *overlap.request;
    const int64_t size = dtype_size(stored_tensors()[request.tensor].dtype);
    const layout::Box stored = overlap.grid->cell_box(overlap.cell);
    const std::optional<layout::Box> shared = layout::intersect(stored, request.box);
    if (!shared) return;
    layout::for_each_run(*shared, stored, request.box, [&](int64_t from, int64_t to, int64_t run) {
      std::byte* target = request.target == nullptr ? nullptr : request.target + (to * size);
      reader.read(*overlap.piece, from * size, run * size, target, /*verify=*/!request.verified);
    });
  }

  std::vector<Overlap> find_overlaps(std::span<const ReadRequest> requests) {
    std::vector<Overlap> overlaps;
    for (const ReadRequest& request : requests) {
      const auto tensor = static_cast<int64_t>(request.tensor);
      for_each_stored_cell(
          stored_tensors()[tensor], request.box,
          [&](const layout::Grid& grid, int64_t cell, int64_t cell_number, int64_t number) {
            overlaps.push_back({index_.find({tensor, cell_number}, number), &request, &grid, cell});
          });
    }
    return overlaps;
  }

  [[nodiscard]] std::map<int64_t, FileShare> files_of_part(const VerifyOptions& options) const {
    std::map<int64_t, FileShare> shares;
    for (int64_t tensor = 0; tensor < std::ssize(tensors()); ++tensor) {
      const format::StoredTensor& stored = stored_tensors()[tensor];
      for_each_stored_cell(
          stored, layout::Box::whole(stored.shape),
          [&](const layout::Grid& grid, int64_t, int64_t, int64_t number) {
            if (number % options.parts != options.part) return;
            FileShare& share = shares.try_emplace(number, FileShare{tensor}).first->second;
            ++share.cells;
            share.bytes = checked_add(share.bytes,
                                      layout::numel(grid.cell_shape()) * dtype_size(stored.dtype));
          });
    }
    return shares;
  }

  /// `report` is told the bytes done since its last call.
  void verify_file(const PieceIndex::File& file, int64_t cells,
                   const std::function<void(int64_t)>& report) {
    if (std::ssize(file.pieces) != cells) {
      fail(quote(file.path), " holds ", file.pieces.size(), " boxes; the manifest expects ", cells);
    }
    std::vector<Location> pieces;
    pieces.reserve(cells);
    for (const format::StoredPiece& piece : file.pieces)
      pieces.push_back(index_.locate(file, piece));
    read_in_order(std::move(pieces), [&](const Location& location, BlockReader& reader) {
      for (int64_t at = 0; at < location.piece->size; at += kProgressStrideBytes) {
        const int64_t size = std::min(kProgressStrideBytes, location.piece->size - at);
        reader.read(*location.piece, at, size, nullptr);
        report(size);
      }
    });
  }

  PieceIndex index_;
  std::set<int64_t> verified_;
};

}  // namespace

std::unique_ptr<Source> open_native(const std::string& path, io::FileSystem& files) {
  if (!has_manifest(files, path)) return nullptr;
  open_stored_file(files, manifest_path(path));  // It names a Git LFS pointer as one.
  return open_native(path, read_manifest(files, path), files);
}

std::unique_ptr<Source> open_native(const std::string& path, format::Manifest manifest,
                                    io::FileSystem& files, std::set<int64_t> verified) {
  return std::make_unique<NativeSource>(path, std::move(manifest), files, std::move(verified));
}

}  // namespace shardkit::store
