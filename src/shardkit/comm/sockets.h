#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "shardkit/comm/peers.h"
#include "shardkit/io/socket.h"

namespace shardkit::comm {

/// Contiguous CPU tensors for each rank, in the order in which they travel.
using Parcels = std::vector<std::vector<at::Tensor>>;

/// A TCP connection to each of some ranks, for exchanges that all of them make in one order. That
/// order leaves nothing to announce: Gloo takes a round trip and several wake-ups for each tensor,
/// and here one system call takes many.
class Sockets : public std::enable_shared_from_this<Sockets> {
 public:
  /// False if Gloo has been told to do what these cannot: encrypt, use RDMA or several interfaces.
  static bool may_replace_gloo();

  /// Every member must call it.
  explicit Sockets(const Peers& members);

  /// The bytes move within the result's `wait`, which one thread must call for all exchanges, in
  /// order. It throws once a connection has closed, or nothing has moved for the timeout.
  c10::intrusive_ptr<c10d::Work> exchange(Parcels outgoing, Parcels incoming);

 private:
  class Remainder;
  class Exchange;

  void accept_higher_ranks(const io::Socket& listener, const Peers& members, uint64_t token);

  std::vector<std::optional<io::Socket>> links_;  ///< None for this rank.
  std::chrono::milliseconds timeout_;
  bool broken_ = false;  ///< A stream that stopped half-way would give later exchanges wrong bytes.
};

}  // namespace shardkit::comm
