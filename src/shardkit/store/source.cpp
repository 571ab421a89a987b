#include "shardkit/store/source.h"

#include <algorithm>

#include "shardkit/base/checked.h"
#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"

namespace shardkit::store {

int64_t TensorInfo::bytes() const {
  return checked_mul(layout::numel(shape), dtype_size(dtype));
}

int64_t Source::bytes() const {
  int64_t total = 0;
  for (const TensorInfo& tensor : tensors()) total = checked_add(total, tensor.bytes());
  return total;
}

uint64_t Source::identity() const {
  WireWriter out;
  out.put_bytes(format_name()).put(tree().hash());
  for (const auto& [name, dtype, shape] : tensors()) out.put_bytes(name).put(dtype).put(shape);
  return checksum(out.take());
}

void Source::require_sure_shapes() const {
  if (!doubt().empty()) fail_inconclusive(doubt());
}

std::vector<ReadRequest> Source::in_bounds(std::span<const ReadRequest> requests) const {
  std::vector<ReadRequest> kept;
  kept.reserve(requests.size());
  for (const ReadRequest& request : requests) {
    if (request.tensor >= tensors().size()) {
      fail(quote(path()), " has ", tensors().size(), " tensors and no number ", request.tensor);
    }
    if (request.box.empty()) continue;
    const TensorInfo& tensor = tensors()[request.tensor];
    if (!layout::fits(request.box, tensor.shape)) {
      fail(quote(tensor.name), " is ", layout::to_string(tensor.shape), " in ", quote(path()),
           " and has no part ", layout::to_string(request.box));
    }
    kept.push_back(from_own_row(request));
  }
  return kept;
}

void Source::show_buffers_of(int rank, int world_size) {
  if (world_size != contents_.world_size) return;
  for (const format::RankValue& own : contents_.rank_values) {
    if (own.rank == rank) format::put_in_tree(own, contents_.tree);
  }
  const std::vector<TensorInfo> lowest =
      contents_.rank_copies.empty() ? std::vector<TensorInfo>() : tensors();
  for (const format::RankCopies& copies : contents_.rank_copies) {
    const std::optional<int64_t> row = copies.row_of(rank);
    if (!row) continue;
    const TensorInfo& stack = lowest[copies.stack];
    const TensorInfo& common = lowest[copies.tensor];
    own_rows_.emplace(copies.tensor,
                      OwnRow{{copies.offsets, {stack.shape.begin() + 1, stack.shape.end()}},
                             static_cast<size_t>(copies.stack),
                             *row,
                             common.dtype == stack.dtype && common.shape == copies.shape});
    contents_.tensors[copies.tensor] = {common.name, stack.dtype, copies.shape};
  }
}

ReadRequest Source::from_own_row(const ReadRequest& request) const {
  const auto [first, last] = own_rows_.equal_range(request.tensor);
  for (auto entry = first; entry != last; ++entry) {
    const OwnRow& own = entry->second;
    if (own.box.sizes.size() != request.box.sizes.size() ||
        layout::intersect(own.box, request.box) != request.box) {
      continue;
    }
    ReadRequest moved{own.stack, {{own.row}, {1}}, request.target, request.verified};
    for (size_t d = 0; d < own.box.sizes.size(); ++d) {
      moved.box.offsets.push_back(request.box.offsets[d] - own.box.offsets[d]);
      moved.box.sizes.push_back(request.box.sizes[d]);
    }
    return moved;
  }
  // A buffer that is now sharded in another way gets the lowest ranks' values.
  if (std::all_of(first, last, [](const auto& entry) { return entry.second.like_the_lowest; }))
    return request;
  fail(quote(tensors()[request.tensor].name), " has another form on each rank in ", quote(path()),
       "; shard it as it was when saved");
}

void Source::prefetch(std::span<const ReadRequest> requests) {
  if (remote_files_) prefetch_boxes(in_bounds(requests));
}

void Source::verify_reads(std::span<const ReadRequest> requests) {
  const std::vector<ReadRequest> kept = in_bounds(requests);
  check_files(kept);
  verify_boxes(kept);
}

void Source::verify_boxes(std::span<const ReadRequest> requests) {
  constexpr int64_t kScratchBytes = int64_t{8} << 20;
  std::vector<std::byte> scratch;
  for (const ReadRequest& request : requests) {
    const int64_t size = dtype_size(tensors()[request.tensor].dtype);
    for (const layout::Box& slab : layout::split_into_slabs(request.box, kScratchBytes / size)) {
      scratch.resize(std::max<size_t>(scratch.size(), slab.numel() * size));
      const ReadRequest part{request.tensor, slab, scratch.data()};
      read_boxes({&part, 1});
    }
  }
}

void Source::check(std::span<const ReadRequest> requests) {
  check_files(in_bounds(requests));
}

void Source::check_all() {
  std::vector<ReadRequest> all;
  for (const TensorInfo& tensor : tensors())
    all.push_back({.tensor = all.size(), .box = layout::Box::whole(tensor.shape)});
  check(all);
}

void Source::read(std::span<const ReadRequest> requests) {
  const std::vector<ReadRequest> kept = in_bounds(requests);
  check_files(kept);
  read_boxes(kept);
}

}  // namespace shardkit::store
