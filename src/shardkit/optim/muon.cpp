#include "shardkit/optim/muon.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/comm/collectives.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/optim/decay.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::optim {
namespace {

using Tensors = std::vector<at::Tensor>;

double learning_rate_for(const MuonOptions& options, int64_t rows, int64_t columns) {
  const double ratio = static_cast<double>(rows) / static_cast<double>(columns);
  const std::string name = options.adjust_lr_fn.value_or("original");
  if (name == "original") return options.lr * std::sqrt(std::max(1.0, ratio));
  if (name == "spectral_unclamped") return options.lr * std::sqrt(ratio);
  if (name == "match_rms_adamw") return options.lr * 0.2 * std::sqrt(std::max(rows, columns));
  fail("Muon: adjust_lr_fn is ", quote(name),
       R"(, but must be "original", "match_rms_adamw" or "spectral_unclamped")");
}

/// A product of bfloat16 matrices adds in float32 and rounds at the end. A processor with no
/// instructions for that does the same many times as fast with float32 matrices.
at::ScalarType dtype_for_products([[maybe_unused]] at::Device device) {
#ifdef __x86_64__
  if (device.is_cpu() && !__builtin_cpu_supports("avx512bf16")) return at::kFloat;
#endif
  return at::kBFloat16;
}

/// The Newton-Schulz iteration on a stack of bfloat16 matrices, in place.
void orthogonalise(const at::Tensor& stack, const MuonOptions& options) {
  const bool tall = stack.size(1) > stack.size(2);
  const at::ScalarType dtype = dtype_for_products(stack.device());
  const auto rounded = [&](const at::Tensor& product) {
    return dtype == at::kBFloat16 ? product : product.copy_(product.to(at::kBFloat16));
  };
  stack.div_(at::linalg_vector_norm(stack, 2, {1, 2}, /*keepdim=*/true).clamp_min_(options.eps));
  at::Tensor x = (tall ? stack.mT() : stack).to(dtype);
  const auto [a, b, c] = options.ns_coefficients;
  for (int64_t step = 0; step < options.ns_steps; ++step) {
    const at::Tensor gram = rounded(x.bmm(x.mT()));
    x = rounded(x.baddbmm(rounded(gram.baddbmm(gram, gram, b, c)), x, a));
  }
  stack.copy_(tall ? x.mT() : x);
}

at::Tensor view_of(const Transfer::Piece& piece, const at::Tensor& stack) {
  const auto [matrix, row, column] = piece.offsets;
  return (stack.dim() == 3 ? stack[matrix] : stack)
      .narrow(0, row, piece.rows)
      .narrow(1, column, piece.columns);
}

Tensors views_of(const Transfer& transfer, const Tensors& stacks) {
  Tensors views;
  for (const auto& piece : transfer.pieces) views.push_back(view_of(piece, stacks[piece.stack]));
  return views;
}

/// One step's rounds.
class MuonRun {
 public:
  /// An all-to-all in flight.
  struct Arriving {
    Tensors pieces;
    comm::ShardCollectives::Wait wait;
  };

  MuonRun(const std::vector<MuonTensors>& tensors, const std::deque<MatrixLayout>& layouts,
          comm::Collectives* collectives, at::Device device)
      : tensors_(tensors),
        layouts_(layouts),
        collectives_(collectives),
        wire_(at::dtype(at::kBFloat16).device(device)) {}

  [[nodiscard]] Arriving send_momentum(const MuonRound& round) const {
    Tensors grads;
    Tensors buffers;
    std::vector<at::Scalar> weights;
    for (const Transfer::Piece& piece : round.to_owners.pieces) {
      const MuonTensors& of = tensors_[piece.stack];
      grads.push_back(view_of(piece, of.grad));
      buffers.push_back(view_of(piece, of.momentum_buffer));
      weights.emplace_back(of.options.nesterov ? of.options.momentum : 1.0);
    }
    return exchange(grads.empty() ? grads : at::_foreach_lerp(grads, buffers, weights),
                    round.to_owners, round.from_holders);
  }

  [[nodiscard]] Arriving send_updates(const MuonRound& round, const Arriving& momentum) const {
    Tensors stacks;
    for (const auto& [param, count] : round.batches) {
      const MatrixLayout& layout = layouts_[tensors_[param].layout];
      stacks.push_back(at::empty({count, layout.rows, layout.columns}, wire_));
    }
    momentum.wait();
    tensor::copy_each(views_of(round.from_holders, stacks), momentum.pieces);
    for (size_t i = 0; i < stacks.size(); ++i) {
      orthogonalise(stacks[i], tensors_[round.batches[i].param].options);
    }
    return exchange(views_of(round.to_holders, stacks), round.to_holders, round.from_owners);
  }

  void apply(const MuonRound& round, const Arriving& updates) const {
    updates.wait();
    for (size_t i = 0; i < updates.pieces.size(); ++i) {
      const Transfer::Piece& piece = round.from_owners.pieces[i];
      const MuonTensors& of = tensors_[piece.stack];
      const MatrixLayout& layout = layouts_[of.layout];
      view_of(piece, of.param)
          .add_(updates.pieces[i].to(of.param.device()),
                -learning_rate_for(of.options, layout.rows, layout.columns));
    }
  }

 private:
  [[nodiscard]] at::Tensor buffer_for(const Transfer& transfer) const {
    return at::empty({std::reduce(transfer.sizes.begin(), transfer.sizes.end())}, wire_);
  }

  static Tensors pieces_in(const at::Tensor& buffer, const Transfer& transfer) {
    Tensors pieces;
    int64_t offset = 0;
    for (const Transfer::Piece& piece : transfer.pieces) {
      pieces.push_back(tensor::reinterpret(buffer, at::kBFloat16, {piece.rows, piece.columns},
                                           {piece.columns, 1}, offset));
      offset += piece.rows * piece.columns;
    }
    return pieces;
  }

  [[nodiscard]] Arriving exchange(const Tensors& values, const Transfer& to,
                                  const Transfer& from) const {
    const at::Tensor outgoing = buffer_for(to);
    tensor::copy_each(pieces_in(outgoing, to), values);
    if (collectives_ == nullptr) return {pieces_in(outgoing, from), [] {}};
    const at::Tensor incoming = buffer_for(from);
    return {pieces_in(incoming, from),
            collectives_->all_to_all(outgoing, to.sizes, incoming, from.sizes)};
  }

  const std::vector<MuonTensors>& tensors_;
  const std::deque<MatrixLayout>& layouts_;
  comm::Collectives* collectives_;
  at::TensorOptions wire_;
};

void decay_and_add_momentum(const std::vector<MuonTensors>& tensors) {
  Tensors grads;
  Tensors buffers;
  std::vector<at::Scalar> weights;
  for (const MuonTensors& of : tensors) {
    decay(of.param, 1 - of.options.lr * of.options.weight_decay);
    grads.push_back(of.grad);
    buffers.push_back(of.momentum_buffer);
    weights.emplace_back(1 - of.options.momentum);
  }
  at::_foreach_lerp_(buffers, grads, weights);
}

void check_tensors(const MuonTensors& of) {
  check_muon_options(of.options);
  if (!of.param.is_floating_point() || of.grad.layout() != at::kStrided) {
    fail("Muon takes real parameters with dense gradients, not ", of.param.scalar_type(), " with ",
         of.grad.layout(), " ones");
  }
  if (of.momentum_buffer.sizes() != of.param.sizes()) {
    fail("a shard of ", of.param.sizes(), " has a momentum_buffer of ", of.momentum_buffer.sizes());
  }
}

}  // namespace

void check_muon_options(const MuonOptions& options) {
  for (const auto& [name, value] : {std::pair("lr", options.lr),
                                    {"momentum", options.momentum},
                                    {"weight_decay", options.weight_decay}}) {
    if (!(value >= 0)) fail("Muon: ", name, " is ", value, " but must be 0 or more");
  }
  if (options.ns_steps < 0 || options.ns_steps >= 100) {
    fail("Muon: ns_steps is ", options.ns_steps, " but must be from 0 to 99");
  }
  learning_rate_for(options, 1, 1);
}

Channel& MuonStep::channel() const {
  static SoloChannel solo;
  return mesh_ ? *mesh_->channel : solo;
}

size_t MuonStep::add_layout(const layout::Shape& shape,
                            const std::vector<MatrixLayout::Part>& parts) {
  layouts_.emplace_back(channel(), shape, parts);
  return layouts_.size() - 1;
}

void MuonStep::agree_on_plan(const std::vector<MuonTensors>& tensors) {
  channel().fail_together("Muon's step", [&] { std::ranges::for_each(tensors, check_tensors); });
  std::vector<PlannedParam> params;
  WireWriter out;
  for (const MuonTensors& of : tensors) {
    const auto [a, b, c] = of.options.ns_coefficients;
    const std::array numbers = {a, b, c, of.options.eps, static_cast<double>(of.options.ns_steps)};
    const uint64_t variant = checksum(numbers.data(), sizeof(numbers));
    params.push_back({&layouts_.at(of.layout), of.options.ns_steps, variant});
    out.put(of.position).put(of.layout).put(variant);
  }
  const std::string wanted = to_hex(checksum(out.take()));
  if (!channel().all_equal("Muon's step", wanted)) {
    fail("Muon's step: ranks differ in which parameters have gradients, or in their options");
  }
  if (wanted == planned_for_) return;
  rounds_ = plan_muon(params, channel().rank(), channel().size());
  planned_for_ = wanted;
}

void MuonStep::run(const std::vector<MuonTensors>& tensors) {
  agree_on_plan(tensors);
  if (tensors.empty()) return;
  const at::NoGradGuard no_grad;
  const bool alone = channel().size() == 1;
  const MuonRun run(tensors, layouts_, alone ? nullptr : &mesh_->transport->whole_mesh(),
                    mesh_ ? mesh_->device : tensors[0].param.device());
  decay_and_add_momentum(tensors);
  if (rounds_.empty()) return;
  // The next round's momentum and the last one's updates travel during each round's products.
  MuonRun::Arriving momentum = run.send_momentum(rounds_[0]);
  MuonRun::Arriving updates;
  for (size_t i = 0; i < rounds_.size(); ++i) {
    const MuonRun::Arriving current = std::exchange(
        momentum, i + 1 < rounds_.size() ? run.send_momentum(rounds_[i + 1]) : MuonRun::Arriving());
    const MuonRun::Arriving last = std::exchange(updates, run.send_updates(rounds_[i], current));
    if (i > 0) run.apply(rounds_[i - 1], last);
  }
  run.apply(rounds_.back(), updates);
}

}  // namespace shardkit::optim
