// Reductions that send int8 blocks. Sums cannot be formed on the way, as a ring forms them, without
// rounding at every hop. So each row goes straight to its owner, which adds in float32.
#include <ATen/ATen.h>

#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/comm/collectives.h"

namespace shardkit::comm {
namespace {

/// For work that follows a message, and so cannot be tried again.
template <typename Work>
auto without_retry(const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    if (!tensor::is_out_of_memory(error)) throw;
    throw PeerError("this rank ran out of memory in the middle of a compressed reduction");
  }
}

}  // namespace

Collectives::WaitForSums Collectives::reduce_scatter_int8(RowSets sets, tensor::Pool& pool) {
  std::vector<Addends> sums;
  std::vector<int64_t> offsets = {0};
  for (const at::Tensor& rows : sets) {
    sums.push_back({{pool.empty({rows.size(1)}, at::kFloat, rows.device())}});
    offsets.push_back(offsets.back() + tensor::int8_bytes(rows.size(1)));
  }
  const auto allocate = [&] {
    return pool.empty({size_ - 1, offsets.back()}, at::kByte, sets.at(0).device());
  };
  const at::Tensor outgoing = allocate();
  const at::Tensor incoming = allocate();
  for (size_t set = 0; set < sets.size(); ++set) {
    const at::Tensor wire = outgoing.slice(1, offsets[set]);
    tensor::encode_int8(sets[set].slice(0, 0, rank_), wire.slice(0, 0, rank_), seeds_.next());
    tensor::encode_int8(sets[set].slice(0, rank_ + 1), wire.slice(0, rank_), seeds_.next());
  }
  std::vector<int64_t> sizes(size_, offsets.back());
  sizes[rank_] = 0;
  return [=, rank = rank_,
          arrived = all_to_all(outgoing.flatten(), sizes, incoming.flatten(), sizes)] {
    arrived();
    without_retry([&] {
      for (size_t set = 0; set < sets.size(); ++set) {
        tensor::sum_int8(sets[set][rank], incoming.slice(1, offsets[set]), sums[set].terms[0]);
      }
    });
    return sums;
  };
}

Collectives::Wait Collectives::all_reduce_int8(const at::Tensor& values, tensor::Pool& pool) {
  return without_retry([&]() -> Wait {
    const at::Tensor rows = values.view({size_, -1});
    const at::Tensor wire =
        pool.empty({size_, tensor::int8_bytes(rows.size(1))}, at::kByte, rows.device());
    return [this, rows, wire, scattered = reduce_scatter_int8({rows}, pool)] {
      without_retry([&] {
        const at::Tensor sum = scattered()[0].terms[0];
        if (!sum.is_cpu()) sum.div_(size_);
        tensor::encode_int8(sum.unsqueeze(0), wire.narrow(0, rank_, 1), seeds_.next());
        all_gather({wire})();
        // Its own row too, so that replicas stay equal to the bit.
        tensor::decode_int8(wire, rows);
      });
    };
  });
}

}  // namespace shardkit::comm
