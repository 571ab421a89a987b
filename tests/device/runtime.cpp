// The checking device's streams, events and generator, as torch asks for them.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <atomic>

#include "device.h"

namespace checking {
namespace {

std::atomic<bool> holding = false;

c10::Stream as_stream(StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, the_only_device(), id);
}

/// An event is a Moment.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] at::DeviceType type() const override { return kDeviceType; }
  [[nodiscard]] at::DeviceIndex deviceCount() const noexcept override { return 1; }
  [[nodiscard]] at::Device getDevice() const override { return the_only_device(); }
  at::Device exchangeDevice(at::Device /*device*/) const override { return the_only_device(); }
  void setDevice(at::Device /*device*/) const override {}
  void uncheckedSetDevice(at::Device /*device*/) const noexcept override {}

  [[nodiscard]] c10::Stream getStream(at::Device /*device*/) const override {
    return as_stream(current_stream());
  }
  [[nodiscard]] c10::Stream getDefaultStream(at::Device /*device*/) const override {
    return as_stream(0);
  }
  [[nodiscard]] c10::Stream getNewStream(at::Device /*device*/, int /*priority*/) const override {
    const auto locked = lock();
    return as_stream(new_stream());
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(at::Device device,
                                                    bool /*high*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return as_stream(std::exchange(current_stream(), stream.id()));
  }

  void destroyEvent(void* event, at::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Moment*>(event);
  }
  void record(void** event, const c10::Stream& stream, at::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const auto locked = lock();
    if (*event == nullptr) *event = new Moment;
    *static_cast<Moment*>(*event) = now(stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    const auto locked = lock();
    if (event != nullptr) stream_waits(stream.id(), *static_cast<Moment*>(event));
  }
  /// An answer orders nothing, or a thread that polls would hide races.
  bool queryEvent(void* /*event*/) const override { return link() != Link::kSilent; }
  void synchronizeEvent(void* event) const override {
    holding.wait(true);
    const auto locked = lock();
    if (event != nullptr) host_waits(*static_cast<Moment*>(event));
  }
  [[nodiscard]] bool queryStream(const c10::Stream& /*stream*/) const override {
    return queryEvent(nullptr);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const auto locked = lock();
    host_waits(now(stream.id()));
  }
  void synchronizeDevice(at::DeviceIndex /*index*/) const override {
    const auto locked = lock();
    host_waits_for_device();
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream.id());
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(at::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] at::DeviceIndex deviceCount() const override { return 1; }
  [[nodiscard]] at::DeviceIndex getCurrentDevice() const override { return 0; }
  void setCurrentDevice(at::DeviceIndex /*index*/) const override {}
  at::DeviceIndex exchangeDevice(at::DeviceIndex /*index*/) const override { return 0; }
  at::DeviceIndex maybeExchangeDevice(at::DeviceIndex /*index*/) const override { return 0; }

  /// The kernels are the CPU's, and so are the random numbers.
  [[nodiscard]] const at::Generator& getDefaultGenerator(at::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  [[nodiscard]] at::Generator getNewGenerator(at::DeviceIndex /*index*/) const override {
    return at::detail::createCPUGenerator();
  }

  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DataPtr memory = device_allocator()->allocate(bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
      device_allocator()->copy_data(memory.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

void hold_event_waits(bool hold) {
  holding = hold;
  holding.notify_all();
}

void register_device() {
  c10::register_privateuse1_backend("checking");
  c10::SetAllocator(kDeviceType, device_allocator());
  const c10::impl::DeviceGuardImplRegistrar guard(kDeviceType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_operators();
}

}  // namespace checking
