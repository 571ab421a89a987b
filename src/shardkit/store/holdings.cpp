#include "shardkit/store/holdings.h"

#include <algorithm>
#include <iterator>

#include "shardkit/base/wire.h"

namespace shardkit::store {
namespace {

void put_holding(WireWriter& out, const Holding& holding) {
  out.put(holding.number).put(holding.dtype).put(holding.sameness).put(holding.shape);
  out.put(holding.grids.size());
  for (const layout::Grid& grid : holding.grids)
    out.put(grid.owner).put(grid.copies).put(grid.copy_step).put(grid.axes);
}

Holding get_holding(WireReader& in) {
  Holding holding{in.get<int64_t>(), in.get<DType>(), in.get<Sameness>(), in.get_list()};
  holding.grids.resize(in.get<size_t>());
  for (layout::Grid& grid : holding.grids) {
    for (int64_t* number : {&grid.owner, &grid.copies, &grid.copy_step})
      *number = in.get<int64_t>();
    grid.axes = in.get_list<layout::Axis>();
  }
  return holding;
}

void absorb_holding(Holding& lower, Holding higher, const std::string& name) {
  if (lower.sameness != higher.sameness) lower.sameness = Sameness::kUnchecked;
  if (lower.dtype != higher.dtype || lower.shape != higher.shape) {
    if (lower.sameness == Sameness::kDifferent) return;
    fail("save: ", quote(name), " is ", dtype_name(lower.dtype), " ",
         layout::to_string(lower.shape), " on one rank and ", dtype_name(higher.dtype), " ",
         layout::to_string(higher.shape),
         " on another; if it is meant to differ, wrap it in PerRank");
  }
  std::ranges::move(higher.grids, std::back_inserter(lower.grids));
  layout::coalesce(lower.grids);
}

}  // namespace

std::string describe_holdings(std::span<const Leaf> leaves, int rank) {
  WireWriter out;
  for (const auto& [number, tensor, sameness] : leaves) {
    Holding holding{number, tensor->dtype, sameness, tensor->shape};
    for (const Piece& piece : tensor->pieces) {
      if (!piece.box.empty()) holding.grids.push_back(layout::Grid::of(piece.box, rank));
    }
    put_holding(out, holding);
  }
  return out.take();
}

std::string merge_holdings(std::string_view lower, std::string_view higher,
                           std::span<const std::string> names) {
  std::vector<Holding> others = decode_holdings(higher);
  auto other = others.begin();
  WireWriter out;
  for (WireReader in(lower); !in.done();) {
    Holding holding = get_holding(in);
    while (other != others.end() && other->number < holding.number) put_holding(out, *other++);
    if (other != others.end() && other->number == holding.number) {
      absorb_holding(holding, std::move(*other++), names[holding.number]);
    }
    put_holding(out, holding);
  }
  while (other != others.end()) put_holding(out, *other++);
  return out.take();
}

std::vector<Holding> decode_holdings(std::string_view message) {
  std::vector<Holding> holdings;
  for (WireReader in(message); !in.done();) holdings.push_back(get_holding(in));
  return holdings;
}

}  // namespace shardkit::store
