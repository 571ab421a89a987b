#include "shardkit/tensor/stream.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

namespace shardkit::tensor {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// A new thread starts on device 0, and an event would open a context there.
void use_device_of(const c10::Event& event) {
  const c10::impl::VirtualGuardImpl guard(event.device_type());
  if (guard.getDevice() != event.device()) guard.setDevice(event.device());
}

}  // namespace

Mark::Mark(c10::Stream stream) : event_(std::make_shared<c10::Event>(stream.device_type())) {
  event_->record(stream);
}

Mark Mark::of_current_stream(c10::Device device) {
  return device.is_cpu() ? Mark() : Mark(current_stream(device));
}

void Mark::wait_on_stream() const {
  if (event_) event_->block(current_stream(event_->device()));
}

void Mark::wait_on_host() const {
  if (!event_) return;
  use_device_of(*event_);
  event_->synchronize();
}

bool Mark::is_done() const {
  if (!event_) return true;
  use_device_of(*event_);
  return event_->query();
}

SideStream::SideStream(c10::Device device) {
  if (device.is_cpu()) return;
  stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
}

void SideStream::follow() const {
  if (!stream_) return;
  const Mark now = Mark::of_current_stream(stream_->device());
  const c10::StreamGuard guard(*stream_);
  now.wait_on_stream();
}

Mark SideStream::run(c10::function_ref<void()> work) const {
  if (!stream_) {
    work();
    return {};
  }
  try {
    const c10::StreamGuard guard(*stream_);
    work();
  } catch (...) {
    Mark(*stream_).wait_on_stream();
    throw;
  }
  return Mark(*stream_);
}

bool is_from_allocator(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() ==
         c10::GetAllocator(storage.device_type())->raw_deleter();
}

void keep_for_current_stream(const at::Tensor& tensor) {
  c10::impl::VirtualGuardImpl(tensor.device().type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), current_stream(tensor.device()));
}

void StreamTurns::begin() {
  if (device_.is_cpu()) return;
  const c10::Stream current = current_stream(device_);
  if (std::ranges::count(streams_, current) == 0) streams_.push_back(current);
  for (const c10::Stream other : streams_) {
    if (other != current) Mark(other).wait_on_stream();
  }
}

void StreamTurns::end() noexcept try {
  if (streams_.size() < 2) return;
  const Mark mine = Mark::of_current_stream(device_);
  for (const c10::Stream other : streams_) {
    const c10::StreamGuard guard(other);
    mine.wait_on_stream();
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  // A device that has failed reports that at its next use.
}

}  // namespace shardkit::tensor
