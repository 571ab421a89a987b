#include "shardkit/fsdp/write.h"

#include <ATen/ATen.h>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {
namespace {

at::Tensor bits_differ(const at::Tensor& a, const at::Tensor& b) {
  return tensor::element_bytes(a).ne(tensor::element_bytes(b)).any(1);
}

}  // namespace

Write Write::between(const at::Tensor& before, const at::Tensor& after) {
  const at::Tensor positions = bits_differ(before, after).nonzero().view(-1);
  return {positions.cpu(), after.view(-1).index_select(0, positions).cpu()};
}

uint64_t Write::fingerprint() const {
  return checksum(encode());
}

std::string Write::encode() const {
  return WireWriter()
      .put_bytes(tensor::to_bytes(positions_))
      .put_bytes(tensor::to_bytes(values_))
      .take();
}

Write Write::decode(std::string_view bytes, at::ScalarType dtype) {
  WireReader in(bytes);
  at::Tensor positions = tensor::from_bytes(in.get_bytes(), at::kLong);
  return {std::move(positions), tensor::from_bytes(in.get_bytes(), dtype)};
}

std::optional<Write> Write::merge(Channel& channel, const std::string& name,
                                  const std::optional<Write>& mine, at::ScalarType dtype) {
  const std::string operation = "keeping a write to " + name;
  // Mostly all ranks write the same, as a mask or a constraint does, and then nothing travels.
  if (channel.all_equal(operation, mine ? to_hex(mine->fingerprint()) : "none")) return mine;

  const auto unite = [&](std::string_view lower, std::string_view higher) {
    if (lower.empty() || higher.empty()) return first_present(lower, higher);
    const Write a = decode(lower, dtype);
    const Write b = decode(higher, dtype);
    const auto [positions, order] = at::cat({a.positions_, b.positions_}).sort();
    const at::Tensor values = at::cat({a.values_, b.values_}).index_select(0, order);
    const at::Tensor repeats = positions.slice(0, 1).eq(positions.slice(0, 0, -1));
    if ((repeats & bits_differ(values.slice(0, 1), values.slice(0, 0, -1))).any().item<bool>()) {
      fail("ranks wrote different values to one element of ", name,
           " while it was gathered, and it has only one shard. Give all ranks the same values, "
           "by an all-reduce say, or keep what differs in a buffer");
    }
    const at::Tensor firsts = at::cat({at::ones(1, at::kBool), ~repeats}).nonzero().view(-1);
    return Write(positions.index_select(0, firsts), values.index_select(0, firsts)).encode();
  };
  return decode(channel.combine(operation, mine ? mine->encode() : "", unite), dtype);
}

void Write::apply_to_unsharded(const at::Tensor& unsharded) const {
  unsharded.view(-1).index_copy_(0, positions_.to(unsharded.device()),
                                 values_.to(unsharded.device()));
}

void Write::apply_to_shard(const at::Tensor& shard, const tensor::Split& split, int part) const {
  const at::Tensor changed = at::zeros(split.shape(), at::kBool);
  changed.view(-1).index_fill_(0, positions_, true);
  const at::Tensor values = at::empty(split.shape(), values_.options());
  apply_to_unsharded(values);
  shard.copy_(at::where(split.shard_of(changed, part).to(shard.device()),
                        split.shard_of(values, part).to(shard.options()), shard));
}

}  // namespace shardkit::fsdp
