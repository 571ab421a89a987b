#include "shardkit/checkpoint/staging.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/memory.h"
#include "shardkit/tensor/stream.h"

namespace shardkit::checkpoint {
namespace {

/// Sets what makes a write to the tensor wait, if that can be.
bool can_be_read_beside(const at::Tensor& source) {
  return !source.is_cpu() && tensor::is_from_allocator(source.storage()) &&
         tensor::set_tripwire(source.storage());
}

/// For two that start at the same place in one storage.
bool is_tied(const state::LocalTensor& a, const state::LocalTensor& b) {
  const auto place = [](const state::Part& part) { return std::tie(part.box, part.local_offsets); };
  return a.local.sizes() == b.local.sizes() && a.local.strides() == b.local.strides() &&
         a.local.dtype() == b.local.dtype() && a.local.is_conj() == b.local.is_conj() &&
         a.local.is_neg() == b.local.is_neg() && a.shape == b.shape && a.sharded == b.sharded &&
         a.role == b.role && std::ranges::equal(a.parts, b.parts, {}, place, place);
}

/// Gives the leaves that are one tensor the position of the first.
void share_tied_leaves(state::StateDict& dict) {
  std::multimap<std::pair<const void*, int64_t>, size_t> firsts;
  format::map_tensors(dict.tree, [&](size_t position) {
    const state::LocalTensor& tensor = dict.tensors.at(position);
    if (!tensor.local.has_storage() || tensor.local.is_nested()) return position;
    const std::pair<const void*, int64_t> start(tensor.local.storage().unsafeGetStorageImpl(),
                                                tensor.local.storage_offset());
    for (auto [other, end] = firsts.equal_range(start); other != end; ++other) {
      if (is_tied(dict.tensors[other->second], tensor)) return other->second;
    }
    return firsts.emplace(start, position)->second;
  });
}

std::vector<int64_t> identity_of(const at::Tensor& tensor) {
  std::vector<int64_t> identity{reinterpret_cast<intptr_t>(tensor.storage().unsafeGetStorageImpl()),
                                tensor.storage_offset(),
                                static_cast<int64_t>(tensor.scalar_type()),
                                static_cast<int64_t>(tensor.is_conj()),
                                static_cast<int64_t>(tensor.is_neg()),
                                tensor.is_inference() ? 0 : tensor._version()};
  identity.insert(identity.end(), tensor.sizes().begin(), tensor.sizes().end());
  identity.insert(identity.end(), tensor.strides().begin(), tensor.strides().end());
  return identity;
}

std::vector<Arena::Place> place_in_one_block(
    std::span<const int64_t> sizes, const std::function<io::MutableBytes(int64_t)>& reserve) {
  std::vector<Arena::Place> places;
  int64_t total = 0;
  for (const int64_t size : sizes)
    places.push_back({{}, std::exchange(total, total + tensor::align(size))});
  const at::Tensor block = at::from_blob(reserve(total).data(), {total}, at::kByte);
  for (Arena::Place& place : places) place.block = block;
  return places;
}

}  // namespace

store::Snapshot Staging::take(state::StateDict dict, const StagingOptions& options) {
  const bool copy_all = options.copy_all;
  const bool may_differ = options.may_differ;
  struct Copy {
    at::Tensor source;
    store::Piece* piece;
    bool is_buffer;
  };
  const at::NoGradGuard no_grad;
  store::Snapshot snapshot{.tensors = std::vector<store::LocalTensor>(dict.tensors.size()),
                           .values_may_differ = may_differ};
  std::vector<Copy> copies;
  std::unordered_set<at::Device> devices;
  share_tied_leaves(dict);
  format::for_each_tensor(dict.tree, [&](const std::string& path, const format::Value& node) {
    const state::LocalTensor& held = dict.leaf(node);
    store::LocalTensor& out = snapshot.tensors[node.tensor_index()];
    if (!out.pieces.empty()) return;
    held.check_storable(path);
    if (held.local.is_meta()) fail(quote(path), " is on the meta device and has no values to save");
    out = {*tensor::to_dtype(held.local.scalar_type()),
           held.shape,
           {},
           held.role == state::Role::kBuffer || (may_differ && !held.sharded)};
    out.pieces.reserve(held.parts.size());
    for (const state::Part& part : held.parts) {
      if (part.box.empty()) continue;
      at::Tensor view = held.view(part, part.box);
      store::Piece& piece = out.pieces.emplace_back(store::Piece{part.box});
      if (!copy_all && tensor::is_plain_memory(view)) {
        piece.data = static_cast<const std::byte*>(view.const_data_ptr());
        borrowed_.push_back(std::move(view));
        continue;
      }
      if (!view.is_cpu()) devices.insert(view.device());
      copies.push_back({view, &piece, held.role == state::Role::kBuffer});
    }
  });

  std::vector<int64_t> sizes;
  for (const Copy& copy : copies) sizes.push_back(static_cast<int64_t>(copy.source.nbytes()));
  const std::vector<Arena::Place> places =
      options.reserve && devices.empty()
          ? place_in_one_block(sizes, options.reserve)
          : memory_.reserve(sizes, /*pinned=*/copy_all && !devices.empty());
  const auto target_of = [&](size_t i) {
    return static_cast<std::byte*>(places[i].block.mutable_data_ptr()) + places[i].offset;
  };
  const auto copy_out = [&](size_t i) {
    const at::Tensor& source = copies[i].source;
    const auto& [block, offset] = places[i];
    if (tensor::is_plain_memory(source)) {
      std::memcpy(target_of(i), source.const_data_ptr(), source.nbytes());
    } else {
      // A view of the allocation, so that the allocator of pinned memory knows of the copy.
      block.narrow(0, offset, sizes[i])
          .view(source.scalar_type())
          .view(source.sizes())
          .copy_(source, /*non_blocking=*/true);
    }
  };
  std::map<std::vector<int64_t>, const std::byte*> earlier;
  if (earlier_ = options.earlier; earlier_) {
    for (const StagedCopies::Copy& copy : earlier_->copies)
      earlier.emplace(copy.identity, copy.data);
  }
  to_lend_.clear();
  std::unordered_map<at::Device, std::vector<size_t>> beside;
  for (size_t i = 0; i < copies.size(); ++i) {
    const at::Tensor& source = copies[i].source;
    copies[i].piece->data = target_of(i);
    if (options.reserve)
      to_lend_.push_back(
          {source.storage().getWeakStorageImpl(), identity_of(source), target_of(i)});
    if (const auto same = earlier_ ? earlier.find(identity_of(source)) : earlier.end();
        same != earlier.end()) {
      deferred_.emplace_back(io::Bytes(same->second, source.nbytes()), target_of(i));
      continue;
    }
    // The next forward may write to a buffer, and would then wait for everything.
    const bool later = copy_all && !copies[i].is_buffer && can_be_read_beside(source);
    later ? beside[source.device()].push_back(i) : copy_out(i);
  }
  for (const at::Device device : devices) {
    const tensor::SideStream stream(device);
    stream.follow();
    downloads_.push_back(stream.run([&] {
      for (const size_t i : beside[device]) {
        copy_out(i);
        tensor::keep_for_current_stream(copies[i].source);
      }
    }));
    readings_.emplace_back(downloads_.back());
  }
  snapshot.tree = std::move(dict.tree);
  return snapshot;
}

std::shared_ptr<const StagedCopies> Staging::lend(std::shared_ptr<void> owner,
                                                  std::shared_future<void> ready) {
  return std::make_shared<StagedCopies>(std::exchange(to_lend_, {}), std::move(owner),
                                        std::move(ready));
}

void Staging::finish_copies() {
  const std::shared_ptr<const StagedCopies> earlier = std::move(earlier_);
  const auto deferred = std::exchange(deferred_, {});
  if (earlier) earlier->ready.get();
  for (const auto& [bytes, target] : deferred) std::memcpy(target, bytes.data(), bytes.size());
  for (const tensor::Mark& mark : std::exchange(downloads_, {})) mark.wait_on_host();
  readings_.clear();
}

}  // namespace shardkit::checkpoint
