#include "shardkit/base/fail.h"
#include "shardkit/comm/accelerator_backend.h"

namespace shardkit::comm {

BackendFactory use_accelerator(at::Device device) {
  fail("mesh: this build has no communicator for ", device,
       "; for CUDA, configure with -DSHARDKIT_CUDA=ON");
}

}  // namespace shardkit::comm
