#pragma once

#include <cstdint>
#include <vector>

namespace shardkit::schedule {

/// On CPUs, small units are gathered and reduced together, up to this many bytes of unsharded
/// parameters.
constexpr int64_t kBucketBytes = int64_t{8} << 20;

/// The same on an accelerator, for a pass with gathers of these sizes. A bucket saves launches, but
/// several times its size is in use at once. So only units of under 1 MiB share one, and it stays
/// small beside the model.
int64_t bucket_bytes_on_device(std::vector<int64_t> gathers);

/// A group that a forward gathered and released.
struct Candidate {
  int64_t bytes = 0;
  int calls = 0;           ///< In that forward. Each gathers it, and so does its backward.
  uint64_t last_call = 0;  ///< When, on any clock.
};

/// Which groups to keep gathered from forward to backward in `budget` bytes. Those that are called
/// most save the most traffic for their size. Among equals the last go first, since backward begins
/// with them and cannot hide their gathers behind other work.
std::vector<bool> choose_kept(const std::vector<Candidate>& candidates, int64_t budget);

}  // namespace shardkit::schedule
