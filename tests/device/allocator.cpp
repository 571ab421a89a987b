#include "allocator.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <set>
#include <utility>

namespace checking {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
constexpr int kPoison = 0xff;  ///< A NaN in every floating-point type.

struct Touch {
  int64_t begin = 0;
  int64_t end = 0;
  Access kind = Access::kRead;
  Launch launch;
};

struct Block {
  c10::DataPtr host;
  int64_t bytes = 0;
  StreamId stream = 0;
  std::set<StreamId> recorded;
  std::vector<Touch> touches;
};

struct Download {
  at::Tensor target;  ///< It does not own the memory.
  at::Tensor values;
  Launch launch;
};

struct Memory {
  std::map<uintptr_t, Block> blocks;
  /// By stream: what other streams did to its freed blocks, and may still be doing.
  std::map<StreamId, std::vector<Launch>> on_freed;
  std::map<uintptr_t, std::pair<std::shared_ptr<c10::DataPtr>, size_t>> pinned;
  std::list<Download> downloads;
  int64_t until_failure = -1;
};

Memory& the_memory() {
  static auto* const memory = new Memory;
  return *memory;
}

uintptr_t number_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address);
}

template <typename Map>
auto at_or_below(Map& map, const void* address) {
  const auto above = map.upper_bound(number_of(address));
  return above == map.begin() ? map.end() : std::prev(above);
}

std::string describe(const Launch& launch) {
  return c10::str(launch.name, " on stream ", launch.stream);
}

/// The block that holds these bytes, and where they begin in it.
std::pair<Block&, int64_t> find_block(const void* address, int64_t bytes, const Launch& launch) {
  const auto found = at_or_below(the_memory().blocks, address);
  const bool any = found != the_memory().blocks.end();
  const auto offset = any ? static_cast<int64_t>(number_of(address) - found->first) : 0;
  if (!any || offset + bytes > found->second.bytes) report(describe(launch) + " uses freed memory");
  return {found->second, offset};
}

void touch(Block& block, const Touch& next) {
  const Moment& moment = now(next.launch.stream);
  for (const Touch& last : block.touches) {
    if (last.end <= next.begin || next.end <= last.begin || last.launch.is_before(moment) ||
        (last.kind == Access::kRead && next.kind == Access::kRead)) {
      continue;
    }
    report(c10::str(describe(next.launch), next.kind == Access::kRead ? " reads" : " writes",
                    " memory without waiting for ", describe(last.launch)));
  }
  std::erase_if(block.touches, [&](const Touch& last) {
    const bool covered = next.begin <= last.begin && last.end <= next.end &&
                         (next.kind == Access::kWrite || last.kind == Access::kRead);
    return last.launch.is_before(known_to_host()) || (covered && last.launch.is_before(moment));
  });
  block.touches.push_back(next);
}

void free_block(void* address) {
  const auto locked = lock();
  const Block block = std::move(the_memory().blocks.extract(number_of(address)).mapped());
  for (const Touch& last : block.touches) {
    if (last.launch.stream == block.stream || block.recorded.contains(last.launch.stream)) continue;
    the_memory().on_freed[block.stream].push_back(last.launch);
  }
  count_memory(-block.bytes);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, the_only_device()};
    const auto locked = lock();
    Memory& memory = the_memory();
    const bool fails = memory.until_failure == 0;
    if (memory.until_failure >= 0) --memory.until_failure;
    TORCH_CHECK_WITH(OutOfMemoryError, !fails, "the checking device has no memory");
    const StreamId stream = current_stream();
    for (const Launch& user : std::exchange(memory.on_freed[stream], {})) {
      if (user.is_before(now(stream))) continue;
      report(c10::str("stream ", stream, " may reuse freed memory without waiting for ",
                      describe(user)));
    }
    Block block{c10::GetDefaultCPUAllocator()->allocate(bytes), static_cast<int64_t>(bytes),
                stream};
    std::memset(block.host.get(), kPoison, bytes);
    block.touches.push_back(
        {0, block.bytes, Access::kWrite, {stream, now(stream).of(stream), "its earlier user"}});
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* address = reinterpret_cast<void*>(number_of(block.host.get()) | kDeviceBit);
    count_memory(block.bytes);
    memory.blocks.emplace(number_of(address), std::move(block));
    return {address, address, free_block, the_only_device()};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return free_block; }

  void copy_data(void* to, const void* from, size_t count) const override {
    if (count == 0) return;
    const auto locked = lock();
    const auto bytes = static_cast<int64_t>(count);
    const Launch copy = launch(current_stream(), "copy_", bytes, 0);
    const auto reach = [&](const void* address, Access kind) {
      auto [block, offset] = find_block(address, bytes, copy);
      touch(block, {offset, offset + bytes, kind, copy});
      return static_cast<std::byte*>(block.host.get()) + offset;
    };
    std::memcpy(reach(to, Access::kWrite), reach(from, Access::kRead), count);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory, stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    return {};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override {}
};

/// Like torch's, it keeps a freed block until the copies that use it have finished.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, at::kCPU};
    const auto locked = lock();
    auto block = std::make_shared<c10::DataPtr>(c10::GetDefaultCPUAllocator()->allocate(bytes));
    void* address = block->get();
    the_memory().pinned[number_of(address)] = {std::move(block), bytes};
    return {address, address, forget, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  static void forget(void* address) {
    const auto locked = lock();
    the_memory().pinned.erase(number_of(address));
  }
};

at::Tensor cpu_tensor_like(const at::Tensor& tensor, c10::Storage storage) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

c10::Storage storage_over(c10::DataPtr memory, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(memory), nullptr, false};
}

/// A view of a pinned tensor that keeps the block, but not the tensor's storage, alive.
at::Tensor view_of_pinned(const at::Tensor& tensor) {
  using Owner = std::shared_ptr<c10::DataPtr>;
  void* data = tensor.storage().data_ptr().get();
  auto* owner = new Owner(at_or_below(the_memory().pinned, data)->second.first);
  c10::DataPtr memory(data, owner, [](void* held) { delete static_cast<Owner*>(held); }, at::kCPU);
  return cpu_tensor_like(tensor, storage_over(std::move(memory), tensor.storage().nbytes()));
}

/// Calls `visit(begin, end)` for runs of bytes in the storage that cover the tensor. They are exact
/// if it is a few rows with gaps between them.
template <typename Visit>
void for_each_run(const at::Tensor& tensor, Visit visit) {
  constexpr int64_t kMostRows = 16;
  int64_t span = 1;
  int64_t rows = 1;
  int64_t step = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    span += (tensor.size(d) - 1) * tensor.stride(d);
    if (tensor.size(d) > 1 && tensor.stride(d) > step) {
      std::tie(rows, step) = std::pair(tensor.size(d), tensor.stride(d));
    }
  }
  if (rows > kMostRows || span - (rows - 1) * step >= step) rows = 1;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t begin = tensor.storage_offset() + row * step;
    visit(begin * tensor.element_size(),
          (begin + span - (rows - 1) * step) * tensor.element_size());
  }
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  const auto begin = [](const at::Tensor& t) { return number_of(t.const_data_ptr()); };
  return begin(a) < begin(b) + b.nbytes() && begin(b) < begin(a) + a.nbytes();
}

at::Tensor bytes_of(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().reshape(-1).contiguous().view(at::kByte);
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

void record_stream(const c10::DataPtr& memory, StreamId stream) {
  const auto locked = lock();
  // CUDA's allocator passes over a pointer that is not its own, too.
  if (memory.get_deleter() != free_block) return;
  the_memory().blocks.at(number_of(memory.get())).recorded.insert(stream);
}

bool fail_allocation_after(int64_t count) {
  const auto locked = lock();
  return std::exchange(the_memory().until_failure, count) >= 0;
}

c10::Allocator* pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  const auto locked = lock();
  const auto found = at_or_below(the_memory().pinned, address);
  return found != the_memory().pinned.end() &&
         number_of(address) < found->first + found->second.second;
}

at::Tensor access(const at::Tensor& tensor, Access kind, const Launch& launch) {
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
  const c10::Storage& storage = tensor.storage();
  const void* address = kind == Access::kWrite ? storage.mutable_data() : storage.data();
  const auto found = find_block(address, static_cast<int64_t>(storage.nbytes()), launch);
  for_each_run(tensor, [&](int64_t begin, int64_t end) {
    touch(found.first, {found.second + begin, found.second + end, kind, launch});
  });
  void* host = static_cast<std::byte*>(found.first.host.get()) + found.second;
  return cpu_tensor_like(tensor, storage_over({host, at::kCPU}, storage.nbytes()));
}

void download_later(const at::Tensor& target, const at::Tensor& values, const Launch& launch) {
  target.storage().mutable_data();
  std::list<Download>& downloads = the_memory().downloads;
  const auto download =
      downloads.insert(downloads.end(), {view_of_pinned(target), values.clone(), launch});
  if (target.is_non_overlapping_and_dense()) {
    std::memset(download->target.mutable_data_ptr(), kPoison, target.nbytes());
  }
  when_known(launch, [download] {
    download->target.copy_(download->values);
    the_memory().downloads.erase(download);
  });
}

at::Tensor upload_later(const at::Tensor& source, const Launch& launch) {
  const at::Tensor view = view_of_pinned(source);
  bool is_target = false;
  for (const Download& download : the_memory().downloads) {
    if (!overlap(download.target, view)) continue;
    if (!download.launch.is_before(now(launch.stream))) {
      report(describe(launch) + " reads pinned memory without waiting for " +
             describe(download.launch));
    }
    download.target.copy_(download.values);
    is_target = true;
  }
  const at::Tensor values = view.clone();
  if (is_target) return values;
  when_known(launch, [view, values, launch] {
    if (bytes_of(view).equal(bytes_of(values))) return;
    report("the host wrote to pinned memory without waiting for " + describe(launch));
  });
  return values;
}

}  // namespace checking
