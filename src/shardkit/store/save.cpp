#include "shardkit/store/save.h"

#include <algorithm>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/format/tree.h"
#include "shardkit/store/buffers.h"
#include "shardkit/store/data_file_writer.h"
#include "shardkit/store/dcp_view.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/holdings.h"
#include "shardkit/store/inheritance.h"
#include "shardkit/store/save_plan.h"
#include "shardkit/store/ties.h"
#include "shardkit/store/watched_files.h"

namespace shardkit::store {
namespace {

constexpr std::string_view kSave = "save";

io::Bytes piece_bytes(std::span<const Leaf> leaves, PiecePlace place) {
  const LocalTensor& tensor = *leaves[place.leaf].tensor;
  const Piece& piece = tensor.pieces[place.piece];
  return {piece.data, static_cast<size_t>(piece.box.numel() * dtype_size(tensor.dtype))};
}

/// The cached plan, if it still stands on every rank, or else a new one.
std::shared_ptr<const SavePlan> agree_on_plan(const MergedTree& merged,
                                              std::span<const std::string> names, Channel& channel,
                                              const std::shared_ptr<const SavePlan>& cached) {
  std::string own = describe_holdings(merged.leaves, channel.rank());
  const bool stands = cached && cached->rank == channel.rank() &&
                      cached->world_size == channel.size() && cached->own_holdings == own &&
                      std::ranges::equal(cached->tensors, names, {}, &format::StoredTensor::name);
  if (channel.all_equal(kSave, stands ? to_hex(cached->all_holdings_checksum) : "")) return cached;

  const std::string all =
      channel.combine(kSave, own, [&](std::string_view lower, std::string_view higher) {
        return merge_holdings(lower, higher, names);
      });
  auto plan = std::make_shared<SavePlan>();
  channel.fail_together(
      kSave, [&] { *plan = plan_save(all, names, merged.leaves, channel.rank(), channel.size()); });
  plan->own_holdings = std::move(own);
  return plan;
}

std::string add_checksum_sums(std::string_view lower, std::string_view higher) {
  std::vector<uint64_t> sums = WireReader(lower).get_list<uint64_t>();
  std::ranges::transform(sums, WireReader(higher).get_list<uint64_t>(), sums.begin(), std::plus());
  return WireWriter().put(sums).take();
}

/// Costs one number per tensor on the wire, however many ranks and boxes there are.
void check_replicas(const SavePlan& plan, std::span<const Leaf> leaves, Channel& channel) {
  if (!plan.any_replica_checks) return;
  std::vector<uint64_t> sums(plan.tensors.size(), 0);
  for (const auto& [place, weight] : plan.replica_checks) {
    const io::Bytes bytes = piece_bytes(leaves, place);
    // With the offsets mixed in, differences in two boxes of a tensor cannot cancel.
    WireWriter digest;
    digest.put(checksum(bytes.data(), bytes.size()));
    const Leaf& leaf = leaves[place.leaf];
    digest.put(leaf.tensor->pieces[place.piece].box.offsets);
    sums[leaf.number] += checksum(digest.take()) * static_cast<uint64_t>(weight);
  }
  sums = WireReader(channel.combine(kSave, WireWriter().put(sums).take(), add_checksum_sums))
             .get_list<uint64_t>();
  std::vector<std::string_view> differing;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] != 0) differing.emplace_back(plan.tensors[i].name);
  }
  if (differing.empty()) return;
  fail("save: the tensor ", quote(differing.front()),
       differing.size() > 1 ? concat(" (and ", differing.size() - 1, " more)") : "",
       " has different values on ranks that hold the same part of it; if it is meant to differ, ",
       "wrap it in PerRank");
}

void check_folder_is_shared(io::FileSystem& files, const std::string& folder, uint64_t id) {
  if (files.status(claim_path(folder, id))) return;
  // NFS may remember that the folder did not exist a moment ago, until someone tries to make it.
  io::make_folders(files, folder);
  if (files.status(claim_path(folder, id))) return;
  fail("cannot see ", quote(claim_path(folder, id)), ", which rank 0 has just created; all ranks ",
       "must save to the same folder, on a file system that their hosts share");
}

/// This rank's data files.
struct Written {
  std::map<int64_t, format::FileRecord> files;
  std::string trouble;  ///< As in `Inheritance`.
};

class RankWriter {
 public:
  RankWriter(io::FileSystem& files, Heir save, const SavePlan& plan, std::span<const Leaf> leaves,
             const Progress& progress)
      : files_(files), save_(std::move(save)), plan_(plan), leaves_(leaves), progress_(progress) {}

  Written write(format::Packing packing, const std::string& base) && {
    check_folder_is_shared(files_, save_.folder, save_.id);
    Inheritance parts;
    std::vector<OwnCell> cells;
    for (const auto& [cell, place] : plan_.writes) {
      total_ += std::ssize(piece_bytes(leaves_, place));
      if (base.empty()) {
        parts.changed.push_back(cell);
      } else {
        cells.push_back({cell, leaves_[place.leaf].tensor->pieces[place.piece].box,
                         piece_bytes(leaves_, place)});
      }
    }
    if (!base.empty()) parts = inherit(files_, base, save_, cells);
    for (const format::StoredPiece& piece : parts.pieces) total_ -= piece.size;
    written_ = {std::move(parts.files), std::move(parts.trouble)};

    if (!parts.unchanged.empty()) {
      const int64_t number = save_.further_file(written_.files.size());
      for (format::StoredPiece& piece :
           write_file(number, std::move(parts.unchanged), format::Packing::kSafetensors, {})) {
        piece.inherited_from = number;
        parts.pieces.push_back(piece);
      }
    }
    write_file(save_.rank, std::move(parts.changed), packing, parts.pieces);
    return std::move(written_);
  }

 private:
  std::vector<format::StoredPiece> write_file(int64_t number, std::vector<format::CellId> cells,
                                              format::Packing packing,
                                              std::span<const format::StoredPiece> inherited) {
    constexpr size_t kStrideBytes = size_t{64} << 20;  // A whole number of blocks.
    format::DataFileHead head = format::encode_data_file_head(save_.id, number, plan_.tensors,
                                                              std::move(cells), packing, inherited);
    DataFileWriter writer(files_, data_file_path(save_.folder, save_.id, number, packing), head);
    for (const format::StoredPiece& piece : head.pieces) {
      for (io::Bytes rest = piece_bytes(leaves_, plan_.writes.at(piece.id)); !rest.empty();) {
        const io::Bytes some = rest.first(std::min(rest.size(), kStrideBytes));
        writer.append(some);
        rest = rest.subspan(some.size());
        if (progress_) progress_(done_ += std::ssize(some), total_);
      }
    }
    writer.finish();
    written_.files[number] = head.record;
    return std::move(head.pieces);
  }

  io::FileSystem& files_;
  Heir save_;
  const SavePlan& plan_;
  std::span<const Leaf> leaves_;
  const Progress& progress_;
  int64_t done_ = 0;
  int64_t total_ = 0;
  Written written_;
};

/// All ranks' files and the lowest's trouble, after checking that all worked from the same plan.
Written gather_written(const Written& mine, const SavePlan& plan, Channel& channel) {
  WireWriter out;
  out.put(plan.all_holdings_checksum).put_bytes(mine.trouble);
  for (const auto& [number, record] : mine.files)
    out.put(number).put(record.size).put(record.head_size).put(record.head_checksum);
  Written all;
  for (const std::string& message : channel.all_gather(kSave, out.take())) {
    WireReader in(message);
    if (in.get<uint64_t>() != plan.all_holdings_checksum) {
      fail("save: the ranks made different plans; all must run the same release of shardkit");
    }
    all.trouble = first_present(all.trouble, in.get_bytes());
    while (!in.done()) {
      const auto number = in.get<int64_t>();
      all.files[number] = {in.get<int64_t>(), in.get<int64_t>(), in.get<uint64_t>()};
    }
  }
  return all;
}

}  // namespace

// folder.cpp has the steps of the commit protocol; rank 0 is the committer. Only its claim deletes
// the files of a failed save, since another rank that loses contact cannot know that it failed.
SaveResult save(const std::string& path, const Snapshot& snapshot, Channel& channel,
                const SaveOptions& options) {
  const int rank = channel.rank();
  const bool for_dcp = options.packing == format::Packing::kDcp;
  channel.fail_together(kSave, [&] { check_snapshot(snapshot, rank); });
  if (!channel.all_equal(kSave, for_dcp ? "dcp" : "shardkit"))
    fail("save: the ranks were given different formats");
  MergedTree merged = merge_trees(snapshot, channel);
  std::vector<std::string> names = format::name_tensors(merged.tree);
  share_tied_tensors(merged, names, channel);
  BufferStacks stacks = stack_differing_buffers(merged.leaves, names, channel);

  PlanCache unused;
  PlanCache& cache = options.plan_cache == nullptr ? unused : *options.plan_cache;
  const std::shared_ptr<const SavePlan> plan = agree_on_plan(merged, names, channel, cache.plan);
  SaveResult result{.reused_plan = plan == cache.plan};
  cache.plan = plan;
  check_replicas(*plan, merged.leaves, channel);

  WatchedFiles files(*options.files, channel, options.timeout);
  std::unique_ptr<Claim> claim;
  files.fail_together(kSave, [&] {
    if (rank == 0 && for_dcp) check_fits_dcp(merged.tree);
    if (rank == 0) claim = Claim::make(files, path);
  });
  try {
    const std::string id_message = WireWriter().put(claim ? claim->id() : uint64_t{0}).take();
    const auto id = WireReader(channel.broadcast(kSave, id_message)).get<uint64_t>();

    const format::Packing packing =
        options.base.empty() ? options.packing : format::Packing::kIncremental;
    Written written;
    files.fail_together(kSave, [&] {
      if (plan->writes.empty()) return;
      written = RankWriter(files, {path, id, plan->tensors, rank, channel.size()}, *plan,
                           merged.leaves, options.progress)
                    .write(packing, options.base);
    });
    written = gather_written(written, *plan, channel);

    files.fail_together(kSave, [&] {
      if (!claim) return;
      format::Manifest manifest{.id = id,
                                .world_size = channel.size(),
                                .metrics = options.metrics,
                                .files = std::move(written.files),
                                .tensors = plan->tensors,
                                .tree = std::move(merged.tree),
                                .rank_copies = std::move(stacks.copies),
                                .packing = packing,
                                .rank_values = std::move(merged.rank_values)};
      if (for_dcp) write_dcp_view(files, path, manifest);
      result.warnings = claim->commit(std::move(manifest));
      if (!written.trouble.empty())
        result.warnings.push_back("what had not changed was written again: " + written.trouble);
    });
  } catch (const PeerError&) {
    throw;
  } catch (const Error&) {
    // All ranks are here, and must not go on to wait for rank 0 while it deletes the files.
    files.fail_together(kSave, [&] { claim.reset(); });
    throw;
  }
  return result;
}

}  // namespace shardkit::store
