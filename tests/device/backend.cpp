// NCCL's contract: a collective runs on the communicator's stream, after what the current one has
// been given, and `wait` makes the current stream wait. It keeps its tensors until then. Without
// `asyncOp` it runs on the current stream. The host never blocks, as far as the clocks know.
#include <ATen/ATen.h>

#include <atomic>
#include <list>

#include "costs.h"
#include "device.h"

namespace checking {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

std::atomic<Link> the_link = Link::kUp;
std::atomic<int> open_count = 0;

class Work final : public c10d::Work {
 public:
  Work(Moment end, std::shared_ptr<Tensors> kept) : end_(std::move(end)), kept_(std::move(kept)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    const auto locked = lock();
    stream_waits(current_stream(), end_);
    kept_->clear();
    return true;
  }

  /// Takes over the tensors of an earlier collective on the same stream.
  void keep_too(Work& earlier) {
    std::ranges::move(std::exchange(*earlier.kept_, {}), std::back_inserter(*kept_));
  }

 private:
  Moment end_;
  std::shared_ptr<Tensors> kept_;
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(c10::intrusive_ptr<c10d::Backend> gloo)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {
    const auto locked = lock();
    stream_ = new_stream();
    ++open_count;
  }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "checking"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void shutdown() override { open_count -= std::exchange(open_, false) ? 1 : 0; }
  void abort() override { shutdown(); }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return run("all_gather", {output}, {input}, options.asyncOp, [&](Tensors& out, Tensors& in) {
      at::Tensor all = out[0].view(-1).view(at::kByte);
      at::Tensor mine = in[0].view(-1).view(at::kByte);
      gloo_->_allgather_base(all, mine)->wait();
    });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run(
        "reduce_scatter", {output}, {input}, options.asyncOp, [&](Tensors& out, Tensors& in) {
          const at::Tensor all = reduced(in[0], options.reduceOp).view({size_, out[0].numel()});
          out[0].view(-1).copy_(all[rank_]);
        });
  }

  WorkPtr allreduce(Tensors& values, const c10d::AllreduceOptions& options) override {
    return run("all_reduce", values, values, options.asyncOp,
               [&](Tensors& out, Tensors& in) { out[0].copy_(reduced(in[0], options.reduceOp)); });
  }

  // As in torch 2.16, a list is a collective for each tensor.

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return each(outputs, [&](size_t i) { return _allgather_base(outputs[i], inputs[i], options); });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return each(outputs,
                [&](size_t i) { return _reduce_scatter_base(outputs[i], inputs[i], options); });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return run("all_gather", outputs[0], inputs, options.asyncOp, [&](Tensors& out, Tensors& in) {
      std::vector<Tensors> lists = {out};
      gloo_->allgather(lists, in)->wait();
    });
  }

  WorkPtr broadcast(Tensors& values, const c10d::BroadcastOptions& options) override {
    const Tensors written = rank_ == options.rootRank ? Tensors() : values;
    return run("broadcast", written, values, options.asyncOp, [&](Tensors& out, Tensors& in) {
      Tensors bytes = {(out.empty() ? in : out)[0].view(-1).view(at::kByte)};
      gloo_->broadcast(bytes, options)->wait();
    });
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    const Tensors read = inputs.empty() ? Tensors() : inputs[0];
    return run("scatter", outputs, read, options.asyncOp, [&](Tensors& out, Tensors& in) {
      std::vector<Tensors> lists(inputs.size(), in);
      gloo_->scatter(out, lists, options)->wait();
    });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    return run("all_to_all", {output}, {input}, options.asyncOp, [&](Tensors& out, Tensors& in) {
      gloo_->alltoall_base(out[0], in[0], output_sizes, input_sizes)->wait();
    });
  }

  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override { return gloo_->barrier(); }

 private:
  template <typename Start>
  static WorkPtr each(const Tensors& list, const Start& start) {
    std::vector<WorkPtr> works;
    for (size_t i = 0; i < list.size(); ++i) works.push_back(start(i));
    for (size_t i = 0; i + 1 < works.size(); ++i) {
      static_cast<Work&>(*works.back()).keep_too(static_cast<Work&>(*works[i]));
    }
    return works.back();
  }

  at::Tensor reduced(const at::Tensor& values, const c10d::ReduceOp& operation) {
    const bool mean = operation == c10d::ReduceOp::AVG;
    Tensors list = {values.is_floating_point() ? values.to(at::kDouble).clone() : values.clone()};
    c10d::AllreduceOptions options;
    if (!mean) options.reduceOp = operation;
    gloo_->allreduce(list, options)->wait();
    return mean ? list[0] / size_ : list[0];
  }

  WorkPtr run(const std::string& name, const Tensors& outputs, const Tensors& inputs, bool async,
              const std::function<void(Tensors&, Tensors&)>& move) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto locked = lock();
    const auto kept = std::make_shared<Tensors>(outputs);
    kept->insert(kept->end(), inputs.begin(), inputs.end());
    size_t bytes = 0;
    for (const at::Tensor& tensor : *kept) {
      TORCH_CHECK(tensor.is_privateuseone() && tensor.is_non_overlapping_and_dense(),
                  "a collective takes dense tensors on the device");
      bytes = std::max(bytes, tensor.nbytes());
    }
    const StreamId stream = async ? stream_ : current_stream();
    stream_waits(stream, now(current_stream()));
    stream_waits(stream, {.seconds = busy_until_});
    const double sent = static_cast<double>(bytes) * (name == "all_reduce" ? 2 : 1);
    const Launch collective = launch(
        stream, name, 0, cost::kCollective + cost::kByteOverLink * sent * (size_ - 1) / size_);
    TORCH_CHECK_WITH(DistBackendError, the_link != Link::kDown, "the link is down");
    const Moment end = now(stream);
    busy_until_ = end.seconds;
    Tensors out;
    Tensors in;
    for (const at::Tensor& t : inputs) in.push_back(access(t, Access::kRead, collective).clone());
    for (const at::Tensor& t : outputs) out.push_back(access(t, Access::kWrite, collective));
    std::erase_if(unfinished_, [&](const auto& other) {
      return other.second->empty() || other.first.is_before(now(current_stream()));
    });
    if (async) unfinished_.emplace_back(collective, kept);
    locked.unlock();
    if (the_link != Link::kSilent) move(out, in);
    if (!async) kept->clear();
    return c10::make_intrusive<Work>(end, kept);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  StreamId stream_ = 0;
  double busy_until_ = 0;
  bool open_ = true;
  std::list<std::pair<Launch, std::shared_ptr<Tensors>>> unfinished_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(c10::intrusive_ptr<c10d::Backend> gloo) {
  return c10::make_intrusive<Backend>(std::move(gloo));
}

void set_link(Link link) {
  the_link = link;
}

Link link() {
  return the_link;
}

int open_communicators() {
  return open_count;
}

}  // namespace checking
