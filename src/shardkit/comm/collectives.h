#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "shardkit/comm/connect.h"
#include "shardkit/tensor/int8.h"
#include "shardkit/tensor/pool.h"

namespace shardkit::comm {

/// Tensors of one dtype, each with one contiguous row for each rank.
using RowSets = std::vector<at::Tensor>;

/// A sum that is yet to be taken, so that it can go straight to where it is needed.
struct Addends {
  std::vector<at::Tensor> terms;  ///< Flat. On an accelerator there is only one.
  double scale = 1;
};

/// The two collectives of sharding, among one set of ranks. Each call is one exchange, however many
/// tensors it is given. All ranks must start them in one order, and wait for them in one order.
///
/// The functions that the calls return wait; on an accelerator it is the current stream that waits.
/// They keep the tensors alive, and must not outlive this object. A call that runs out of memory
/// must be made again before the next of its kind.
class ShardCollectives {
 public:
  using Wait = std::function<void()>;
  using WaitForSums = std::function<std::vector<Addends>()>;

  virtual ~ShardCollectives() = default;

  /// Fills the other ranks' rows. A rank sends and receives (size - 1) rows.
  virtual Wait all_gather(RowSets sets) = 0;
  /// Yields what to sum for this rank's row: that row from each rank. It leaves `sets` unchanged.
  virtual WaitForSums reduce_scatter(RowSets sets, tensor::Pool& pool) = 0;
  /// The same for float32 rows, which may travel as int8 blocks. Their padding must be zeros.
  virtual WaitForSums reduce_scatter_int8(RowSets sets, tensor::Pool& pool) {
    return reduce_scatter(std::move(sets), pool);
  }
};

/// Waits, and then yields `sums`.
inline ShardCollectives::WaitForSums after(ShardCollectives::Wait wait, std::vector<Addends> sums) {
  return [wait = std::move(wait), sums = std::move(sums)] {
    wait();
    return sums;
  };
}

/// Adds what replicas and whole-matrix optimizers need.
class Collectives : public ShardCollectives {
 public:
  Collectives(int rank, int size) : rank_(rank), size_(size), seeds_(rank) {}

  /// The sum, in place; on an accelerator, the mean.
  virtual Wait all_reduce(at::Tensor values) = 0;
  virtual Wait broadcast_from_first(at::Tensor values) = 0;
  /// Both tensors are flat, with a run of so many elements for each rank.
  virtual Wait all_to_all(at::Tensor outgoing, std::vector<int64_t> outgoing_sizes,
                          at::Tensor incoming, std::vector<int64_t> incoming_sizes) = 0;

  WaitForSums reduce_scatter_int8(RowSets sets, tensor::Pool& pool) final;
  /// `values` are float32, and a whole number of blocks for each rank. Waiting sends its second
  /// half, so wait only once.
  Wait all_reduce_int8(const at::Tensor& values, tensor::Pool& pool);

 protected:
  const int rank_;
  const int size_;

 private:
  tensor::RoundingSeeds seeds_;
};

/// Connects `members`, who are some of the connection's ranks. Each of them must call it.
std::unique_ptr<Collectives> connect_collectives(const Connection& connection,
                                                 const Peers& members);

/// For a process that is ending and will not destroy its meshes: shuts down their communicators on
/// accelerators. After a failure they must be aborted instead.
void close_communicators(bool abort);

}  // namespace shardkit::comm
