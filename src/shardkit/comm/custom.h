#pragma once

// Moves one unit's shards with functions of the program's, in place of the mesh's transport.

#include <functional>
#include <memory>
#include <vector>

#include "shardkit/comm/gather_bucket.h"

namespace shardkit::comm {

/// Takes a tensor with a row for each rank of the replica, and starts to fill the others' rows.
using AllGatherRows = std::function<ShardCollectives::Wait(const at::Tensor& rows)>;
/// Takes a tensor with a row for each rank of the replica. Returns the sum of this rank's row over
/// the whole mesh, times `scale`.
using ReduceRows = std::function<at::Tensor(const at::Tensor& rows, double scale)>;

struct CustomContext {
  Position position;
  at::Device device;
  std::shared_ptr<tensor::Pool> pool;
  std::vector<ParamSpec> specs;
};

std::unique_ptr<Gather> start_custom_gather(const AllGatherRows& all_gather, CustomContext context,
                                            std::vector<at::Tensor> shards);

/// One call for each dtype, with the rows laid out as FSDP2's. The targets are ready on return.
void custom_reduce(const ReduceRows& reduce, const CustomContext& context, Reduction reduction);

}  // namespace shardkit::comm
