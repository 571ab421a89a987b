#include "shardkit/tensor/stream.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>

namespace shardkit::tensor {

std::function<void()> mark_stream(c10::Device device) {
  if (device.is_cpu()) return [] {};
  auto event = std::make_shared<c10::Event>(device.type());
  event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return [event, device] {
    // A new thread starts on device 0, and the event would open a context there when it ends.
    c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
    event->synchronize();
  };
}

}  // namespace shardkit::tensor
