#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/io/file_system.h"
#include "shardkit/store/snapshot.h"
#include "shardkit/store/source.h"

namespace shardkit::store {

struct SavePlan;

/// Lets a save skip the planning of who writes what, while every rank's tensors keep their order,
/// dtypes, shapes and boxes. It serves one save at a time and holds none of the caller's memory.
struct PlanCache {
  std::shared_ptr<const SavePlan> plan;
};

struct SaveOptions {
  PlanCache* plan_cache = nullptr;
  /// Recorded in the manifest, for choosing the best step. Rank 0's count.
  std::map<std::string, double> metrics;
  io::FileSystem* files = &io::default_file_system();
  /// The channel's, if it has one. A slow disk then never makes it time out: see WatchedFiles.
  std::chrono::milliseconds timeout{0};
  /// kSafetensors or kDcp.
  format::Packing packing = format::Packing::kSafetensors;
  /// Unless it is empty, a checkpoint whose data files are taken over where they still hold. Not
  /// with kDcp. The same on all ranks.
  std::string base;
  /// Counts this rank's bytes.
  Progress progress;
};

struct SaveResult {
  bool reused_plan = false;
  /// On rank 0, why old files could not be deleted or taken over. The save stands.
  std::vector<std::string> warnings;
};

/// Writes the ranks' snapshots as one checkpoint in the folder `path`, and replaces any that is
/// there. Whatever happens meanwhile, the folder holds the old checkpoint or the new one, whole.
///
/// Every rank must call it; all return once the checkpoint is durable, or all throw the same error;
/// a rank that loses contact throws PeerError, and the save may have been committed all the same.
/// It may run on any thread that has the channel to itself. The pieces must not change meanwhile.
///
/// The trees are merged. An entry of a mapping that only some ranks hold is saved. Plain values
/// under one key must be equal, and so must the bytes of one box, unless they are in a per-rank
/// value or a buffer. The distinct boxes of a tensor must cover it exactly; replicas share the
/// writing. Leaves with one position in the snapshot are stored once.
SaveResult save(const std::string& path, const Snapshot& snapshot, Channel& channel,
                const SaveOptions& options = {});

inline constexpr int64_t kDefaultMaxFileBytes = 5'000'000'000;

struct CopyOptions {
  /// No data file is larger, unless it holds a single tensor that is.
  int64_t max_file_bytes = kDefaultMaxFileBytes;
  /// Counts the tensors' bytes.
  Progress progress;
  io::FileSystem* files = &io::default_file_system();
};

/// Writes all that `source` holds as a checkpoint in `path`, from one process, with the guarantees
/// of `save`. Tensors stream through a buffer of 8 MiB, and are named by their paths in the tree.
void save_copy(const std::string& path, Source& source, const CopyOptions& options = {});

}  // namespace shardkit::store
