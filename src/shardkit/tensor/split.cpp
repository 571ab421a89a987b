#include "shardkit/tensor/split.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "shardkit/tensor/memory.h"

namespace shardkit::tensor {

Split::Split(layout::Shape shape, int64_t dim, int parts)
    : shape_(std::move(shape)), dim_(dim), parts_(parts) {
  if (is_scalar()) return;
  for (int64_t d = 0; d < dim; ++d) outer_ *= shape_[d];
  for (size_t d = dim + 1; d < shape_.size(); ++d) inner_ *= shape_[d];
  length_ = shape_.at(dim);
  chunk_ = (length_ + parts - 1) / parts;
}

layout::Box Split::box(int part) const {
  const layout::Box full = layout::Box::whole(shape_);
  return is_scalar() ? full : layout::chunk(full, dim_, parts_, part);
}

int64_t Split::numel(int part) const {
  return is_scalar() ? 1 : outer_ * layout::chunk(length_, parts_, part).size * inner_;
}

at::Tensor Split::shard_of(const at::Tensor& full, int part) const {
  if (is_scalar()) return full;
  const layout::Range range = layout::chunk(length_, parts_, part);
  return full.narrow(dim_, range.offset, range.size);
}

bool Split::can_copy_bytes(at::Device device, size_t element) const {
  return device.is_cpu() && rows_are_contiguous() && !is_scalar() &&
         length_ * inner_ * element <= kLargestPlainCopy;
}

void Split::copy_bytes(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                       size_t element) const {
  const auto size = static_cast<int64_t>(element);
  const int64_t row = row_size() * size;
  for (int64_t left = length_ * inner_ * size; left > 0; left -= row) {
    std::memcpy(to, from, std::min(row, left));
    to += to_stride * size;
    from += from_stride * size;
  }
}

/// Visits matching views of a contiguous tensor and its rows: all the complete shards at once, and
/// then the short one. So the number of kernels does not grow with the number of ranks.
template <typename Visit>
void Split::for_each_block(const at::Tensor& full, const at::Tensor& rows, Visit visit) const {
  if (row_size() == 0) return;
  const auto block = [&](int64_t first, int64_t count, int64_t length) {
    const int64_t run = length * inner_;
    visit(full.as_strided({count, outer_, run}, {run, length_ * inner_, 1},
                          full.storage_offset() + first * chunk_ * inner_),
          rows.as_strided({count, outer_, run}, {rows.stride(0), run, 1},
                          rows.storage_offset() + first * rows.stride(0)));
  };
  const int64_t complete = length_ / chunk_;
  block(0, complete, chunk_);
  if (length_ % chunk_ != 0) block(complete, 1, length_ % chunk_);
}

void Split::pack(const at::Tensor& full, const at::Tensor& rows) const {
  if (is_scalar()) {
    rows.copy_(full);
    return;
  }
  for_each_block(full.contiguous(), rows,
                 [](const at::Tensor& from, const at::Tensor& to) { to.copy_(from); });
}

void Split::unpack(const at::Tensor& rows, const at::Tensor& full) const {
  if (is_scalar()) {
    full.copy_(rows[0][0]);
    return;
  }
  for_each_block(full, rows, [](const at::Tensor& to, const at::Tensor& from) { to.copy_(from); });
}

}  // namespace shardkit::tensor
