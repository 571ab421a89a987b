#include "shardkit/store/local/publish.h"

#include <algorithm>
#include <utility>

#include "shardkit/store/prepared_save.h"

namespace shardkit::store::local {
namespace {

std::vector<uint64_t> checksum_blocks(const format::DataFileHead& head,
                                      std::span<const io::Bytes> pieces) {
  std::vector<uint64_t> checksums;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const format::StoredPiece& piece = head.pieces[i];
    for (int64_t at = 0; at < piece.size; at += piece.block_size) {
      const io::Bytes block = pieces[i].subspan(at, std::min(piece.block_size, piece.size - at));
      checksums.push_back(
          format::block_checksum(block, piece.offset + at, head.record.head_checksum));
    }
  }
  return checksums;
}

}  // namespace

io::MutableBytes Publisher::reserve(int64_t size, uint64_t keep) {
  return slots_.begin(hosts_->folder(), {.index = hosts_->index()}, keep, size);
}

void Publisher::publish(const Snapshot& snapshot, bool is_reserved, const Label& label,
                        uint64_t keep, Channel& channel) {
  PreparedSave save = prepare_save(snapshot, format::Packing::kSafetensors, plans_, channel);
  std::vector<format::CellId> cells;
  for (const auto& [cell, place] : save.plan->writes) cells.push_back(cell);
  const format::DataFileHead head =
      format::encode_data_file_head(label.id, label.rank, save.plan->tensors, std::move(cells));
  Written all = gather_written({{{label.rank, head.record}}}, *save.plan, channel);

  // No rank waits for another from here on.
  std::vector<io::Bytes> parts;
  int64_t size = 0;
  for (const format::StoredPiece& piece : head.pieces)
    size += std::ssize(parts.emplace_back(save.bytes_of(piece.id)));
  if (!is_reserved) {
    io::MutableBytes room = reserve(size, keep);
    for (io::Bytes& part : parts) {
      std::copy_n(part.data(), part.size(), room.data());
      part = std::exchange(room, room.subspan(part.size())).first(part.size());
    }
  }
  const std::vector<uint64_t> checksums = checksum_blocks(head, parts);
  parts.insert(parts.begin(), io::as_bytes(head.bytes));
  if (!checksums.empty()) parts.push_back(std::as_bytes(std::span(checksums)));
  const std::string manifest =
      label.rank == 0
          ? format::encode_manifest(std::move(save).manifest(label.id, std::move(all.files)))
          : "";
  slots_.seal(label, parts, manifest);

  if (hosts_->count() == 1) return;
  const int neighbour = hosts_->server_on(hosts_->next());
  blaming([&] { return concat("rank ", neighbour, " did not take its copy"); },
          [&] {
            send_copy(hosts_->contact_of(neighbour), hosts_->patience(), hosts_->index(), keep,
                      label, parts, manifest);
          });
}

}  // namespace shardkit::store::local
