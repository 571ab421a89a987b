#pragma once

#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "shardkit/comm/connect.h"
#include "shardkit/comm/environment.h"
#include "shardkit/comm/gloo_backend.h"
#include "shardkit/comm/rendezvous.h"

namespace shardkit::testing {

/// Stands in for NCCL at its least forgiving. A collective happens only when it is waited for.
/// Until then its outputs are poison, and it keeps none of its buffers alive: the test fails if one
/// has been freed or written to.
class LateBackend final : public c10d::Backend {
 public:
  struct Counts {
    int started = 0;
    int in_flight = 0;
    int most_in_flight = 0;
    bool refuse = false;  ///< Collectives then fail to start.
  };

  LateBackend(const comm::Peers& peers, std::shared_ptr<Counts> counts)
      : Backend(peers.rank, peers.size()),
        gloo_(comm::make_gloo_backend(peers)),
        counts_(std::move(counts)) {}

  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& /*options*/) override {
    return later(outputs, inputs, [this](Tensors& out, Tensors& in) {
      return gloo_->allgather_into_tensor_coalesced(out, in);
    });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& /*options*/) override {
    return later(outputs, inputs, [this](Tensors& out, Tensors& in) {
      return gloo_->reduce_scatter_tensor_coalesced(out, in);
    });
  }

  WorkPtr allreduce(Tensors& values, const c10d::AllreduceOptions& /*options*/) override {
    return later(values, values, [this](Tensors& out, Tensors&) { return gloo_->allreduce(out); });
  }

  WorkPtr broadcast(Tensors& values, const c10d::BroadcastOptions& /*options*/) override {
    return later(values, values, [this](Tensors& out, Tensors&) { return gloo_->broadcast(out); });
  }

 private:
  using Run = std::function<WorkPtr(Tensors& outputs, Tensors& inputs)>;

  /// Memory that a stream would use, seen without owning it.
  struct Buffer {
    explicit Buffer(const at::Tensor& tensor)
        : storage(tensor.storage().getWeakStorageImpl()),
          base(tensor.storage().data()),
          view(at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.options())),
          as_issued(view.clone()) {}

    [[nodiscard]] bool is_intact() const {
      const auto alive = storage.lock();
      return alive && alive->data() == base &&
             view.view(at::kByte).equal(as_issued.view(at::kByte));
    }

    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const void* base;
    at::Tensor view;
    at::Tensor as_issued;
  };

  struct Deferred final : c10d::Work {
    explicit Deferred(std::function<void()> action) : action(std::move(action)) {}

    bool wait(std::chrono::milliseconds /*timeout*/) override {
      if (action) std::exchange(action, nullptr)();
      return true;
    }

    std::function<void()> action;
  };

  WorkPtr later(const Tensors& outputs, const Tensors& inputs, const Run& run) {
    ++counts_->started;
    TORCH_CHECK_WITH(DistBackendError, !counts_->refuse, "the link is down");
    std::vector<Buffer> written;
    std::vector<Buffer> read;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const at::Tensor input = inputs[i].clone();  // It may lie inside the output.
      outputs[i].view(at::kByte).fill_(0xff);      // A NaN in every floating-point type.
      inputs[i].copy_(input);
      written.emplace_back(outputs[i]);
      read.emplace_back(inputs[i]);
    }
    counts_->most_in_flight = std::max(counts_->most_in_flight, ++counts_->in_flight);
    return c10::make_intrusive<Deferred>([written, read, run, counts = counts_] {
      --counts->in_flight;
      Tensors out;
      Tensors in;
      for (size_t i = 0; i < written.size(); ++i) {
        TORCH_CHECK(written[i].is_intact() && read[i].is_intact(),
                    "a buffer was freed or written to while its collective was in flight");
        out.push_back(written[i].view);
        in.push_back(read[i].as_issued);
      }
      run(out, in)->wait();
    });
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::shared_ptr<Counts> counts_;
};

/// All ranks, on the road that GPUs take. Every rank must call it.
inline Mesh late_mesh(int replicas, const std::shared_ptr<LateBackend::Counts>& counts) {
  const comm::Launch launch = comm::read_launch();
  return Mesh(comm::connect({.peers = comm::meet(launch, comm::default_timeout()),
                             .position = comm::arrange(launch.rank, launch.size, replicas, 0),
                             .kind = TransportKind::kC10d,
                             .make_backend = [counts](const comm::Peers& peers) {
                               return c10::make_intrusive<LateBackend>(peers, counts);
                             }}));
}

}  // namespace shardkit::testing
