#include "shardkit/comm/reducer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/stream.h"
#include "shardkit/tensor/sum.h"

namespace shardkit::comm {

void Reducer::add(const Context& context, Reduction reduction) {
  for (Reduction::Item& item : reduction.items) {
    const ParamSpec& spec = (*context.specs)[item.param];
    auto bucket = std::ranges::find_if(filling_, [&](const Bucket& candidate) {
      return candidate.dtype == spec.reduce_dtype &&
             candidate.across_replicas == reduction.across_replicas;
    });
    if (bucket == filling_.end()) {
      bucket = filling_.insert(bucket, {spec.reduce_dtype, reduction.across_replicas});
    }
    bucket->entries.push_back({.context = context,
                               .item = std::move(item),
                               .scale = reduction.scale,
                               .numel = spec.split.numel(position_.shard())});
    filling_bytes_ +=
        position_.shards * spec.split.row_size() * c10::elementSize(spec.reduce_dtype);
  }
}

void Reducer::send_if_full() {
  if (filling_bytes_ >= kBucketBytes) send_filling();
}

void Reducer::wait_for_reductions() {
  send_filling();
  while (!scattering_.empty() || !all_reducing_.empty() || !copying_to_host_.empty()) advance();
}

void Reducer::forget_targets() {
  for (auto* stage : {&filling_, &scattering_, &all_reducing_, &copying_to_host_}) {
    for (Bucket& bucket : *stage) {
      for (Entry& entry : bucket.entries) entry.item.target = at::Tensor();
    }
  }
}

void Reducer::send_filling() {
  if (filling_.empty()) return;
  // Only once for these buckets, though sending them may have to be tried again.
  if (!advanced_) advance();
  advanced_ = true;
  for (; !filling_.empty(); filling_.pop_front()) {
    scatter(filling_.front());
    scattering_.push_back(std::move(filling_.front()));
  }
  filling_bytes_ = 0;
  advanced_ = false;
}

void Reducer::scatter(Bucket& bucket) {
  RowSets sets(1);
  int64_t shared_size = 0;
  for (Entry& entry : bucket.entries) {
    if (needs_no_packing(entry.split(), bucket.dtype)) {
      entry.set = sets.size();
      sets.push_back(rows_for(entry, bucket.dtype));
    } else {
      entry.offset = std::exchange(shared_size, shared_size + entry.split().row_size());
    }
  }
  tensor::Pool& pool = *bucket.entries.front().context.pool;
  sets[0] = pool.empty({position_.shards, shared_size}, bucket.dtype, device_);
  for (Entry& entry : bucket.entries) {
    const at::Tensor full = std::move(entry.item.gradient);
    if (entry.set != 0) continue;
    const tensor::Split& split = entry.split();
    if (const size_t element = sets[0].element_size();
        full.defined() && full.scalar_type() == bucket.dtype && tensor::is_plain_memory(full) &&
        split.can_copy_bytes(device_, element)) {
      split.copy_bytes(static_cast<std::byte*>(sets[0].mutable_data_ptr()) + entry.offset * element,
                       shared_size, static_cast<const std::byte*>(full.const_data_ptr()),
                       split.row_size(), element);
      continue;
    }
    const at::Tensor rows =
        tensor::reinterpret(sets[0], bucket.dtype, {position_.shards, entry.split().row_size()},
                            {shared_size, 1}, entry.offset);
    full.defined() ? entry.split().pack(full, rows) : static_cast<void>(rows.zero_());
  }
  bucket.wait = within_.reduce_scatter(std::move(sets), pool);
}

/// The gradient itself, if it can be sent as it lies.
at::Tensor Reducer::rows_for(Entry& entry, at::ScalarType dtype) const {
  const at::Tensor& full = entry.item.gradient;
  const std::array<int64_t, 2> shape = {position_.shards, entry.split().row_size()};
  if (full.defined() && full.is_contiguous() && full.scalar_type() == dtype &&
      full.numel() == shape[0] * shape[1]) {
    return full.view(shape);
  }
  at::Tensor rows = entry.context.pool->empty(shape, dtype, device_);
  full.defined() ? entry.split().pack(full, rows) : static_cast<void>(rows.zero_());
  return rows;
}

void Reducer::advance() {
  for (auto* stage : {&copying_to_host_, &all_reducing_}) {
    for (; !stage->empty(); stage->pop_front()) finish(stage->front(), stage->front().wait());
  }
  for (; !scattering_.empty(); scattering_.pop_front()) {
    Bucket& bucket = scattering_.front();
    position_.replicas == 1 ? finish(bucket, bucket.wait())
                            : start_all_reduce(bucket, bucket.wait());
  }
}

void Reducer::Entry::add_up(const Addends& sums, const at::Tensor& target, bool accumulate) const {
  if (numel == 0) return;
  const double factor = sums.scale * scale;
  if (!target.is_cpu()) {
    const at::Tensor term = sums.terms.at(0).narrow(0, offset, numel).view(target.sizes());
    accumulate ? target.add_(term, factor) : target.copy_(term).mul_(factor);
    return;
  }
  c10::SmallVector<const std::byte*, 8> sources;
  for (const at::Tensor& term : sums.terms) {
    sources.push_back(static_cast<const std::byte*>(term.const_data_ptr()) +
                      offset * term.element_size());
  }
  tensor::sum({{sources.data(), sources.size()},
               sums.terms[0].scalar_type(),
               static_cast<std::byte*>(target.mutable_data_ptr()),
               target.scalar_type(),
               numel,
               factor,
               accumulate});
}

void Reducer::start_all_reduce(const Bucket& bucket, const std::vector<Addends>& sums) {
  int64_t size = 0;
  for (const Entry& entry : bucket.entries) size += entry.numel;
  const at::Tensor total =
      bucket.entries.front().context.pool->empty({size}, bucket.dtype, device_);
  Bucket next{.dtype = bucket.dtype};
  int64_t offset = 0;
  for (const Entry& entry : bucket.entries) {
    const at::Tensor sum = total.narrow(0, offset, entry.numel);
    entry.add_up(sums[entry.set], sum, /*accumulate=*/false);
    next.entries.push_back({entry.context, entry.item, 1, 0, offset, entry.numel});
    offset += entry.numel;
    if (!entry.item.target.defined()) continue;
    at::Tensor& held_back = *entry.item.held_back;
    if (held_back.defined()) sum.add_(std::exchange(held_back, {}));
    if (bucket.across_replicas) continue;
    held_back = sum.clone();
    if (!entry.item.accumulate) entry.item.target.zero_();
  }
  if (!bucket.across_replicas) return;
  next.wait = after(size > 0 ? across_.all_reduce(total) : [] {}, {{{total}}});
  all_reducing_.push_back(std::move(next));
}

void Reducer::finish(const Bucket& bucket, const std::vector<Addends>& sums) {
  Bucket offloaded{.dtype = bucket.dtype};
  std::vector<Addends> copies;
  for (const Entry& entry : bucket.entries) {
    const Addends& sum = sums[entry.set];
    const at::Tensor& target = entry.item.target;
    if (!target.defined()) continue;
    if (target.is_cpu() == sum.terms.at(0).is_cpu()) {
      entry.add_up(sum, target, entry.item.accumulate);
      continue;
    }
    offloaded.entries.push_back(
        {entry.context, entry.item, entry.scale, copies.size(), 0, entry.numel});
    const at::Tensor copy = at::empty({entry.numel}, at::dtype(bucket.dtype).pinned_memory(true));
    copy.copy_(sum.terms[0].narrow(0, entry.offset, entry.numel), /*non_blocking=*/true);
    copies.push_back({{copy}, sum.scale});
  }
  if (copies.empty()) return;
  // The host must not read the pinned copies before the stream has written them.
  offloaded.wait = after(tensor::mark_stream(device_), std::move(copies));
  copying_to_host_.push_back(std::move(offloaded));
}

}  // namespace shardkit::comm
