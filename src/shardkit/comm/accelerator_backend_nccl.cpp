// The only file that needs the CUDA toolkit's headers.
#include <c10/cuda/CUDAFunctions.h>

#include "shardkit/base/fail.h"
#include "shardkit/comm/accelerator_backend.h"

#define USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace shardkit::comm {

BackendFactory use_accelerator(at::Device device) {
  if (!device.is_cuda()) fail("mesh: shardkit runs on cpu and cuda, not on ", device);
  if (const int count = c10::cuda::device_count(); device.index() >= count) {
    fail("mesh: this rank needs ", device, " but the host has ", count, " GPUs");
  }
  c10::cuda::set_device(device.index());
  return [](const Peers& peers) -> c10::intrusive_ptr<c10d::Backend> {
    auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = peers.timeout;
    return c10::make_intrusive<c10d::ProcessGroupNCCL>(peers.store, peers.rank, peers.size(),
                                                       options);
  };
}

}  // namespace shardkit::comm
