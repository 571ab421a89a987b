#include "shardkit/comm/gather_bucket.h"

#include <ATen/ATen.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "shardkit/tensor/memory.h"

namespace shardkit::comm {

bool needs_no_packing(const tensor::Split& split, at::ScalarType dtype) {
  constexpr size_t kRowBytes = size_t{256} << 10;
  return split.rows_are_contiguous() && split.row_size() * c10::elementSize(dtype) >= kRowBytes;
}

namespace {

int64_t row_bytes_of(const ParamSpec& spec) {
  return spec.gathered_bytes(spec.split.row_size());
}

}  // namespace

GatherBucket::~GatherBucket() try {
  copied_.wait_on_stream();
  free_shared_buffer();
} catch (const std::exception&) {
  return;  // A device that has failed reports that at its next use.
}

size_t GatherBucket::add(Specs specs, std::vector<at::Tensor> shards) {
  Member member{std::move(specs), std::move(shards)};
  member.places.reserve(member.shards.size());
  int64_t unit_bytes = 0;
  for (const ParamSpec& spec : *member.specs) unit_bytes += row_bytes_of(spec);
  for (const ParamSpec& spec : *member.specs) {
    const int64_t bytes = row_bytes_of(spec);
    if (!spec.int8_weights && needs_no_packing(spec.split, spec.compute_dtype) &&
        (device_.is_cpu() || 2 * bytes > unit_bytes)) {
      member.places.push_back({row_bytes_.size(), 0});
      row_bytes_.push_back(bytes);
    } else {
      member.places.push_back({0, row_bytes_[0], member.unpacked_bytes});
      // As a device's allocator would align a tensor of its own.
      constexpr int64_t kAlignment = 256;
      const int64_t whole =
          position_.shards *
          std::max<int64_t>(bytes, spec.split.row_size() * c10::elementSize(spec.compute_dtype));
      member.unpacked_bytes += (whole + kAlignment - 1) / kAlignment * kAlignment;
      row_bytes_[0] += tensor::align(bytes);
    }
  }
  members_.push_back(std::move(member));
  return members_.size() - 1;
}

void GatherBucket::allocate(size_t first_set, size_t end_set) {
  sets_.resize(row_bytes_.size());
  for (size_t set = first_set; set < end_set; ++set) {
    sets_[set].reset();
    sets_[set] = pool_->empty({position_.shards, row_bytes_[set]}, at::kByte, device_);
  }
}

void GatherBucket::free_shared_buffer() {
  if (sets_.empty() || !sets_[0].defined()) return;
  stream_.follow();
  sets_[0].reset();
}

at::Tensor GatherBucket::rows_of(const ParamSpec& spec, Place place) const {
  const auto element = static_cast<int64_t>(c10::elementSize(spec.compute_dtype));
  return tensor::reinterpret(sets_[place.set], spec.compute_dtype,
                             {position_.shards, spec.split.row_size()},
                             {row_bytes_[place.set] / element, 1}, place.offset / element);
}

at::Tensor GatherBucket::wire_of(const ParamSpec& spec, Place place) const {
  return sets_[0].narrow(1, place.offset, row_bytes_of(spec));
}

void GatherBucket::unpack(const ParamSpec& spec, Place place, const at::Tensor& block) const {
  const tensor::Split& split = spec.split;
  const auto in_block = [&](at::IntArrayRef shape) {
    return tensor::over(tensor::part_of(block, place.unpacked), shape, spec.compute_dtype);
  };
  if (!spec.int8_weights) return split.unpack(rows_of(spec, place), in_block(split.shape()));
  const std::array<int64_t, 2> shape = {position_.shards, split.row_size()};
  const at::Tensor rows = split.rows_are_contiguous()
                              ? in_block(shape)
                              : pool_->empty(shape, spec.compute_dtype, device_);
  tensor::decode_int8(wire_of(spec, place), rows);
  if (!split.rows_are_contiguous()) split.unpack(rows, in_block(split.shape()));
}

tensor::Mark GatherBucket::start(ShardCollectives& replica) {
  allocate(1, row_bytes_.size());
  if (sets_.size() > 1) stream_.follow();
  copied_ = stream_.run([&] {
    allocate(0, 1);
    copy_in();
    wait_ = replica.all_gather(sets_);
  });
  if (!device_.is_cpu()) reading_.emplace(copied_);
  return copied_;
}

void GatherBucket::copy_in() {
  std::vector<at::Tensor> own_rows;
  std::vector<at::Tensor> shards;
  for (const Member& member : members_) {
    for (size_t i = 0; i < member.shards.size(); ++i) {
      const at::Tensor& shard = member.shards[i];
      if (shard.numel() == 0) continue;
      const ParamSpec& spec = (*member.specs)[i];
      const at::ScalarType dtype = spec.compute_dtype;
      if (spec.int8_weights) {
        tensor::encode_int8(
            shard.to(device_, dtype, /*non_blocking=*/true).contiguous().view({1, -1}),
            wire_of(spec, member.places[i]).narrow(0, position_.shard(), 1));
        continue;
      }
      const auto [set, offset, unpacked] = member.places[i];
      const int64_t first_byte = position_.shard() * row_bytes_[set] + offset;
      if (shard.scalar_type() == dtype && device_.is_cpu() && tensor::is_plain_memory(shard) &&
          shard.nbytes() <= tensor::kLargestPlainCopy) {
        std::memcpy(bytes_of(set) + first_byte, shard.const_data_ptr(), shard.nbytes());
        continue;
      }
      own_rows.push_back(tensor::reinterpret(
          sets_[set], dtype, shard.sizes(), c10::contiguous_strides(shard.sizes()),
          first_byte / static_cast<int64_t>(c10::elementSize(dtype))));
      shards.push_back(shard);
    }
  }
  tensor::copy_each(own_rows, shards);
}

void GatherBucket::keep_slices(int count, std::shared_ptr<RowSets> slices) {
  wait_ = [this, count, arrived = std::move(wait_), slices = std::move(slices)] {
    arrived();
    for (const at::Tensor& rows : sets_) {
      slices->push_back(rows.view({count, rows.numel() / count})[position_.rank % count].clone());
    }
  };
}

void GatherBucket::start_from_slices(ShardCollectives& neighbours, int count,
                                     const RowSets& slices) {
  allocate(0, row_bytes_.size());
  RowSets recut;
  for (size_t set = 0; set < sets_.size(); ++set) {
    recut.push_back(sets_[set].view({count, slices.at(set).numel()}));
    recut.back()[position_.rank % count].copy_(slices[set]);
  }
  wait_ = neighbours.all_gather(std::move(recut));
}

void GatherBucket::wait() {
  if (!wait_) return;
  std::exchange(copied_, {}).wait_on_stream();
  reading_.reset();
  wait_();
  wait_ = nullptr;
}

void GatherBucket::unpack_on_device() {
  std::vector<at::Tensor> outputs;
  std::vector<int64_t> widths;
  const auto add_output = [&](const at::Tensor& memory, int64_t offset, int64_t width) {
    if (width == 0) return;
    outputs.push_back(
        tensor::reinterpret(memory, at::kByte, {position_.shards, width}, {width, 1}, offset));
    widths.push_back(width);
  };
  const at::Tensor padding = pool_->empty({position_.shards, tensor::align(1)}, at::kByte, device_);
  std::vector<std::function<void()>> by_themselves;
  for (Member& member : members_) {
    member.block = pool_->empty({member.unpacked_bytes}, at::kByte, device_);
    for (size_t i = 0; i < member.places.size(); ++i) {
      const Place place = member.places[i];
      if (place.set != 0) continue;
      const ParamSpec& spec = (*member.specs)[i];
      const int64_t bytes = row_bytes_of(spec);
      // The launch takes every byte. Those that need more than a copy are overwritten below.
      add_output(member.block, place.unpacked, bytes);
      add_output(padding, 0, tensor::align(bytes) - bytes);
      if (spec.split.rows_are_contiguous() && !spec.int8_weights) continue;
      by_themselves.emplace_back([&, place] { unpack(spec, place, member.block); });
    }
  }
  if (!outputs.empty()) at::split_with_sizes_copy_out(outputs, sets_[0], widths, 1);
  for (const auto& unpack_one : by_themselves) unpack_one();
  free_shared_buffer();
}

std::vector<at::DataPtr> GatherBucket::take(size_t unit) {
  wait();
  Member& member = members_[unit];
  if (!device_.is_cpu() && sets_[0].defined()) unpack_on_device();
  const at::Tensor block = device_.is_cpu()
                               ? pool_->empty({member.unpacked_bytes}, at::kByte, device_)
                               : std::move(member.block);
  std::vector<at::DataPtr> unsharded;
  unsharded.reserve(member.places.size());
  for (size_t i = 0; i < member.places.size(); ++i) {
    const Place place = member.places[i];
    if (place.set != 0) {
      unsharded.push_back(tensor::take_memory(sets_[place.set]));
      continue;
    }
    const ParamSpec& spec = (*member.specs)[i];
    const tensor::Split& split = spec.split;
    const size_t element = c10::elementSize(spec.compute_dtype);
    void* memory = unsharded.emplace_back(tensor::part_of(block, place.unpacked)).get();
    if (!device_.is_cpu()) continue;
    if (!spec.int8_weights && split.can_copy_bytes(device_, element)) {
      split.copy_bytes(static_cast<std::byte*>(memory), split.row_size(),
                       bytes_of(0) + place.offset, row_bytes_[0] / static_cast<int64_t>(element),
                       element);
    } else {
      unpack(spec, place, block);
    }
  }
  return unsharded;
}

}  // namespace shardkit::comm
