#include "shardkit/comm/collectives.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include <iostream>
#include <mutex>
#include <optional>
#include <utility>

#include "shardkit/comm/device_watchdog.h"
#include "shardkit/comm/gloo_backend.h"
#include "shardkit/comm/sockets.h"
#include "shardkit/comm/waiter.h"

namespace shardkit::comm {
namespace {

at::Tensor as_real(const at::Tensor& values) {
  return values.is_complex() ? at::view_as_real(values) : values;
}

at::Tensor as_bytes(const at::Tensor& values) {
  return values.view(-1).view(at::kByte);
}

class SoloCollectives final : public Collectives {
 public:
  SoloCollectives() : Collectives(0, 1) {}

  Wait all_gather(RowSets /*sets*/) override { return done; }
  WaitForSums reduce_scatter(RowSets sets, tensor::Pool& /*pool*/) override {
    std::vector<Addends> sums;
    for (const at::Tensor& rows : sets) sums.push_back({{rows[0]}});
    return after(done, std::move(sums));
  }
  Wait all_reduce(at::Tensor /*values*/) override { return done; }
  Wait broadcast_from_first(at::Tensor /*values*/) override { return done; }
  Wait all_to_all(at::Tensor outgoing, std::vector<int64_t> /*outgoing_sizes*/, at::Tensor incoming,
                  std::vector<int64_t> /*incoming_sizes*/) override {
    incoming.copy_(outgoing);
    return done;
  }

 private:
  static void done() {}
};

/// Gloo's all-gather and reduce-scatter copy through buffers of their own, and the second sends
/// twice the bytes that it needs to. Sending each peer its row is faster, and lets us add in rank
/// order.
class GlooCollectives final : public Collectives {
 public:
  GlooCollectives(const Peers& members, const Peers& everybody)
      : Collectives(members.rank, members.size()),
        sockets_(Sockets::may_replace_gloo() ? std::make_shared<Sockets>(members) : nullptr),
        waiter_(
            make_gloo_backend(members, sockets_ ? GlooSockets::kOnFirstUse : GlooSockets::kToAll),
            everybody) {}

  Wait all_gather(RowSets sets) override {
    return when(exchange(
        sets.size(), [&](size_t set, int /*to*/) { return sets[set][rank_]; },
        [&](size_t set, int from) { return sets[set][from]; }));
  }

  WaitForSums reduce_scatter(RowSets sets, tensor::Pool& pool) override {
    std::vector<Addends> sums;
    for (const at::Tensor& rows : sets) {
      std::vector<at::Tensor> terms =
          pool.empty({size_ - 1, rows.size(1)}, rows.scalar_type(), at::kCPU).unbind();
      terms.insert(terms.begin() + rank_, rows[rank_]);
      sums.push_back({std::move(terms)});
    }
    const Wait wait = when(exchange(
        sets.size(), [&](size_t set, int to) { return sets[set][to]; },
        [&](size_t set, int from) { return sums[set].terms[from]; }));
    return after(wait, std::move(sums));
  }

  Wait all_reduce(at::Tensor values) override {
    std::vector<at::Tensor> list = {as_real(values)};
    return when(waiter_.start([&](c10d::Backend& gloo) { return Works{gloo.allreduce(list)}; }));
  }

  Wait broadcast_from_first(at::Tensor values) override {
    std::vector<at::Tensor> list = {as_bytes(values)};
    return when(waiter_.start([&](c10d::Backend& gloo) { return Works{gloo.broadcast(list)}; }));
  }

  Wait all_to_all(at::Tensor outgoing, std::vector<int64_t> outgoing_sizes, at::Tensor incoming,
                  std::vector<int64_t> incoming_sizes) override {
    const RowSets to = outgoing.split_with_sizes(outgoing_sizes);
    const RowSets from = incoming.split_with_sizes(incoming_sizes);
    Wait wait = when(exchange(
        1, [&](size_t /*set*/, int peer) { return to[peer]; },
        [&](size_t /*set*/, int peer) { return from[peer]; }));
    from[rank_].copy_(to[rank_]);
    return wait;
  }

 private:
  using RowOf = std::function<at::Tensor(size_t set, int peer)>;

  Waiter::Future exchange(size_t sets, const RowOf& outgoing, const RowOf& incoming) {
    return sockets_ ? exchange_over_sockets(sets, outgoing, incoming)
                    : exchange_over_gloo(sets, outgoing, incoming);
  }

  Waiter::Future exchange_over_sockets(size_t sets, const RowOf& outgoing, const RowOf& incoming) {
    Parcels to(size_);
    Parcels from(size_);
    for (int peer = 0; peer < size_; ++peer) {
      for (size_t set = 0; set < sets && peer != rank_; ++set) {
        to[peer].push_back(outgoing(set, peer));
        from[peer].push_back(incoming(set, peer));
      }
    }
    Works works = {sockets_->exchange(std::move(to), std::move(from))};
    return waiter_.start([&](c10d::Backend& /*gloo*/) { return works; });
  }

  Waiter::Future exchange_over_gloo(size_t sets, const RowOf& outgoing, const RowOf& incoming) {
    return waiter_.start([&](c10d::Backend& gloo) {
      Works works;
      // Gloo sends nothing until the receiver has asked for it, so all receives go first.
      for (const bool sending : {false, true}) {
        for (size_t set = 0; set < sets; ++set) {
          const auto tag = static_cast<int>((messages_ + set) % (1 << 30));
          // Each rank starts with its neighbour, so that they do not all send to one at once.
          for (int step = 1; step < size_; ++step) {
            const int peer = (rank_ + (sending ? step : size_ - step)) % size_;
            std::vector<at::Tensor> row = {(sending ? outgoing : incoming)(set, peer)};
            if (row[0].numel() == 0) continue;
            works.push_back(sending ? gloo.send(row, peer, tag) : gloo.recv(row, peer, tag));
          }
        }
      }
      messages_ += sets;
      return works;
    });
  }

  Wait when(Waiter::Future future) {
    return [this, future = std::move(future)] { waiter_.wait(future); };
  }

  size_t messages_ = 0;
  std::shared_ptr<Sockets> sockets_;  ///< Null if Gloo carries the rows too.
  Waiter waiter_;
};

/// NCCL and its like. A communicator runs its collectives on a stream of its own, which waits on an
/// event for what the current stream has been given so far. Gathers and reductions share one, since
/// two on the same devices can deadlock unless their launches are ordered.
class NativeCollectives final : public Collectives {
 public:
  NativeCollectives(const Connection& connection, Peers members)
      : Collectives(members.rank, members.size()), device_(connection.device) {
    if (!device_.is_cpu()) members.timeout += DeviceWatchdog::kGrace;
    backend_ = connection.make_backend(members);
    if (device_.is_cpu() || connection.simulated) return;
    watchdog_.emplace(connection.peers);
    // Each kind connects when it is first used, with memory that torch's allocator may hold by
    // then.
    tensor::Pool pool;
    const at::Tensor rows = at::zeros({size_, 1}, device_);
    NativeCollectives::all_gather({rows})();
    NativeCollectives::reduce_scatter({rows}, pool)();
    NativeCollectives::all_reduce(rows)();
    const std::scoped_lock lock(open().mutex);
    open().all.push_back(this);
  }
  NativeCollectives(const NativeCollectives&) = delete;
  NativeCollectives& operator=(const NativeCollectives&) = delete;

  ~NativeCollectives() override {
    const std::scoped_lock lock(open().mutex);
    close(/*abort=*/std::uncaught_exceptions() > 0);
    std::erase(open().all, this);
  }

  struct Open {
    std::mutex mutex;
    std::vector<NativeCollectives*> all;  ///< In the order of their making, as on the other ranks.
  };

  static Open& open() {
    static auto* const open = new Open;  // Never destroyed, since it is used at exit.
    return *open;
  }

  /// A shutdown waits for what is in flight, which never ends if a rank is lost.
  void close(bool abort) noexcept try {
    if (std::exchange(closed_, true) || process_ != getpid()) return;
    abort || failed_ || (watchdog_ && !watchdog_->verdict().empty()) ? backend_->abort()
                                                                     : backend_->shutdown();
  } catch (const std::exception& error) {
    std::cerr << concat("shardkit: warning: closing a communicator: ", error.what(), "\n");
  }

  Wait all_gather(RowSets sets) override {
    std::vector<at::Tensor> all;
    std::vector<at::Tensor> mine;
    for (const at::Tensor& rows : sets) {
      if (rows.numel() == 0) continue;
      all.push_back(rows.view(-1));
      mine.push_back(rows[rank_]);
    }
    if (all.empty()) return [] {};
    return start([&] { return backend_->allgather_into_tensor_coalesced(all, mine); }, all);
  }

  WaitForSums reduce_scatter(RowSets sets, tensor::Pool& pool) override {
    // The mean is what is mostly wanted, and in float16 a sum could overflow.
    const bool mean = !device_.is_cpu();
    c10d::ReduceScatterOptions options;
    if (mean) options.reduceOp = c10d::ReduceOp::AVG;
    std::vector<Addends> sums;
    std::vector<at::Tensor> all;
    std::vector<at::Tensor> mine;
    for (const at::Tensor& rows : sets) {
      sums.push_back({{pool.empty({rows.size(1)}, rows.scalar_type(), rows.device())},
                      mean ? static_cast<double>(size_) : 1});
      if (rows.numel() == 0) continue;
      all.push_back(as_real(rows).view(-1));
      mine.push_back(as_real(sums.back().terms[0]).view(-1));
    }
    const Wait wait =
        all.empty()
            ? Wait([] {})
            : start([&] { return backend_->reduce_scatter_tensor_coalesced(mine, all, options); },
                    all);
    return after(wait, std::move(sums));
  }

  Wait all_reduce(at::Tensor values) override {
    std::vector<at::Tensor> list = {as_real(values)};
    c10d::AllreduceOptions options;
    if (!device_.is_cpu()) options.reduceOp = c10d::ReduceOp::AVG;
    return start([&] { return backend_->allreduce(list, options); }, list);
  }

  Wait broadcast_from_first(at::Tensor values) override {
    std::vector<at::Tensor> list = {as_bytes(values)};
    return start([&] { return backend_->broadcast(list); }, list);
  }

  Wait all_to_all(at::Tensor outgoing, std::vector<int64_t> outgoing_sizes, at::Tensor incoming,
                  std::vector<int64_t> incoming_sizes) override {
    return start(
        [&] { return backend_->alltoall_base(incoming, outgoing, incoming_sizes, outgoing_sizes); },
        {outgoing, incoming});
  }

 private:
  /// The allocator may reuse a freed tensor for the current stream at once, so `in_use` must live
  /// until that stream has been made to wait.
  template <typename Post>
  Wait start(const Post& post, std::vector<at::Tensor> in_use) {
    if (watchdog_) {
      if (const std::string verdict = watchdog_->verdict(); !verdict.empty())
        throw PeerError(verdict);
    }
    return [this, work = calling_backend(post), in_use = std::move(in_use)] {
      calling_backend([&] { return work->wait(); });
      if (watchdog_) watchdog_->expect(tensor::Mark::of_current_stream(device_));
    };
  }

  /// After a failure, other than for lack of memory, nobody knows what a backend has sent.
  template <typename Call>
  std::invoke_result_t<Call> calling_backend(const Call& call) {
    try {
      return call();
    } catch (const c10::Error& error) {
      if (tensor::is_out_of_memory(error)) throw;
      failed_ = true;
      throw PeerError(concat("a collective failed: ", error.what_without_backtrace()));
    }
  }

  at::Device device_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::optional<DeviceWatchdog> watchdog_;
  bool failed_ = false;
  bool closed_ = false;
  pid_t process_ = getpid();
};

}  // namespace

void close_communicators(bool abort) {
  NativeCollectives::Open& open = NativeCollectives::open();
  const std::scoped_lock lock(open.mutex);
  for (NativeCollectives* each : open.all) each->close(abort);
}

std::unique_ptr<Collectives> connect_collectives(const Connection& connection,
                                                 const Peers& members) {
  if (members.size() == 1) return std::make_unique<SoloCollectives>();
  if (connection.make_backend) {
    return std::make_unique<NativeCollectives>(connection, members);
  }
  return std::make_unique<GlooCollectives>(members, connection.peers);
}

}  // namespace shardkit::comm
