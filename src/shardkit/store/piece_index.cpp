#include "shardkit/store/piece_index.h"

#include <algorithm>

#include "shardkit/store/folder.h"

namespace shardkit::store {

PieceIndex::PieceIndex(std::string folder, format::Manifest manifest, io::FileSystem& files)
    : folder_(std::move(folder)),
      manifest_(std::move(manifest)),
      files_(&files),
      open_files_(files) {}

PieceIndex::File PieceIndex::describe(int64_t number) const {
  const auto record = manifest_.files.find(number);
  if (record == manifest_.files.end())
    fail(quote(manifest_path(folder_)), " refers to file ", number, " but does not list it");
  return {number, data_file_path(folder_, manifest_.id, number, manifest_.packing), record->second};
}

const io::ReadableFile& PieceIndex::open(const File& file) {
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

PieceIndex::File PieceIndex::read_head(int64_t number, int64_t tensor, bool with_index) {
  File file = describe(number);
  const auto decode = [&](std::string_view head) {
    if (!with_index) return format::check_data_file_head(head, file.record);
    file.pieces = format::decode_data_file_head(head, number, file.record, manifest_.tensors,
                                                manifest_.packing);
    std::ranges::sort(file.pieces, {}, &format::StoredPiece::id);
    if (std::ranges::adjacent_find(file.pieces, {}, &format::StoredPiece::id) != file.pieces.end())
      fail("its index lists a box twice");
  };
  blaming([&] { return quote(manifest_.tensors[tensor].name) + " cannot be read"; },
          [&] {
            const std::string head = open(file).read_string(0, file.record.head_size);
            const std::string damage = find_damage([&] { decode(head); });
            if (!damage.empty())
              fail(quote(file.path), " is damaged: ", damage, "; use another checkpoint");
          });
  return file;
}

const PieceIndex::File& PieceIndex::owner_file(int64_t number, int64_t tensor) {
  if (const auto known = owners_.find(number); known != owners_.end()) return known->second;
  return owners_.emplace(number, read_head(number, tensor, /*with_index=*/true)).first->second;
}

PieceIndex::Location PieceIndex::find(format::CellId cell, int64_t owner) {
  const File& file = owner_file(owner, cell.tensor);
  const auto piece = std::ranges::lower_bound(file.pieces, cell, {}, &format::StoredPiece::id);
  if (piece == file.pieces.end() || piece->id != cell)
    fail(quote(file.path), " lacks its part of ", quote(manifest_.tensors[cell.tensor].name));
  return locate(file, *piece);
}

PieceIndex::Location PieceIndex::locate(const File& owner, const format::StoredPiece& piece) {
  if (!piece.inherited_from) return {&owner, &piece};
  const int64_t number = *piece.inherited_from;
  if (!inherited_.contains(number))
    inherited_.emplace(number, read_head(number, piece.id.tensor, /*with_index=*/false));
  const File& file = inherited_.at(number);
  const auto fits = [&](int64_t offset, int64_t size) {
    return offset >= file.record.head_size && size <= file.record.size - offset;
  };
  if (!fits(piece.offset, piece.size) ||
      !fits(piece.checksums_offset, piece.blocks() * format::kChecksumBytes)) {
    fail(quote(owner.path), " places a part of ", quote(manifest_.tensors[piece.id.tensor].name),
         " outside ", quote(file.path));
  }
  return {&file, &piece};
}

void PieceIndex::prefetch_heads(std::span<const int64_t> numbers) {
  for (const int64_t number : numbers) {
    const File file = describe(number);
    open(file).prefetch({{0, file.record.head_size}});
  }
}

void PieceIndex::forget() {
  owners_.clear();
  inherited_.clear();
}

}  // namespace shardkit::store
