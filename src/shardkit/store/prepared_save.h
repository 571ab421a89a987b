#pragma once

// What the ranks agree on for a save or a snapshot, apart from any file.

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "shardkit/store/buffers.h"
#include "shardkit/store/save.h"
#include "shardkit/store/save_plan.h"

namespace shardkit::store {

/// It points into the snapshot.
struct PreparedSave {
  MergedTree merged;
  BufferStacks stacks;
  std::shared_ptr<const SavePlan> plan;

  /// For a cell that this rank writes.
  [[nodiscard]] io::Bytes bytes_of(format::CellId cell) const;
  format::Manifest manifest(uint64_t id, std::map<int64_t, format::FileRecord> files) &&;
};

/// Checks what `save` requires of the ranks' snapshots, and plans. Every rank must call it.
PreparedSave prepare_save(const Snapshot& snapshot, format::Packing packing, PlanCache& cache,
                          Channel& channel);

struct Written {
  std::map<int64_t, format::FileRecord> files;
  std::string trouble;  ///< As in `Inheritance`.
};

/// All ranks' files and the lowest's trouble, after checking that all worked from the same plan.
Written gather_written(const Written& mine, const SavePlan& plan, Channel& channel);

}  // namespace shardkit::store
