#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

#include "shardkit/comm/connect.h"
#include "shardkit/tensor/pool.h"

namespace shardkit::comm {

/// The collectives of one set of ranks, each done in the cheapest way for its backend. `rows` is
/// contiguous and has one row for each rank. All must outlive the Pending objects they return.
class Collectives {
 public:
  /// Waits and returns the result. On an accelerator it is the current stream that waits.
  using Pending = std::function<at::Tensor()>;

  virtual ~Collectives() = default;

  /// Fills the other ranks' rows. A rank sends and receives (size - 1) rows.
  virtual Pending all_gather(at::Tensor rows) = 0;
  /// This rank's row, summed over the ranks and scaled. A rank sends and receives (size - 1) rows.
  virtual Pending reduce_scatter(at::Tensor rows, double scale, tensor::Pool& pool) = 0;
  /// Both work in place.
  virtual Pending all_reduce(at::Tensor values) = 0;
  virtual Pending broadcast_from_first(at::Tensor values) = 0;
};

/// Connects `members`, who are some of the connection's ranks. Each of them must call it.
std::unique_ptr<Collectives> connect_collectives(const Connection& connection,
                                                 const Peers& members);

}  // namespace shardkit::comm
