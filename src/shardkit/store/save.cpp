#include "shardkit/store/save.h"

#include <algorithm>

#include "shardkit/base/wire.h"
#include "shardkit/store/data_file_writer.h"
#include "shardkit/store/dcp_view.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/inheritance.h"
#include "shardkit/store/prepared_save.h"
#include "shardkit/store/watched_files.h"

namespace shardkit::store {
namespace {

constexpr std::string_view kSave = "save";

void check_folder_is_shared(io::FileSystem& files, const std::string& folder, uint64_t id) {
  if (files.status(claim_path(folder, id))) return;
  // NFS may remember that the folder did not exist a moment ago, until someone tries to make it.
  io::make_folders(files, folder);
  if (files.status(claim_path(folder, id))) return;
  fail("cannot see ", quote(claim_path(folder, id)), ", which rank 0 has just created; all ranks ",
       "must save to the same folder, on a file system that their hosts share");
}

class RankWriter {
 public:
  RankWriter(io::FileSystem& files, Heir save, const PreparedSave& prepared,
             const Progress& progress)
      : files_(files), save_(std::move(save)), prepared_(prepared), progress_(progress) {}

  Written write(format::Packing packing, const std::string& base) && {
    check_folder_is_shared(files_, save_.folder, save_.id);
    Inheritance parts;
    std::vector<OwnCell> cells;
    for (const auto& [cell, place] : prepared_.plan->writes) {
      total_ += std::ssize(prepared_.bytes_of(cell));
      if (base.empty()) {
        parts.changed.push_back(cell);
      } else {
        cells.push_back({cell, prepared_.merged.leaves[place.leaf].tensor->pieces[place.piece].box,
                         prepared_.bytes_of(cell)});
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
    format::DataFileHead head = format::encode_data_file_head(save_.id, number, save_.tensors,
                                                              std::move(cells), packing, inherited);
    DataFileWriter writer(files_, data_file_path(save_.folder, save_.id, number, packing), head);
    for (const format::StoredPiece& piece : head.pieces) {
      for (io::Bytes rest = prepared_.bytes_of(piece.id); !rest.empty();) {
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
  const PreparedSave& prepared_;
  const Progress& progress_;
  int64_t done_ = 0;
  int64_t total_ = 0;
  Written written_;
};

}  // namespace

// folder.cpp has the steps of the commit protocol; rank 0 is the committer. Only its claim deletes
// the files of a failed save, since another rank that loses contact cannot know that it failed.
SaveResult save(const std::string& path, const Snapshot& snapshot, Channel& channel,
                const SaveOptions& options) {
  const int rank = channel.rank();
  const bool for_dcp = options.packing == format::Packing::kDcp;
  PlanCache unused;
  PlanCache& cache = options.plan_cache == nullptr ? unused : *options.plan_cache;
  const std::shared_ptr<const SavePlan> cached = cache.plan;
  PreparedSave prepared = prepare_save(snapshot, options.packing, cache, channel);
  const std::shared_ptr<const SavePlan> plan = prepared.plan;
  SaveResult result{.reused_plan = plan == cached};

  WatchedFiles files(*options.files, channel, options.timeout);
  std::unique_ptr<Claim> claim;
  files.fail_together(kSave, [&] {
    if (rank == 0 && for_dcp) check_fits_dcp(prepared.merged.tree);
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
      written = RankWriter(files, {path, id, plan->tensors, rank, channel.size()}, prepared,
                           options.progress)
                    .write(packing, options.base);
    });
    written = gather_written(written, *plan, channel);

    files.fail_together(kSave, [&] {
      if (!claim) return;
      format::Manifest manifest = std::move(prepared).manifest(id, std::move(written.files));
      manifest.metrics = options.metrics;
      manifest.packing = packing;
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
