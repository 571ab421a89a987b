#include "shardkit/state/exchange.h"

#include <ATen/ATen.h>

#include <cstring>

#include "shardkit/base/wire.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_json.h"

namespace shardkit::state {
namespace {

constexpr int64_t kSlabBytes = int64_t{4} << 20;
constexpr std::string_view kGather = "get_state_dict";
constexpr std::string_view kScatter = "set_state_dict";

std::vector<layout::Box> slabs_of(const Leaf& leaf) {
  if (layout::numel(leaf.shape) == 0) return {};
  return layout::split_into_slabs(layout::Box::whole(leaf.shape),
                                  kSlabBytes / leaf.local.element_size());
}

/// Host memory for one box of the tensor that `pattern` is part of.
Leaf room_for(const layout::Box& box, const Leaf& pattern) {
  return {at::empty(box.sizes, pattern.local.scalar_type()),
          pattern.shape,
          {{box, layout::Shape(box.sizes.size(), 0)}}};
}

void put_box(WireWriter& out, const layout::Box& box, const Leaf& source, const Leaf& pattern) {
  const Leaf room = room_for(box, pattern);
  copy_parts(room, source);
  out.put_bytes({static_cast<const char*>(room.local.const_data_ptr()), room.local.nbytes()});
  for (const int64_t offset : box.offsets) out.put(offset);
  for (const int64_t size : box.sizes) out.put(size);
}

void take_boxes(std::string_view message, const Leaf& target) {
  for (WireReader in(message); !in.done();) {
    const std::string_view bytes = in.get_bytes();
    layout::Box box = layout::Box::whole(target.shape);
    for (int64_t& offset : box.offsets) offset = in.get<int64_t>();
    for (int64_t& size : box.sizes) size = in.get<int64_t>();
    const Leaf room = room_for(box, target);
    if (bytes.size() != room.local.nbytes()) fail("the ranks hold a tensor in different dtypes");
    std::memcpy(room.local.mutable_data_ptr(), bytes.data(), bytes.size());
    copy_parts(target, room);
  }
}

}  // namespace

at::Tensor gather_whole(const Leaf& leaf, Channel& channel, bool keep, at::Device device) {
  Leaf whole;
  if (keep) whole = Leaf::whole(at::empty(leaf.shape, leaf.local.options().device(device)));
  for (const layout::Box& slab : slabs_of(leaf)) {
    WireWriter out;
    for (const Part& part : leaf.parts) {
      if (const auto shared = layout::intersect(part.box, slab)) put_box(out, *shared, leaf, leaf);
    }
    const std::string all =
        channel.combine(kGather, out.take(), [](std::string_view lower, std::string_view higher) {
          return std::string(lower).append(lower == higher ? "" : higher);
        });
    if (keep) take_boxes(all, whole);
  }
  return whole.local;
}

void scatter_whole(const at::Tensor& whole, const Leaf& target, Channel& channel) {
  for (const layout::Box& slab : slabs_of(target)) {
    WireWriter out;
    if (channel.rank() == 0) put_box(out, slab, Leaf::whole(whole), target);
    take_boxes(channel.broadcast(kScatter, out.take()), target);
  }
}

StateDict broadcast_outline(const StateDict& dict, Channel& channel) {
  StateDict own;
  WireWriter out;
  channel.together(kScatter, [&] {
    if (channel.rank() != 0) return;
    own.tree = own.adopt(dict.tree, dict);
    std::string tree;
    format::append_tree_json(tree, own.tree);
    out.put_bytes(tree);
    for (const Leaf& leaf : own.tensors) {
      if (leaf.sharded)
        fail("broadcast_from_rank0 needs a full state dict, but this one is sharded");
      out.put(leaf.local.scalar_type()).put(leaf.shape.size());
      for (const int64_t size : leaf.shape) out.put(size);
    }
  });
  const std::string message = channel.broadcast(kScatter, out.take());
  if (channel.rank() == 0) return own;
  WireReader in(message);
  own.tree = format::tree_from_json(format::parse_json(in.get_bytes(), format::kTreeJsonLimits));
  while (!in.done()) {
    const auto dtype = in.get<at::ScalarType>();
    layout::Shape shape(in.get<size_t>());
    for (int64_t& size : shape) size = in.get<int64_t>();
    own.add(Leaf::whole(at::empty(shape, at::dtype(dtype).device(at::kMeta))));
  }
  return own;
}

}  // namespace shardkit::state
