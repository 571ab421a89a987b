#include "shardkit/store/prepared_save.h"

#include <algorithm>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/format/tree.h"
#include "shardkit/store/holdings.h"
#include "shardkit/store/ties.h"

namespace shardkit::store {
namespace {

io::Bytes piece_bytes(std::span<const Leaf> leaves, PiecePlace place) {
  const LocalTensor& tensor = *leaves[place.leaf].tensor;
  const Piece& piece = tensor.pieces[place.piece];
  return {piece.data, static_cast<size_t>(piece.box.numel() * dtype_size(tensor.dtype))};
}

/// The cached plan, if it still stands on every rank, or else a new one.
std::shared_ptr<const SavePlan> agree_on_plan(const MergedTree& merged,
                                              std::span<const std::string> names, Channel& channel,
                                              const std::shared_ptr<const SavePlan>& cached) {
  std::string own = describe_holdings(merged.leaves, channel.rank());
  const bool stands = cached && cached->rank == channel.rank() &&
                      cached->world_size == channel.size() && cached->own_holdings == own &&
                      std::ranges::equal(cached->tensors, names, {}, &format::StoredTensor::name);
  if (channel.all_equal("save", stands ? to_hex(cached->all_holdings_checksum) : "")) return cached;

  const std::string all =
      channel.combine("save", own, [&](std::string_view lower, std::string_view higher) {
        return merge_holdings(lower, higher, names);
      });
  auto plan = std::make_shared<SavePlan>();
  channel.fail_together("save", [&] {
    *plan = plan_save(all, names, merged.leaves, channel.rank(), channel.size());
  });
  plan->own_holdings = std::move(own);
  return plan;
}

std::string add_checksum_sums(std::string_view lower, std::string_view higher) {
  std::vector<uint64_t> sums = WireReader(lower).get_list<uint64_t>();
  std::ranges::transform(sums, WireReader(higher).get_list<uint64_t>(), sums.begin(), std::plus());
  return WireWriter().put(sums).take();
}

/// Costs one number per tensor on the wire, however many ranks and boxes there are.
void check_replicas(const SavePlan& plan, std::span<const Leaf> leaves, Channel& channel) {
  if (!plan.any_replica_checks) return;
  std::vector<uint64_t> sums(plan.tensors.size(), 0);
  for (const auto& [place, weight] : plan.replica_checks) {
    const io::Bytes bytes = piece_bytes(leaves, place);
    // With the offsets mixed in, differences in two boxes of a tensor cannot cancel.
    WireWriter digest;
    digest.put(checksum(bytes.data(), bytes.size()));
    const Leaf& leaf = leaves[place.leaf];
    digest.put(leaf.tensor->pieces[place.piece].box.offsets);
    sums[leaf.number] += checksum(digest.take()) * static_cast<uint64_t>(weight);
  }
  sums = WireReader(channel.combine("save", WireWriter().put(sums).take(), add_checksum_sums))
             .get_list<uint64_t>();
  std::vector<std::string_view> differing;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] != 0) differing.emplace_back(plan.tensors[i].name);
  }
  if (differing.empty()) return;
  fail("save: the tensor ", quote(differing.front()),
       differing.size() > 1 ? concat(" (and ", differing.size() - 1, " more)") : "",
       " has different values on ranks that hold the same part of it; if it is meant to differ, ",
       "wrap it in PerRank");
}

}  // namespace

io::Bytes PreparedSave::bytes_of(format::CellId cell) const {
  return piece_bytes(merged.leaves, plan->writes.at(cell));
}

format::Manifest PreparedSave::manifest(uint64_t id,
                                        std::map<int64_t, format::FileRecord> files) && {
  return {.id = id,
          .world_size = plan->world_size,
          .files = std::move(files),
          .tensors = plan->tensors,
          .tree = std::move(merged.tree),
          .rank_copies = std::move(stacks.copies),
          .rank_values = std::move(merged.rank_values)};
}

PreparedSave prepare_save(const Snapshot& snapshot, format::Packing packing, PlanCache& cache,
                          Channel& channel) {
  channel.fail_together("save", [&] { check_snapshot(snapshot, channel.rank()); });
  if (!channel.all_equal("save", packing == format::Packing::kDcp ? "dcp" : "shardkit"))
    fail("save: the ranks were given different formats");
  PreparedSave save{.merged = merge_trees(snapshot, channel)};
  std::vector<std::string> names = format::name_tensors(save.merged.tree);
  share_tied_tensors(save.merged, names, channel);
  save.stacks = stack_differing_buffers(save.merged.leaves, names, channel);
  cache.plan = save.plan = agree_on_plan(save.merged, names, channel, cache.plan);
  check_replicas(*save.plan, save.merged.leaves, channel);
  return save;
}

Written gather_written(const Written& mine, const SavePlan& plan, Channel& channel) {
  WireWriter out;
  out.put(plan.all_holdings_checksum).put_bytes(mine.trouble);
  for (const auto& [number, record] : mine.files)
    out.put(number).put(record.size).put(record.head_size).put(record.head_checksum);
  Written all;
  for (const std::string& message : channel.all_gather("save", out.take())) {
    WireReader in(message);
    if (in.get<uint64_t>() != plan.all_holdings_checksum) {
      fail("save: the ranks made different plans; all must run the same release of shardkit");
    }
    all.trouble = first_present(all.trouble, in.get_bytes());
    while (!in.done()) {
      const auto number = in.get<int64_t>();
      all.files[number] = {in.get<int64_t>(), in.get<int64_t>(), in.get<uint64_t>()};
    }
  }
  return all;
}

}  // namespace shardkit::store
