#include "shardkit/tensor/pool.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "shardkit/tensor/memory.h"

namespace shardkit::tensor {
namespace {

/// Below this size malloc reuses memory well.
constexpr size_t kSmallestPooled = size_t{64} << 10;

/// Sixteen sizes to each power of two, so that buckets of changing sizes find each other's blocks.
size_t size_class(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / 16;
  return (bytes + step - 1) / step * step;
}

}  // namespace

struct Pool::Shelves {
  ~Shelves() { clear(); }

  void clear() {
    for (const auto& [bytes, blocks] : std::exchange(free, {})) {
      for (void* block : blocks) munmap(block, bytes);
    }
  }

  std::mutex mutex;
  std::unordered_map<size_t, std::vector<void*>> free;
  pid_t process = getpid();
};

struct Pool::Loan {
  static void give_back(void* context) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
    const std::shared_ptr<Shelves> shelves = loan->shelves.lock();
    // In a forked child the mutex may be held by a thread that is not there.
    if (!shelves || shelves->process != getpid()) {
      munmap(loan->block, loan->bytes);
      return;
    }
    const std::scoped_lock lock(shelves->mutex);
    shelves->free[loan->bytes].push_back(loan->block);
  }

  std::weak_ptr<Shelves> shelves;
  void* block;
  size_t bytes;
};

Pool::Pool() : shelves_(std::make_shared<Shelves>()) {}

at::DataPtr Pool::allocate(size_t bytes, at::Device device) {
  if (!device.is_cpu()) {
    return take_memory(
        at::empty({static_cast<int64_t>(bytes)}, at::TensorOptions(device).dtype(at::kByte)));
  }
  if (bytes < kSmallestPooled) return c10::GetCPUAllocator()->allocate(bytes);

  bytes = size_class(bytes);
  void* block = nullptr;
  {
    const std::scoped_lock lock(shelves_->mutex);
    if (std::vector<void*>& shelf = shelves_->free[bytes]; !shelf.empty()) {
      block = shelf.back();
      shelf.pop_back();
    }
  }
  if (block == nullptr) {
    // Mapped directly, so that long-lived blocks do not pin the heap between activations.
    const auto map = [&] {
      return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    };
    block = map();
    if (block == MAP_FAILED) {
      const std::scoped_lock lock(shelves_->mutex);
      shelves_->clear();
      block = map();
    }
    TORCH_CHECK_WITH(OutOfMemoryError, block != MAP_FAILED, "shardkit cannot allocate ", bytes,
                     " bytes of host memory");
    madvise(block, bytes, MADV_HUGEPAGE);
  }
  return {block, new Loan{shelves_, block, bytes}, Loan::give_back, device};
}

at::Tensor Pool::empty(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  return over(allocate(c10::multiply_integers(shape) * c10::elementSize(dtype), device), shape,
              dtype);
}

bool is_out_of_memory(const std::exception& error) {
  // torch's CPU allocator throws a plain c10::Error.
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         std::string_view(error.what()).find("DefaultCPUAllocator") != std::string_view::npos;
}

at::DataPtr part_of(const at::Tensor& tensor, int64_t offset) {
  c10::StorageImpl* storage = c10::Storage(tensor.storage()).unsafeReleaseStorageImpl();
  return {static_cast<std::byte*>(storage->mutable_data()) + offset, storage,
          [](void* held) { c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(held)); },
          tensor.device()};
}

}  // namespace shardkit::tensor
