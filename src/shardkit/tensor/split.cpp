#include "shardkit/tensor/split.h"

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
  const layout::Box whole = layout::Box::whole(shape_);
  return is_scalar() ? whole : layout::chunk(whole, dim_, parts_, part);
}

int64_t Split::numel(int part) const {
  return is_scalar() ? 1 : outer_ * layout::chunk(length_, parts_, part).size * inner_;
}

at::Tensor Split::shard_of(const at::Tensor& whole, int part) const {
  if (is_scalar()) return whole;
  const layout::Range range = layout::chunk(length_, parts_, part);
  return whole.narrow(dim_, range.offset, range.size);
}

/// Visits the bytes of each shard in the whole and in its row, if they are few and alike.
template <typename Visit>
bool Split::for_each_plain_row(const at::Tensor& whole, const at::Tensor& rows, Visit visit) const {
  if (!rows_are_whole() || whole.dtype() != rows.dtype() || !rows.is_cpu() ||
      !is_plain_memory(whole) || whole.nbytes() > kLargestPlainCopy) {
    return false;
  }
  const int64_t element = whole.element_size();
  for (int part = 0; part < parts_ && numel(part) > 0; ++part) {
    visit(static_cast<std::byte*>(whole.data_ptr()) + part * row_size() * element,
          static_cast<std::byte*>(rows.data_ptr()) + part * rows.stride(0) * element,
          numel(part) * element);
  }
  return true;
}

/// Visits matching views of a contiguous whole and its rows: all the full shards at once, and then
/// the short one. So the number of kernels does not grow with the number of ranks.
template <typename Visit>
void Split::for_each_block(const at::Tensor& whole, const at::Tensor& rows, Visit visit) const {
  if (row_size() == 0) return;
  const auto block = [&](int64_t first, int64_t count, int64_t length) {
    const int64_t run = length * inner_;
    visit(whole.as_strided({count, outer_, run}, {run, length_ * inner_, 1},
                           whole.storage_offset() + first * chunk_ * inner_),
          rows.as_strided({count, outer_, run}, {rows.stride(0), run, 1},
                          rows.storage_offset() + first * rows.stride(0)));
  };
  const int64_t full = length_ / chunk_;
  block(0, full, chunk_);
  if (length_ % chunk_ != 0) block(full, 1, length_ % chunk_);
}

void Split::pack(const at::Tensor& whole, const at::Tensor& rows) const {
  if (is_scalar()) {
    rows.copy_(whole);
    return;
  }
  const auto copy = [](const void* from, void* to, size_t bytes) { std::memcpy(to, from, bytes); };
  if (for_each_plain_row(whole, rows, copy)) return;
  for_each_block(whole.contiguous(), rows,
                 [](const at::Tensor& from, const at::Tensor& to) { to.copy_(from); });
}

void Split::unpack(const at::Tensor& rows, const at::Tensor& whole) const {
  if (is_scalar()) {
    whole.copy_(rows[0][0]);
    return;
  }
  const auto copy = [](void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); };
  if (for_each_plain_row(whole, rows, copy)) return;
  for_each_block(whole, rows, [](const at::Tensor& to, const at::Tensor& from) { to.copy_(from); });
}

}  // namespace shardkit::tensor
