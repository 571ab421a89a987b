#include "shardkit/comm/collectives.h"

#include <utility>

#include "shardkit/comm/gloo_backend.h"
#include "shardkit/comm/waiter.h"
#include "shardkit/tensor/sum.h"

namespace shardkit::comm {
namespace {

at::Tensor as_real(const at::Tensor& values) {
  return values.is_complex() ? at::view_as_real(values) : values;
}

class SoloCollectives final : public Collectives {
 public:
  Pending all_gather(at::Tensor rows) override { return done(std::move(rows)); }
  Pending reduce_scatter(at::Tensor rows, double scale, tensor::Pool& /*pool*/) override {
    return done(scale == 1 ? rows[0] : rows[0].mul_(scale));
  }
  Pending all_reduce(at::Tensor values) override { return done(std::move(values)); }
  Pending broadcast_from_first(at::Tensor values) override { return done(std::move(values)); }

 private:
  static Pending done(at::Tensor result) {
    return [result = std::move(result)] { return result; };
  }
};

/// Gloo's all-gather and reduce-scatter copy through buffers of their own, and the second sends
/// twice the bytes that it needs to. Sending each peer its row is faster, and lets us add in rank
/// order.
class GlooCollectives final : public Collectives {
 public:
  GlooCollectives(const Peers& members, const Peers& everybody)
      : rank_(members.rank),
        size_(members.size()),
        waiter_(make_gloo_backend(members), everybody) {}

  Pending all_gather(at::Tensor rows) override {
    const auto ticket =
        exchange([&](int /*to*/) { return rows[rank_]; }, [&](int from) { return rows[from]; });
    return when(ticket, std::move(rows));
  }

  Pending reduce_scatter(at::Tensor rows, double scale, tensor::Pool& pool) override {
    const at::Tensor inbox = pool.empty({size_ - 1, rows.size(1)}, rows.scalar_type(), at::kCPU);
    const auto row_from = [=, this](int from) {
      return from == rank_ ? rows[from] : inbox[from < rank_ ? from : from - 1];
    };
    const auto ticket = exchange([&](int to) { return rows[to]; }, row_from);
    return [=, this] {
      waiter_.wait(ticket);
      std::vector<const std::byte*> sources;
      for (int from = 0; from < size_; ++from) {
        sources.push_back(static_cast<const std::byte*>(row_from(from).const_data_ptr()));
      }
      at::Tensor total = inbox[0];
      tensor::sum({sources, total.scalar_type(), static_cast<std::byte*>(total.mutable_data_ptr()),
                   total.scalar_type(), total.numel(), scale});
      return total;
    };
  }

  Pending all_reduce(at::Tensor values) override {
    std::vector<at::Tensor> list = {as_real(values)};
    return when(waiter_.start([&](c10d::Backend& gloo) { return Works{gloo.allreduce(list)}; }),
                std::move(values));
  }

  Pending broadcast_from_first(at::Tensor values) override {
    std::vector<at::Tensor> list = {values.view(-1).view(at::kByte)};
    return when(waiter_.start([&](c10d::Backend& gloo) { return Works{gloo.broadcast(list)}; }),
                std::move(values));
  }

 private:
  using RowOf = std::function<at::Tensor(int)>;

  Waiter::Ticket exchange(const RowOf& outgoing, const RowOf& incoming) {
    const int tag = next_tag_;
    next_tag_ = (next_tag_ + 1) % (1 << 30);
    return waiter_.start([&](c10d::Backend& gloo) {
      Works works;
      // Each rank starts with its neighbour, so that they do not all send to one at once.
      for (int step = 1; step < size_; ++step) {
        const int from = (rank_ + size_ - step) % size_;
        const int to = (rank_ + step) % size_;
        std::vector<at::Tensor> in = {incoming(from)};
        std::vector<at::Tensor> out = {outgoing(to)};
        if (in[0].numel() == 0) break;
        works.push_back(gloo.recv(in, from, tag));
        works.push_back(gloo.send(out, to, tag));
      }
      return works;
    });
  }

  Pending when(Waiter::Ticket ticket, at::Tensor result) {
    return [this, ticket = std::move(ticket), result = std::move(result)] {
      waiter_.wait(ticket);
      return result;
    };
  }

  int rank_;
  int size_;
  int next_tag_ = 0;
  Waiter waiter_;
};

/// NCCL and its like, which run each collective on a stream of their own, after the work that the
/// current stream has been given so far.
class NativeCollectives final : public Collectives {
 public:
  explicit NativeCollectives(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  Pending all_gather(at::Tensor rows) override {
    at::Tensor all = rows.view(-1);
    at::Tensor mine = rows[backend_->getRank()];
    return when(backend_->_allgather_base(all, mine), rows, 1);
  }

  Pending reduce_scatter(at::Tensor rows, double scale, tensor::Pool& pool) override {
    // A sum in float16 could overflow where the mean does not.
    if (rows.scalar_type() == at::kHalf) rows.mul_(std::exchange(scale, 1));
    const at::Tensor total = pool.empty({rows.size(1)}, rows.scalar_type(), rows.device());
    at::Tensor all = as_real(rows).view(-1);
    at::Tensor mine = as_real(total).view(-1);
    return [all, finish = when(backend_->_reduce_scatter_base(mine, all), total, scale)] {
      return finish();  // `all` must not be reused until the stream has waited.
    };
  }

  Pending all_reduce(at::Tensor values) override {
    std::vector<at::Tensor> list = {as_real(values)};
    return when(backend_->allreduce(list), values, 1);
  }

  Pending broadcast_from_first(at::Tensor values) override {
    std::vector<at::Tensor> list = {values.view(-1).view(at::kByte)};
    return when(backend_->broadcast(list), values, 1);
  }

 private:
  static Pending when(const c10::intrusive_ptr<c10d::Work>& work, const at::Tensor& result,
                      double scale) {
    return [=] {
      work->wait();
      return scale == 1 ? result : result.mul_(scale);
    };
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

std::unique_ptr<Collectives> connect_collectives(const Connection& connection,
                                                 const Peers& members) {
  if (members.size() == 1) return std::make_unique<SoloCollectives>();
  if (connection.make_backend) {
    return std::make_unique<NativeCollectives>(connection.make_backend(members));
  }
  return std::make_unique<GlooCollectives>(members, connection.peers);
}

}  // namespace shardkit::comm
