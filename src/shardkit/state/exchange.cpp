#include "shardkit/state/exchange.h"

#include <ATen/ATen.h>

#include <cstring>

#include "shardkit/base/wire.h"
#include "shardkit/format/value_json.h"
#include "shardkit/layout/geometry.h"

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

std::string_view bytes_in(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void put_box(WireWriter& out, const layout::Box& box, const LocalTensor& source) {
  const LocalTensor room = room_for(box, source, at::kCPU);
  room.copy_from(source);
  out.put_bytes(bytes_in(room.local));
  for (const int64_t offset : box.offsets) out.put(offset);
  for (const int64_t size : box.sizes) out.put(size);
}

void take_boxes(std::string_view message, const LocalTensor& target) {
  for (WireReader in(message); !in.done();) {
    const std::string_view bytes = in.get_bytes();
    layout::Box box = layout::Box::whole(target.shape);
    for (int64_t& offset : box.offsets) offset = in.get<int64_t>();
    for (int64_t& size : box.sizes) size = in.get<int64_t>();
    const LocalTensor room = room_for(box, target, at::kCPU);
    if (bytes.size() != room.local.nbytes()) fail("the ranks hold a tensor in different dtypes");
    std::memcpy(room.local.mutable_data_ptr(), bytes.data(), bytes.size());
    target.copy_from(room);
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
    channel.broadcast(kBroadcast, bytes_in(bytes))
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
  channel.together(kBroadcast, [&] {
    if (channel.rank() != 0) return;
    own.tree = own.adopt(dict.tree, dict);
    std::string tree;
    format::append_tree_json(tree, own.tree);
    out.put_bytes(tree);
    for (const LocalTensor& tensor : own.tensors) {
      if (tensor.sharded || tensor.local.is_meta())
        fail("broadcast_from_rank0 needs a full state dict, with its values");
      out.put(tensor.local.scalar_type()).put(tensor.shape.size());
      for (const int64_t size : tensor.shape) out.put(size);
    }
  });
  const std::string message = channel.broadcast(kBroadcast, out.take());
  if (channel.rank() == 0) return own;
  WireReader in(message);
  own.tree = format::tree_from_json(format::parse_json(in.get_bytes(), format::kTreeJsonLimits));
  while (!in.done()) {
    const auto dtype = in.get<at::ScalarType>();
    layout::Shape shape(in.get<size_t>());
    for (int64_t& size : shape) size = in.get<int64_t>();
    own.add(LocalTensor::full(at::empty(shape, at::dtype(dtype).device(at::kMeta))));
  }
  return own;
}

}  // namespace shardkit::state
