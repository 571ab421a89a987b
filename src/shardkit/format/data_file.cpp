#include "shardkit/format/data_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <unordered_set>

#include "shardkit/base/checked.h"
#include "shardkit/base/checksum.h"
#include "shardkit/format/safetensors.h"

namespace shardkit::format {
namespace {

/// A tensor's position, a cell's number and a block size.
using IndexRow = std::array<int64_t, 3>;
/// The same, and where an inherited piece lies: its file, offset and checksums. Else -1, 0 and 0.
using IncrementalIndexRow = std::array<int64_t, 6>;
/// A plain row, and the sizes of the envelope before and after the piece.
using DcpIndexRow = std::array<int64_t, 5>;
/// The save's id and the file's number.
using DcpHeader = std::array<uint64_t, 2>;

constexpr int64_t kMinBlockBytes = 256;

size_t index_columns(Packing packing) {
  if (packing == Packing::kDcp) return std::tuple_size_v<DcpIndexRow>;
  return packing == Packing::kIncremental ? std::tuple_size_v<IncrementalIndexRow>
                                          : std::tuple_size_v<IndexRow>;
}

/// A read is widened to whole blocks, so they must be small beside the piece; at 4 KiB their
/// checksums cost 0.2% of the space.
int64_t block_size_for(int64_t piece_size) {
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(piece_size / 128)),
                             kMinBlockBytes, 4096);
}

/// Finds cells by number. A file's cells of one tensor ascend, so each search resumes the last.
class CellFinder {
 public:
  explicit CellFinder(std::span<const StoredTensor> tensors) : tensors_(tensors) {}

  struct Found {
    layout::Shape shape;
    int64_t bytes;
    int64_t owner;
  };

  Found find(CellId id) {
    if (id.tensor < 0 || id.tensor >= std::ssize(tensors_)) fail("there is no tensor ", id.tensor);
    if (id.tensor != first_.tensor || id.cell < first_.cell) {
      first_ = {id.tensor, 0};
      grid_ = 0;
    }
    const StoredTensor& tensor = tensors_[id.tensor];
    for (; id.cell >= 0 && grid_ < tensor.grids.size(); ++grid_) {
      const layout::Grid& grid = tensor.grids[grid_];
      if (id.cell - first_.cell < grid.cell_count()) {
        layout::Shape shape = grid.cell_shape();
        const int64_t bytes = layout::numel(shape) * dtype_size(tensor.dtype);
        return {std::move(shape), bytes, grid.cell_owner(id.cell - first_.cell)};
      }
      first_.cell += grid.cell_count();
    }
    fail(quote(tensor.name), " has no box ", id.cell);
  }

 private:
  std::span<const StoredTensor> tensors_;
  CellId first_;  ///< The first cell of the grid `grid_`.
  size_t grid_ = 0;
};

/// Sets the offsets of pieces whose sizes are known, and returns the size of the file. `index` is
/// empty if they have no envelopes.
int64_t place_pieces(std::vector<StoredPiece>& pieces, int64_t head_size,
                     std::span<const DcpIndexRow> index = {}) {
  int64_t end = head_size;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].inherited_from) continue;
    const auto [tensor, cell, block_size, before, after] = index.empty() ? DcpIndexRow{} : index[i];
    if (before < 0 || after < 0) fail("its index has an envelope of negative size");
    pieces[i].offset = checked_add(end, before);
    end = checked_add(checked_add(pieces[i].offset, pieces[i].size), after);
  }
  for (StoredPiece& piece : pieces) {
    if (piece.inherited_from) continue;
    piece.checksums_offset = end;
    end = checked_add(end, ceil_div(piece.size, piece.block_size) * kChecksumBytes);
  }
  return end;
}

/// Further cells of one tensor in one file need names of their own. Readers go by the index.
void rename_further_cells(std::span<SafetensorsEntry> entries, std::span<const CellId> cells) {
  std::unordered_set<std::string> taken;
  for (size_t i = 1; i < cells.size(); ++i) {
    if (cells[i].tensor != cells[i - 1].tensor) continue;
    if (taken.empty()) {
      for (const SafetensorsEntry& entry : entries) taken.insert(entry.name);
    }
    while (!taken.insert(entries[i].name).second) entries[i].name += concat("@", cells[i].cell);
  }
}

DataFileHead encode_dcp_head(uint64_t id, int64_t number, std::span<const StoredTensor> tensors,
                             std::vector<CellId> cells) {
  std::ranges::sort(cells);
  DataFileHead head;
  std::vector<DcpIndexRow> index;
  std::map<std::pair<DType, layout::Shape>, std::shared_ptr<const TensorEnvelope>> known;
  CellFinder finder(tensors);
  for (const CellId& cell : cells) {
    const CellFinder::Found found = finder.find(cell);
    const DType dtype = tensors[cell.tensor].dtype;
    auto& envelope = known[{dtype, found.shape}];
    if (!envelope) envelope = std::make_shared<TensorEnvelope>(dtype, found.shape);
    head.envelopes.push_back(envelope);
    const int64_t block_size = block_size_for(found.bytes);
    head.pieces.push_back({.id = cell, .size = found.bytes, .block_size = block_size});
    index.push_back({cell.tensor, cell.cell, block_size, std::ssize(envelope->before()),
                     envelope->after_size()});
  }
  const DcpHeader header{id, static_cast<uint64_t>(number)};
  head.bytes.assign(reinterpret_cast<const char*>(header.data()), sizeof header);
  head.bytes.append(reinterpret_cast<const char*>(index.data()), std::span(index).size_bytes());
  head.record = {.size = place_pieces(head.pieces, std::ssize(head.bytes), index),
                 .head_size = std::ssize(head.bytes),
                 .head_checksum = checksum(head.bytes)};
  return head;
}

}  // namespace

int64_t max_piece_bytes(const StoredTensor& tensor) {
  const int64_t bytes = checked_mul(layout::numel(tensor.shape), dtype_size(tensor.dtype));
  const int64_t head =
      max_safetensors_entry_bytes(tensor.name, tensor.shape.size()) + int64_t{sizeof(IndexRow)};
  return checked_add(bytes, head + (ceil_div(bytes, block_size_for(bytes)) * kChecksumBytes));
}

DataFileHead encode_data_file_head(uint64_t id, int64_t number,
                                   std::span<const StoredTensor> tensors, std::vector<CellId> cells,
                                   Packing packing, std::span<const StoredPiece> inherited) {
  if (packing == Packing::kDcp) return encode_dcp_head(id, number, tensors, std::move(cells));
  // Wide dtypes go first, which aligns every piece without the padding that safetensors forbids.
  std::ranges::sort(cells, {}, [&](const CellId& cell) {
    return std::pair(-dtype_size(tensors[cell.tensor].dtype), cell);
  });
  SafetensorsHeader header{
      .metadata = {{"shardkit_id", to_hex(id)}, {"shardkit_file", std::to_string(number)}}};
  const auto columns = static_cast<int64_t>(index_columns(packing));
  header.entries.push_back(
      {"__index__", DType::kInt64, {std::ssize(cells) + std::ssize(inherited), columns}});

  DataFileHead head;
  std::vector<IncrementalIndexRow> index;
  int64_t blocks = 0;
  CellFinder finder(tensors);
  for (const CellId& cell : cells) {
    CellFinder::Found found = finder.find(cell);
    const StoredTensor& tensor = tensors[cell.tensor];
    const int64_t block_size = block_size_for(found.bytes);
    header.entries.push_back({tensor.name, tensor.dtype, std::move(found.shape)});
    head.pieces.push_back({.id = cell, .size = found.bytes, .block_size = block_size});
    index.push_back({cell.tensor, cell.cell, block_size, -1});
    blocks += ceil_div(found.bytes, block_size);
  }
  for (const StoredPiece& piece : inherited) {
    index.push_back({piece.id.tensor, piece.id.cell, piece.block_size,
                     piece.inherited_from.value_or(number), piece.offset, piece.checksums_offset});
  }
  rename_further_cells(std::span(header.entries).subspan(1), cells);
  header.entries.push_back({"__checksums__", DType::kUInt8, {blocks, kChecksumBytes}});

  head.bytes = encode_safetensors_header(header);
  for (const IncrementalIndexRow& row : index)
    head.bytes.append(reinterpret_cast<const char*>(row.data()), columns * sizeof(int64_t));
  head.record = {.size = place_pieces(head.pieces, std::ssize(head.bytes)),
                 .head_size = std::ssize(head.bytes),
                 .head_checksum = checksum(head.bytes)};
  return head;
}

void check_data_file_head(std::string_view head, const FileRecord& record) {
  if (const uint64_t found = checksum(head); found != record.head_checksum) {
    fail("its header should have the checksum ", to_hex(record.head_checksum), " but has ",
         to_hex(found));
  }
}

std::vector<StoredPiece> decode_data_file_head(std::string_view head, int64_t number,
                                               const FileRecord& record,
                                               std::span<const StoredTensor> tensors,
                                               Packing packing) {
  check_data_file_head(head, record);
  const bool for_dcp = packing == Packing::kDcp;
  const size_t row_size = index_columns(packing) * sizeof(int64_t);
  const size_t header_size =
      for_dcp ? sizeof(DcpHeader)
              : kSafetensorsPrefix + decode_safetensors_length(head, std::ssize(head));
  if (head.size() < header_size) fail("its header has ", head.size(), " bytes");
  const std::string_view rows = head.substr(header_size);
  if (rows.size() % row_size != 0) fail("its index has ", rows.size(), " bytes");

  std::vector<DcpIndexRow> index;
  std::vector<StoredPiece> pieces;
  pieces.reserve(rows.size() / row_size);
  CellFinder finder(tensors);
  for (size_t at = 0; at < rows.size(); at += row_size) {
    IncrementalIndexRow row{};
    std::memcpy(row.data(), rows.data() + at, row_size);
    const auto [tensor, cell, block_size, file, offset, checksums_offset] = row;
    if (for_dcp) index.push_back({tensor, cell, block_size, row[3], row[4]});
    const CellFinder::Found found = finder.find({tensor, cell});
    if (found.owner != number) {
      fail("its index lists a box of ", quote(tensors[tensor].name), " from file ", found.owner);
    }
    if (block_size < kMinBlockBytes || block_size > kMaxBlockBytes) {
      fail("its index has the block size ", block_size);
    }
    pieces.push_back({.id = {tensor, cell}, .size = found.bytes, .block_size = block_size});
    if (packing == Packing::kIncremental && file >= 0)
      pieces.back() = {{tensor, cell}, offset, found.bytes, block_size, checksums_offset, file};
  }
  if (const int64_t size = place_pieces(pieces, std::ssize(head), index); size != record.size) {
    fail("its index accounts for ", size, " of its ", record.size, " bytes");
  }
  return pieces;
}

uint64_t block_checksum(std::span<const std::byte> block, int64_t offset, uint64_t head_checksum) {
  return checksum(block.data(), block.size()) ^ (head_checksum + static_cast<uint64_t>(offset));
}

}  // namespace shardkit::format
