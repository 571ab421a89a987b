#include "shardkit/schedule/budget.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardkit::schedule {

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
