#include "shardkit/comm/reducer.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/stream.h"
#include "shardkit/tensor/sum.h"

namespace shardkit::comm {
namespace {

/// `target` is contiguous, and lies where the terms do.
void add_up(const Addends& sum, const at::Tensor& target, bool accumulate) {
  if (target.numel() == 0) return;
  if (!target.is_cpu()) {
    const at::Tensor term = sum.terms.at(0).view(target.sizes());
    accumulate ? target.add_(term, sum.scale) : target.copy_(term).mul_(sum.scale);
    return;
  }
  std::vector<const std::byte*> sources;
  for (const at::Tensor& term : sum.terms) {
    sources.push_back(static_cast<const std::byte*>(term.const_data_ptr()));
  }
  tensor::sum({sources, sum.terms[0].scalar_type(),
               static_cast<std::byte*>(target.mutable_data_ptr()), target.scalar_type(),
               target.numel(), sum.scale, accumulate});
}

}  // namespace

void Reducer::add(const Origin& origin, Reduction reduction) {
  for (Reduction::Item& item : reduction.items) {
    const ParamSpec& spec = (*origin.specs)[item.param];
    auto bucket = std::ranges::find_if(filling_, [&](const Bucket& candidate) {
      return candidate.dtype == spec.reduce_dtype &&
             candidate.across_replicas == reduction.across_replicas;
    });
    if (bucket == filling_.end()) {
      bucket = filling_.insert(bucket, {spec.reduce_dtype, reduction.across_replicas});
    }
    bucket->entries.push_back({.origin = origin,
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

void Reducer::settle() {
  send_filling();
  while (!scattering_.empty() || !crossing_.empty() || !landing_.empty()) advance();
}

void Reducer::forget_targets() {
  for (auto* stage : {&filling_, &scattering_, &crossing_, &landing_}) {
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
    if (travels_alone(entry.split(), bucket.dtype)) {
      entry.set = sets.size();
      sets.push_back(rows_for(entry, bucket.dtype));
    } else {
      entry.offset = std::exchange(shared_size, shared_size + entry.split().row_size());
    }
  }
  tensor::Pool& pool = *bucket.entries.front().origin.pool;
  sets[0] = pool.empty({position_.shards, shared_size}, bucket.dtype, device_);
  for (Entry& entry : bucket.entries) {
    const at::Tensor whole = std::move(entry.item.whole);
    if (entry.set != 0) continue;
    const at::Tensor rows =
        tensor::reinterpret(sets[0], bucket.dtype, {position_.shards, entry.split().row_size()},
                            {shared_size, 1}, entry.offset);
    whole.defined() ? entry.split().pack(whole, rows) : static_cast<void>(rows.zero_());
  }
  bucket.scattered = within_.reduce_scatter(std::move(sets), pool);
}

/// The gradient itself, if it can be sent as it lies.
at::Tensor Reducer::rows_for(Entry& entry, at::ScalarType dtype) const {
  const at::Tensor& whole = entry.item.whole;
  const std::array<int64_t, 2> shape = {position_.shards, entry.split().row_size()};
  if (whole.defined() && whole.is_contiguous() && whole.scalar_type() == dtype &&
      whole.numel() == shape[0] * shape[1]) {
    return whole.view(shape);
  }
  at::Tensor rows = entry.origin.pool->empty(shape, dtype, device_);
  whole.defined() ? entry.split().pack(whole, rows) : static_cast<void>(rows.zero_());
  return rows;
}

void Reducer::advance() {
  for (; !landing_.empty(); landing_.pop_front()) {
    landing_.front().arrived();
    for (const Entry& entry : landing_.front().entries) {
      if (!entry.item.target.defined()) continue;
      add_up({{entry.sum}, entry.scale}, entry.item.target, entry.item.accumulate);
    }
  }
  for (; !crossing_.empty(); crossing_.pop_front()) {
    crossing_.front().arrived();
    std::vector<Addends> sums;
    for (const Entry& entry : crossing_.front().entries) sums.push_back({{entry.sum}});
    finish(crossing_.front(), sums);
  }
  for (; !scattering_.empty(); scattering_.pop_front()) take_sums(scattering_.front());
}

void Reducer::take_sums(Bucket& bucket) {
  const std::vector<Addends> by_set = bucket.scattered();
  std::vector<Addends> sums;
  for (const Entry& entry : bucket.entries) {
    Addends& sum = sums.emplace_back(Addends{{}, by_set[entry.set].scale * entry.scale});
    for (const at::Tensor& term : by_set[entry.set].terms) {
      sum.terms.push_back(
          tensor::reinterpret(term, bucket.dtype, {entry.numel}, {1}, entry.offset));
    }
  }
  position_.replicas == 1 ? finish(bucket, sums) : start_crossing(bucket, sums);
}

void Reducer::start_crossing(Bucket& bucket, const std::vector<Addends>& sums) {
  int64_t size = 0;
  for (const Entry& entry : bucket.entries) size += entry.numel;
  const at::Tensor total = bucket.entries.front().origin.pool->empty({size}, bucket.dtype, device_);
  int64_t offset = 0;
  for (size_t i = 0; i < sums.size(); ++i) {
    Entry& entry = bucket.entries[i];
    entry.sum = total.narrow(0, std::exchange(offset, offset + entry.numel), entry.numel);
    add_up(sums[i], entry.sum, /*accumulate=*/false);
    if (!entry.item.target.defined()) continue;
    at::Tensor& held_back = *entry.item.held_back;
    if (held_back.defined()) entry.sum.add_(std::exchange(held_back, {}));
    if (bucket.across_replicas) continue;
    held_back = entry.sum.clone();
    if (!entry.item.accumulate) entry.item.target.zero_();
  }
  if (!bucket.across_replicas) return;
  bucket.arrived = size > 0 ? across_.all_reduce(total) : [] {};
  bucket.scattered = nullptr;
  crossing_.push_back(std::move(bucket));
}

void Reducer::finish(const Bucket& bucket, const std::vector<Addends>& sums) {
  std::vector<Entry> offloaded;
  for (size_t i = 0; i < sums.size(); ++i) {
    const Reduction::Item& item = bucket.entries[i].item;
    if (!item.target.defined()) continue;
    if (item.target.is_cpu() == device_.is_cpu()) {
      add_up(sums[i], item.target, item.accumulate);
      continue;
    }
    Entry& entry = offloaded.emplace_back(bucket.entries[i]);
    entry.sum = at::empty({entry.numel}, at::dtype(bucket.dtype).pinned_memory(true));
    entry.sum.copy_(sums[i].terms.at(0), /*non_blocking=*/true);
    entry.scale = sums[i].scale;
  }
  if (offloaded.empty()) return;
  // The host must not read the pinned copies before the stream has written them.
  landing_.push_back({.entries = std::move(offloaded), .arrived = tensor::mark_stream(device_)});
}

}  // namespace shardkit::comm
