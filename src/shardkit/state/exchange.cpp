#include "shardkit/state/exchange.h"

#include <ATen/ATen.h>

#include "shardkit/base/wire.h"
#include "shardkit/format/value_json.h"
#include "shardkit/layout/geometry.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::state {
namespace {

constexpr int64_t kSlabBytes = int64_t{4} << 20;
constexpr std::string_view kGather = "get_state_dict";
constexpr std::string_view kBroadcast = "set_state_dict";

std::vector<layout::Box> slabs_of(const LocalTensor& tensor) {
  if (layout::numel(tensor.shape) == 0) return {};
  return layout::split_into_slabs(layout::Box::whole(tensor.shape),
                                  kSlabBytes / tensor.local.element_size());
}

/// `local` as one box of the tensor that `pattern` is part of.
LocalTensor as_box(const at::Tensor& local, const layout::Box& box, const LocalTensor& pattern) {
  return {local, pattern.shape, {{box, layout::Shape(box.sizes.size(), 0)}}};
}

LocalTensor room_for(const layout::Box& box, const LocalTensor& pattern, at::Device device) {
  return as_box(at::empty(box.sizes, pattern.local.options().device(device)), box, pattern);
}

void put_box(WireWriter& out, const layout::Box& box, const LocalTensor& source) {
  const LocalTensor room = room_for(box, source, at::kCPU);
  room.copy_from(source);
  out.put(box.offsets).put(box.sizes).put_bytes(tensor::to_bytes(room.local));
}

void take_boxes(std::string_view message, const LocalTensor& target) {
  for (WireReader in(message); !in.done();) {
    const layout::Box box{in.get_list(), in.get_list()};
    const at::Tensor values = tensor::from_bytes(in.get_bytes(), target.local.scalar_type());
    if (values.numel() != box.numel()) fail("the ranks hold a tensor in different dtypes");
    target.copy_from(as_box(values.view(box.sizes), box, target));
  }
}

}  // namespace

at::Tensor gather_full(const LocalTensor& tensor, Channel& channel, bool keep, at::Device device) {
  LocalTensor full;
  if (keep) full = room_for(layout::Box::whole(tensor.shape), tensor, device);
  for (const layout::Box& slab : slabs_of(tensor)) {
    WireWriter out;
    for (const Part& part : tensor.parts) {
      if (const auto both = layout::intersect(part.box, slab)) put_box(out, *both, tensor);
    }
    const std::string all =
        channel.combine(kGather, out.take(), [](std::string_view lower, std::string_view higher) {
          return std::string(lower).append(lower == higher ? "" : higher);
        });
    if (keep) take_boxes(all, full);
  }
  return full.local;
}

SendBytes send_over(Channel& channel) {
  return [&channel](const at::Tensor& bytes) {
    channel.broadcast(kBroadcast, tensor::to_bytes(bytes))
        .copy(static_cast<char*>(bytes.mutable_data_ptr()), bytes.nbytes());
  };
}

void broadcast_full(const at::Tensor& full, std::span<const LocalTensor> targets,
                    const SendBytes& send, const at::Tensor& buffer) {
  const LocalTensor source = LocalTensor::full(full);
  for (const layout::Box& box : slabs_of(source)) {
    // As bytes, since backends do not know every dtype.
    buffer.resize_({box.numel() * full.element_size()});
    const LocalTensor slab = as_box(buffer.view(full.scalar_type()).view(box.sizes), box, source);
    if (!full.is_meta()) slab.copy_from(source);
    send(buffer);
    for (const LocalTensor& target : targets) target.copy_from(slab);
  }
}

StateDict broadcast_outline(const StateDict& dict, Channel& channel) {
  StateDict own;
  WireWriter out;
  channel.fail_together(kBroadcast, [&] {
    if (channel.rank() != 0) return;
    own.tree = own.adopt(dict.tree, dict);
    out.put_bytes(format::encode_tree(own.tree));
    for (const LocalTensor& tensor : own.tensors) {
      if (tensor.sharded || tensor.local.is_meta())
        fail("broadcast_from_rank0 needs a full state dict, with its values");
      out.put(tensor.local.scalar_type()).put(tensor.shape);
    }
  });
  const std::string message = channel.broadcast(kBroadcast, out.take());
  if (channel.rank() == 0) return own;
  WireReader in(message);
  own.tree = format::decode_tree(in.get_bytes());
  while (!in.done()) {
    const auto dtype = in.get<at::ScalarType>();
    own.add(LocalTensor::full(at::empty(in.get_list(), at::dtype(dtype).device(at::kMeta))));
  }
  return own;
}

}  // namespace shardkit::state
