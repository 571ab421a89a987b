#pragma once

// A device for tests, with CUDA's rules for streams, memory and pinned copies, and NCCL's for
// collectives. An access that those rules leave unordered fails at once, whatever the timing.

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "allocator.h"

namespace checking {

/// Makes it torch's accelerator, under the name "checking". It must come before the first backward.
void register_device();
void register_operators();
/// While it is on, a host that waits for an event stays there, as if the work took long.
void hold_event_waits(bool hold);

/// A communicator whose bytes `gloo` carries.
c10::intrusive_ptr<c10d::Backend> make_backend(c10::intrusive_ptr<c10d::Backend> gloo);

enum class Link : uint8_t {
  kUp,
  kDown,    ///< Collectives fail to start.
  kSilent,  ///< They start, move nothing, and never finish.
};
void set_link(Link link);
Link link();
/// How many communicators have been neither shut down nor aborted.
int open_communicators();

}  // namespace checking
