#include "shardkit/store/inheritance.h"

#include <algorithm>
#include <unordered_map>

#include "shardkit/base/interrupt.h"
#include "shardkit/io/object_files.h"
#include "shardkit/store/block_reader.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/piece_index.h"

namespace shardkit::store {
namespace {

/// For each rank. The cells of any others are written again, into one.
constexpr size_t kMaxInheritedFiles = 8;

/// A file of the base, and the heir's cells that it holds.
struct Candidate {
  std::string path;
  format::FileRecord record;
  std::vector<format::StoredPiece> pieces;
  int64_t bytes = 0;
};

/// Compares checksums, so a cell that changed costs no read of its old bytes.
bool has_checksums_of(io::Bytes bytes, const io::ReadableFile& file,
                      const PieceIndex::Location& at) {
  const format::StoredPiece& piece = *at.piece;
  std::vector<uint64_t> stored(piece.blocks());
  file.read(piece.checksums_offset, std::as_writable_bytes(std::span(stored)));
  for (int64_t offset = 0; const uint64_t expected : stored) {
    const io::Bytes block = bytes.subspan(offset, std::min(piece.block_size, piece.size - offset));
    if (format::block_checksum(block, piece.offset + offset, at.file->record.head_checksum) !=
        expected)
      return false;
    offset += piece.block_size;
  }
  return true;
}

std::vector<Candidate> find_unchanged(io::FileSystem& files, const std::string& base,
                                      const Heir& heir, std::span<const OwnCell> cells) {
  PieceIndex index(base, read_manifest(files, base), files);
  if (index.manifest().packing == format::Packing::kDcp) return {};
  std::unordered_map<std::string_view, int64_t> positions;
  for (const format::StoredTensor& tensor : index.manifest().tensors)
    positions.emplace(tensor.name, positions.size());

  std::map<int64_t, Candidate> by_file;
  for (const OwnCell& cell : cells) {
    poll_interrupt();
    const format::StoredTensor& now = heir.tensors[cell.id.tensor];
    const auto position = positions.find(now.name);
    if (position == positions.end()) continue;
    const format::StoredTensor& before = index.manifest().tensors[position->second];
    if (before.dtype != now.dtype || before.shape != now.shape) continue;
    for_each_stored_cell(
        before, cell.box,
        [&](const layout::Grid& grid, int64_t in_grid, int64_t number, int64_t owner) {
          if (grid.cell_box(in_grid) != cell.box) return;
          const PieceIndex::Location at = index.find({position->second, number}, owner);
          if (!has_checksums_of(cell.bytes, index.open(*at.file), at)) return;
          Candidate& candidate =
              by_file.try_emplace(at.file->number, at.file->path, at.file->record).first->second;
          candidate.pieces.emplace_back(*at.piece).id = cell.id;
          candidate.bytes += at.piece->size;
        });
  }
  std::vector<Candidate> candidates;
  for (auto& [number, candidate] : by_file) candidates.push_back(std::move(candidate));
  std::ranges::sort(candidates, std::greater{}, &Candidate::bytes);
  return candidates;
}

/// Under its new name, so that a copy which the server made is checked too.
void verify_inherited(io::FileSystem& files, const std::string& path, Candidate& candidate,
                      const Heir& heir) {
  const std::unique_ptr<io::ReadableFile> file = files.open(path);
  if (file->size() != candidate.record.size) fail(quote(candidate.path), " has changed its size");
  format::check_data_file_head(file->read_string(0, candidate.record.head_size), candidate.record);
  std::ranges::sort(candidate.pieces, {}, &format::StoredPiece::offset);
  BlockReader reader(*file, candidate.path, candidate.record.head_checksum, heir.tensors);
  for (const format::StoredPiece& piece : candidate.pieces)
    reader.read(piece, 0, piece.size, nullptr);
  reader.flush();
}

/// A file that is mostly outdated would make every later step larger than it need be.
bool is_worth_inheriting(const Candidate& candidate) {
  return 2 * candidate.bytes >= candidate.record.size - candidate.record.head_size;
}

}  // namespace

Inheritance inherit(io::FileSystem& files, const std::string& base, const Heir& heir,
                    std::span<const OwnCell> cells) {
  Inheritance result;
  std::vector<Candidate> candidates;
  try {
    candidates = find_unchanged(*io::listed(files, base), base, heir, cells);
  } catch (const Error& error) {
    result.trouble = error.what();
  }
  const auto take_over = [&](Candidate& candidate) {
    const int64_t number = heir.further_file(result.files.size());
    const std::string path = data_file_path(heir.folder, heir.id, number);
    try {
      files.link(candidate.path, path);
      verify_inherited(files, path, candidate, heir);
    } catch (const Error& error) {
      files.remove(path);
      result.trouble = error.what();
      return false;
    }
    result.files[number] = candidate.record;
    for (format::StoredPiece& piece : candidate.pieces) piece.inherited_from = number;
    result.pieces.insert(result.pieces.end(), candidate.pieces.begin(), candidate.pieces.end());
    return true;
  };

  std::vector<format::CellId> same;
  for (Candidate& candidate : candidates) {
    const bool taken = result.files.size() < kMaxInheritedFiles && is_worth_inheriting(candidate) &&
                       take_over(candidate);
    for (const format::StoredPiece& piece : candidate.pieces) {
      same.push_back(piece.id);
      if (!taken) result.unchanged.push_back(piece.id);
    }
  }
  std::ranges::sort(same);
  for (const OwnCell& cell : cells) {
    if (!std::ranges::binary_search(same, cell.id)) result.changed.push_back(cell.id);
  }
  return result;
}

}  // namespace shardkit::store
