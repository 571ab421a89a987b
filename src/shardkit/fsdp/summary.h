#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardkit {

/// What one unit has cost this rank since it was made, or since the last reset.
struct UnitSummary {
  std::string name;
  int64_t gathers = 0;
  int64_t reductions = 0;
  /// Other ranks' shards that it was sent. Over shared memory they are read in place.
  int64_t bytes_gathered = 0;
  /// Gradients that it sent to other ranks, a hybrid mesh's all-reduce included.
  int64_t bytes_reduced = 0;
  /// For which the calling thread was held up. On an accelerator, that is the time to launch.
  double gather_seconds = 0;
  double reduce_seconds = 0;
  int64_t shard_bytes = 0;  ///< Always held.
  int64_t whole_bytes = 0;  ///< Held while it is gathered.
};

/// A table with a line for each unit, and their totals.
std::string to_string(const std::vector<UnitSummary>& units);

}  // namespace shardkit
