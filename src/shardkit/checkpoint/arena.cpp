#include "shardkit/checkpoint/arena.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "shardkit/tensor/memory.h"

namespace shardkit::checkpoint {

std::vector<Arena::Place> Arena::reserve(std::span<const int64_t> sizes, bool pinned) {
  if (pinned_ || !pinned) {
    if (auto places = place(sizes, /*may_grow=*/false); places.size() == sizes.size())
      return places;
  }
  blocks_.clear();  // First, so that the old and the new are never held together.
  pinned_ = pinned;
  return place(sizes, /*may_grow=*/true);
}

std::vector<Arena::Place> Arena::place(std::span<const int64_t> sizes, bool may_grow) {
  int64_t left = 0;
  for (const int64_t size : sizes) left += tensor::align(size);

  std::vector<int64_t> used(blocks_.size());
  std::vector<Place> places;
  for (const int64_t unaligned : sizes) {
    const int64_t size = tensor::align(unaligned);
    size_t block = 0;
    while (block < blocks_.size() && used[block] + size > blocks_[block].numel()) ++block;
    if (block == blocks_.size()) {
      if (!may_grow) break;
      const uint64_t bytes =
          std::max(std::bit_floor<uint64_t>(left), std::bit_ceil<uint64_t>(size));
      blocks_.push_back(
          at::empty({static_cast<int64_t>(bytes)}, at::dtype(at::kByte).pinned_memory(pinned_)));
      used.push_back(0);
    }
    places.push_back({blocks_[block], std::exchange(used[block], used[block] + size)});
    left -= size;
  }
  return places;
}

}  // namespace shardkit::checkpoint
