// The only file that needs the CUDA toolkit's headers.
#include <c10/cuda/CUDAFunctions.h>

#include "shardkit/base/fail.h"
#include "shardkit/comm/accelerator_backend.h"

#define USE_C10D_NCCL
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace shardkit::comm {

BackendFactory use_accelerator(at::Device device) {
  if (!device.is_cuda()) fail("mesh: shardkit runs on cpu and cuda, not on ", device);
  if (const int count = c10::cuda::device_count(); device.index() >= count) {
    fail("mesh: this rank needs ", device, " but the host has ", count, " GPUs");
  }
  c10::cuda::set_device(device.index());
  return [device](const Peers& peers) {
    static int made = 0;
    auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = peers.timeout;
    options->group_name = concat("shardkit-", made++);
    options->global_ranks_in_group.assign(peers.job_ranks.begin(), peers.job_ranks.end());
    const c10::intrusive_ptr<c10d::Backend> backend =
        c10::make_intrusive<Nccl>(peers.store, peers.rank, peers.size(), options);
    backend->setBoundDeviceId(device);  // In torch 2.16 this connects it.
    return backend;
  };
}

}  // namespace shardkit::comm
