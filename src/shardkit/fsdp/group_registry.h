#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/fsdp/param_group.h"

namespace shardkit::fsdp {

using Groups = std::vector<std::shared_ptr<ParamGroup>>;
using Transports = std::vector<std::shared_ptr<comm::Transport>>;

/// The groups that share the passes of one mesh, numbered alike on every rank. It owns none. A
/// group may lie on another mesh of only some of the ranks, if the others have a like one in its
/// place.
class GroupRegistry {
 public:
  /// The flag that says that the pass failed on some rank.
  static constexpr size_t kFailedFlag = 0;

  /// `mesh` has no pool, since that ends with the last group.
  explicit GroupRegistry(MeshContext mesh) : mesh_(std::move(mesh)), transports_{mesh_.transport} {}

  /// Every rank must call them.
  std::shared_ptr<ParamGroup> make(MeshContext mesh, const std::string& name, const ParamList& list,
                                   const GroupOptions& options, ParamGroup::Collect collect);
  void set_params(const std::shared_ptr<ParamGroup>& group, const ParamList& list);

  [[nodiscard]] const MeshContext& mesh() const { return mesh_; }
  /// The mesh's own first, and then those of groups on other meshes.
  [[nodiscard]] const Transports& transports() const { return transports_; }
  /// Those with parameters, in the order of their making.
  [[nodiscard]] Groups living();
  /// Null if it is gone.
  [[nodiscard]] std::shared_ptr<ParamGroup> find(uint32_t id) const;
  [[nodiscard]] PassFlags blank_flags() const { return PassFlags(next_flag_); }
  /// Whether this rank has drawn random numbers since the last group was made.
  [[nodiscard]] bool has_drawn_since_sharding() const { return random_state() != random_state_; }

 private:
  [[nodiscard]] uint64_t random_state() const;

  MeshContext mesh_;
  Transports transports_;
  std::weak_ptr<tensor::Pool> pool_;
  std::map<uint32_t, std::weak_ptr<ParamGroup>> groups_;
  uint32_t next_id_ = 0;
  size_t next_flag_ = kFailedFlag + 1;
  uint64_t random_state_ = 0;
};

/// For the end of a pass: flags the groups whose unsharded parameters this rank has written to, and
/// then takes all ranks' writes into the shards.
void flag_writes(const Groups& groups, PassFlags& flags);
void merge_writes(const Groups& groups, const PassFlags& flags);

}  // namespace shardkit::fsdp
