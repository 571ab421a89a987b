#include "shardkit/schedule/budget.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardkit::schedule {

int64_t bucket_bytes_on_device(std::vector<int64_t> gathers) {
  constexpr int64_t kLargest = int64_t{2} << 20;
  if (gathers.empty()) return kLargest;
  std::ranges::sort(gathers);
  const int64_t total = std::reduce(gathers.begin(), gathers.end());
  return std::min(kLargest, std::max(total / 16, 2 * gathers[gathers.size() / 2]));
}

std::vector<bool> choose_kept(const std::vector<Candidate>& candidates, int64_t budget) {
  std::vector<size_t> order(candidates.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t i) {
    return std::pair(candidates[i].calls, candidates[i].last_call);
  });
  std::vector<bool> kept(candidates.size());
  for (const size_t i : order) {
    kept[i] = candidates[i].calls > 0 && candidates[i].bytes <= budget;
    if (kept[i]) budget -= candidates[i].bytes;
  }
  return kept;
}

}  // namespace shardkit::schedule
