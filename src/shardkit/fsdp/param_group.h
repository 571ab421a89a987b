#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/fsdp/gradient_sync.h"
#include "shardkit/fsdp/summary.h"

namespace shardkit::fsdp {

class Unit;

/// The parameters of one unit, which are gathered and reduced together, as in FSDP2's
/// FSDPParamGroup. Its three members own their state, and the passes say when things happen.
class ParamGroup : public std::enable_shared_from_this<ParamGroup> {
 public:
  /// Collects a gradient within a backward pass, which it may have to open.
  using Collect = std::function<void(ParamGroup& group, Gradient& part, at::Tensor gradient)>;

  /// The group's own PassFlags. Those of its GradientSync follow them.
  enum Flag : uint8_t {
    // When a forward opens.
    kReplaced,  ///< A sharded parameter has other memory.
    kOutdated,  ///< Unsharded parameters that any rank has kept must be gathered again.
    // When a pass closes.
    kUnshardedWritten,
    kCalledAfterEdit,        ///< A call followed an edit of a shard within the pass.
    kCalledWithoutRegather,  ///< A call used a gather that began early.
    kOwnFlags,
  };

  ParamGroup(uint32_t id, MeshContext mesh, GroupOptions options, Collect collect)
      : shards(std::move(mesh), options), id_(id), collect_(std::move(collect)) {}

  /// `adopt` must follow.
  void set_params(const ParamList& list, size_t first_flag);
  void set_name(const std::string& name);

  [[nodiscard]] uint32_t id() const { return id_; }
  [[nodiscard]] size_t size() const { return shards.size(); }
  [[nodiscard]] const std::string& name() const { return shards.name(); }
  [[nodiscard]] size_t flag(Flag which) const { return first_flag_ + which; }

  /// Looks at the parameters before a forward, and adds to `signature` what must be the same on all
  /// ranks.
  ShardStore::Changes inspect(std::string& signature);
  /// See ShardStore. Every rank must call it.
  void adopt();
  /// For an optimizer that is about to step these. It throws if their gradients are incomplete.
  void note_step(const std::vector<size_t>& params);

  /// Counts it in the summary too.
  std::unique_ptr<comm::Gather> start_gather(comm::GatherFor purpose);
  UnitSummary summary(bool reset);

  ShardStore shards;
  UnshardedParams unsharded{shards};
  GradientSync gradients{shards, unsharded};
  UnitSummary costs;         ///< The counters of the summary.
  std::weak_ptr<Unit> root;  ///< Of the last forward that may give it gradients.

 private:
  uint32_t id_;
  size_t first_flag_ = 0;
  Collect collect_;
};

}  // namespace shardkit::fsdp
