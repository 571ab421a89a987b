#include <algorithm>
#include <map>

#include "shardkit/format/data_file.h"
#include "shardkit/store/block_reader.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/open_files.h"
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

/// Visits the cells of a tensor that meet `box`, as (grid, cell in the grid, cell number, file).
template <typename Visit>
void for_each_stored_cell(const format::StoredTensor& tensor, const layout::Box& box,
                          const Visit& visit) {
  int64_t first = 0;
  for (const layout::Grid& grid : tensor.grids) {
    grid.for_each_cell(box,
                       [&](int64_t cell, int64_t file) { visit(grid, cell, first + cell, file); });
    first += grid.cell_count();
  }
}

class NativeSource final : public Source {
 public:
  NativeSource(const std::string& path, format::Manifest manifest, io::FileSystem& files)
      : Source(contents_of(path, manifest)),
        manifest_(std::move(manifest)),
        files_(&files),
        open_files_(files) {}

  [[nodiscard]] uint64_t identity() const override { return manifest_.id; }

  [[nodiscard]] std::vector<layout::Box> stored_boxes(size_t tensor) const override {
    std::vector<layout::Box> boxes;
    for (const layout::Grid& grid : manifest_.tensors.at(tensor).grids) {
      for (int64_t i = 0; i < grid.cell_count(); ++i) boxes.push_back(grid.cell_box(i));
    }
    return boxes;
  }

  void verify(const VerifyOptions& options) override {
    const std::map<int64_t, FileShare> shares = files_of_part(options);
    int64_t total = 0;
    for (const auto& [number, share] : shares) total += record_of(number).size;
    int64_t done = 0;
    for (const auto& [number, share] : shares) {
      verify_file(data_file(number, share.first_tensor), share.cells, [&](int64_t bytes) {
        if (options.progress) options.progress(done + bytes, total);
      });
      done += record_of(number).size;
      // Memory must not grow with the number of files.
      data_files_.erase(number);
    }
  }

 private:
  struct DataFile {
    int64_t number = 0;
    std::string path;
    format::FileRecord record;
    std::vector<format::StoredPiece> pieces;  ///< Sorted by id.
  };

  /// What the manifest says that a file holds.
  struct FileShare {
    int64_t first_tensor = 0;
    int64_t cells = 0;
  };

  /// One stored cell that a request needs some of.
  struct Overlap {
    const DataFile* file;
    const format::StoredPiece* piece;
    const ReadRequest* request;
    const layout::Grid* grid;
    int64_t cell;
  };

  void check_files(std::span<const ReadRequest> requests) override { find_overlaps(requests); }

  void read_boxes(std::span<const ReadRequest> requests) override {
    std::vector<Overlap> overlaps = find_overlaps(requests);
    std::ranges::stable_sort(overlaps, {}, [](const Overlap& overlap) {
      return std::pair(overlap.file->number, overlap.piece->offset);
    });
    for (auto next = overlaps.begin(); next != overlaps.end();) {
      const DataFile& file = *next->file;
      BlockReader reader(open_file(file), file.path, file.record.head_checksum, manifest_.tensors);
      for (; next != overlaps.end() && next->file == &file; ++next) read_overlap(*next, reader);
      reader.flush();
    }
  }

  void verify_boxes(std::span<const ReadRequest> requests) override {
    std::vector<ReadRequest> untargeted(requests.begin(), requests.end());
    for (ReadRequest& request : untargeted) request.target = nullptr;
    read_boxes(untargeted);
  }

  void read_overlap(const Overlap& overlap, BlockReader& reader) const {
    const ReadRequest& request = *overlap.request;
    const int64_t size = dtype_size(manifest_.tensors[request.tensor].dtype);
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
          manifest_.tensors[tensor], request.box,
          [&](const layout::Grid& grid, int64_t cell, int64_t cell_number, int64_t number) {
            const DataFile& file = data_file(number, tensor);
            const format::CellId id{tensor, cell_number};
            const auto piece =
                std::ranges::lower_bound(file.pieces, id, {}, &format::StoredPiece::id);
            if (piece == file.pieces.end() || piece->id != id) {
              fail(quote(file.path), " lacks its part of ", quote(tensors()[tensor].name));
            }
            overlaps.push_back({&file, &*piece, &request, &grid, cell});
          });
    }
    return overlaps;
  }

  [[nodiscard]] std::map<int64_t, FileShare> files_of_part(const VerifyOptions& options) const {
    std::map<int64_t, FileShare> shares;
    for (int64_t tensor = 0; tensor < std::ssize(tensors()); ++tensor) {
      const format::StoredTensor& stored = manifest_.tensors[tensor];
      for_each_stored_cell(stored, layout::Box::whole(stored.shape),
                           [&](const layout::Grid&, int64_t, int64_t, int64_t number) {
                             if (number % options.parts != options.part) return;
                             ++shares.try_emplace(number, FileShare{tensor}).first->second.cells;
                           });
    }
    return shares;
  }

  void verify_file(const DataFile& file, int64_t cells,
                   const std::function<void(int64_t)>& report) {
    if (std::ssize(file.pieces) != cells) {
      fail(quote(file.path), " holds ", file.pieces.size(), " boxes; the manifest expects ", cells);
    }
    std::vector<format::StoredPiece> pieces = file.pieces;
    std::ranges::sort(pieces, {}, &format::StoredPiece::offset);
    BlockReader reader(open_file(file), file.path, file.record.head_checksum, manifest_.tensors);
    for (const format::StoredPiece& piece : pieces) {
      for (int64_t at = 0; at < piece.size; at += kProgressStrideBytes) {
        reader.read(piece, at, std::min(kProgressStrideBytes, piece.size - at), nullptr);
        report(reader.bytes_read());
      }
    }
    reader.flush();
    report(file.record.size);
  }

  [[nodiscard]] const format::FileRecord& record_of(int64_t number) const {
    const auto record = manifest_.files.find(number);
    if (record == manifest_.files.end()) {
      fail(quote(manifest_path(path())), " refers to file ", number, " but does not list it");
    }
    return record->second;
  }

  /// A data file whose size and head have been checked. Errors name `tensor`, which needs it.
  const DataFile& data_file(int64_t number, int64_t tensor) {
    if (const auto known = data_files_.find(number); known != data_files_.end()) {
      return known->second;
    }
    DataFile file{number, data_file_path(path(), manifest_.id, number, manifest_.packing),
                  record_of(number)};
    blaming([&] { return quote(tensors()[tensor].name) + " cannot be read"; },
            [&] {
              const std::string head = open_file(file).read_string(0, file.record.head_size);
              file.pieces = decode_pieces(file, head);
            });
    return data_files_.emplace(number, std::move(file)).first->second;
  }

  [[nodiscard]] std::vector<format::StoredPiece> decode_pieces(const DataFile& file,
                                                               std::string_view head) const {
    try {
      auto pieces = format::decode_data_file_head(head, file.number, file.record, manifest_.tensors,
                                                  manifest_.packing);
      std::ranges::sort(pieces, {}, &format::StoredPiece::id);
      if (std::ranges::adjacent_find(pieces, {}, &format::StoredPiece::id) != pieces.end()) {
        fail("its index lists a box twice");
      }
      return pieces;
    } catch (const Error& error) {
      fail(quote(file.path), " is damaged: ", error.what(), "; use another checkpoint");
    }
  }

  /// Valid until the next call.
  const io::ReadableFile& open_file(const DataFile& file) {
    if (open_files_.find(file.path) == nullptr && !files_->status(file.path)) {
      fail(quote(file.path), " is missing; the checkpoint was copied in part, or has been ",
           "replaced or deleted since it was opened");
    }
    const io::ReadableFile& handle = open_files_.open(file.path);
    if (handle.size() != file.record.size) {
      fail(quote(file.path), " should have ", file.record.size, " bytes but has ", handle.size(),
           handle.size() < file.record.size ? "; it was cut short" : "");
    }
    return handle;
  }

  format::Manifest manifest_;  ///< Without its tree, which the base class has.
  io::FileSystem* files_;
  std::map<int64_t, DataFile> data_files_;
  OpenFiles open_files_;
};

}  // namespace

std::unique_ptr<Source> open_native(const std::string& path, io::FileSystem& files) {
  if (!has_manifest(files, path)) return nullptr;
  open_stored_file(files, manifest_path(path));  // It names a Git LFS pointer as one.
  return open_native(path, read_manifest(files, path), files);
}

std::unique_ptr<Source> open_native(const std::string& path, format::Manifest manifest,
                                    io::FileSystem& files) {
  return std::make_unique<NativeSource>(path, std::move(manifest), files);
}

}  // namespace shardkit::store
