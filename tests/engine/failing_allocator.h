#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>

#include <cstddef>
#include <thread>

namespace shardkit::testing {

/// While it lives, one of this thread's allocations of tensors fails, as on a GPU that is full.
class FailingAllocator {
 public:
  /// `successes` come first. If it is negative, none fails.
  explicit FailingAllocator(int successes) : successes_(successes) {
    proxy().left = successes;
    c10::SetCPUAllocator(&proxy(), kPriority);
  }
  FailingAllocator(const FailingAllocator&) = delete;
  FailingAllocator& operator=(const FailingAllocator&) = delete;
  ~FailingAllocator() {
    proxy().left = -1;
    c10::SetCPUAllocator(proxy().real, kPriority);
  }

  [[nodiscard]] bool has_failed() const { return successes_ >= 0 && proxy().left < 0; }

 private:
  static constexpr uint8_t kPriority = 100;

  struct Proxy final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
      if (std::this_thread::get_id() == thread && left >= 0) {
        --left;
        TORCH_CHECK_WITH(OutOfMemoryError, left >= 0, "no memory");
      }
      return real->allocate(bytes);
    }
    [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return real->raw_deleter(); }
    void copy_data(void* to, const void* from, size_t bytes) const override {
      default_copy_data(to, from, bytes);
    }

    c10::Allocator* real = c10::GetCPUAllocator();
    std::thread::id thread = std::this_thread::get_id();
    int left = -1;
  };

  /// Tensors keep a pointer to their allocator.
  static Proxy& proxy() {
    static Proxy instance;
    return instance;
  }

  int successes_;
};

}  // namespace shardkit::testing
