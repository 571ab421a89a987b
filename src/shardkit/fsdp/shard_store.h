#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/comm/transport.h"
#include "shardkit/fsdp/options.h"
#include "shardkit/fsdp/sharded_param.h"

namespace shardkit::fsdp {

/// What a unit needs of its mesh.
struct MeshContext {
  comm::Position position;
  at::Device device = at::kCPU;
  std::shared_ptr<Channel> channel;
  std::shared_ptr<comm::Transport> transport;
  std::shared_ptr<tensor::Pool> pool;
};

/// What is fixed when a unit is made. It is the same on every rank.
struct GroupOptions {
  std::optional<at::ScalarType> param_dtype;
  std::optional<at::ScalarType> reduce_dtype;
  bool offload = false;    ///< Shards rest on the CPU,
  bool pin_memory = true;  ///< in page-locked memory.
  int keep_across = 0;     ///< See comm::ExchangeSpec.
  /// The parameters are tensor subclasses, whose own code makes the unsharded ones. The binding
  /// gathers them, and its local shards only stand in for theirs, with the shape of a gradient.
  bool subclasses = false;
  /// Without `reduce_dtype`: the parameter's own dtype, and not the one that modules compute with.
  bool reduce_in_own_dtype = false;
  Compression compression;
};

/// Why parameters of these dtypes cannot have the compression, or nothing.
std::string compression_problem(const Compression& compression,
                                std::span<const at::ScalarType> dtypes);

/// A unit's parameters, in the order of their binding.
struct ParamList {
  struct Entry {
    std::string name;  ///< Within the unit.
    tensor::Split split;
    std::optional<size_t> previous;  ///< Its number, if the unit has it already.
  };

  std::shared_ptr<ModuleBinding> binding;
  std::vector<Entry> entries;

  /// Rearranges what an owner has for each parameter. `make(i)` gives it for a new one.
  template <typename Part, typename Make>
  void rearrange(std::vector<Part>& parts, const Make& make) const {
    std::vector<Part> old = std::exchange(parts, {});
    for (const Entry& entry : entries) {
      parts.push_back(entry.previous ? std::move(old.at(*entry.previous)) : make(parts.size()));
    }
  }
};

/// Owns a unit's local shards, and the transport's handle on them.
class ShardStore {
 public:
  ShardStore(MeshContext mesh, GroupOptions options) : mesh_(std::move(mesh)), options_(options) {}

  /// `update_specs` must follow.
  void set_params(const ParamList& list);
  void set_name(const std::string& name);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const MeshContext& mesh() const { return mesh_; }
  [[nodiscard]] ModuleBinding& binding() const { return *binding_; }
  [[nodiscard]] size_t size() const { return params_.size(); }
  [[nodiscard]] ShardedParam& operator[](size_t param) const { return *params_.at(param); }
  [[nodiscard]] bool is_on_meta() const;
  [[nodiscard]] bool is_allocated() const { return exchange_ != nullptr; }
  [[nodiscard]] bool has_subclasses() const { return options_.subclasses; }

  // See comm::Transport and comm::ShardExchange. These use the program's collectives, if any.
  [[nodiscard]] bool gathers_locally() const;
  [[nodiscard]] bool has_custom_collectives() const;
  std::unique_ptr<comm::Gather> start_gather(comm::GatherFor purpose) const;
  void start_reduce(comm::Reduction reduction) const;
  [[nodiscard]] comm::ShardExchange& exchange() const;

  struct Changes {
    bool replaced = false;  ///< A parameter has other memory, so `adopt` is needed.
    bool edited = false;    ///< Values may have changed, in either way.
  };
  /// Looks at the shards before a pass, and adds to `signature` what must be the same on all ranks.
  Changes inspect(std::string& signature);
  /// An edit that `inspect` has found stays reported until the ranks have agreed on it, since the
  /// pass may fail to open.
  [[nodiscard]] bool is_outdated() const { return outdated_; }
  void acknowledge_edits() { outdated_ = false; }
  /// Takes the parameters' dtypes and memory formats. Every rank must call it, and then `adopt`.
  void update_specs();
  /// Takes the parameters' memory as the shards, and makes replicas and scalars agree.
  void adopt();
  /// Has the next `inspect` ask for adoption, since users often initialise after sharding.
  void await_first_pass() { state_ = State::kAwaitingFirstPass; }
  [[nodiscard]] bool awaits_first_pass() const { return state_ == State::kAwaitingFirstPass; }
  /// Catches ranks that initialised their shards from one seed: throws on all if two are equal.
  /// `drawn` is whether this rank has used its generator since sharding. Every rank must call it.
  void check_shards_differ(bool drawn) const;

  /// See comm::ShardExchange.
  void publish();
  /// See tensor::EditWatch.
  void watch_memory(bool watch);

  // Edits within a pass, which a gather that began earlier has missed.
  [[nodiscard]] bool may_be_edited() const;
  [[nodiscard]] bool was_edited() const;
  [[nodiscard]] bool was_aliased() const;
  /// Takes the shards as they now are, to gather them again. It does not communicate.
  void take_edits();

 private:
  enum class State : uint8_t { kAwaitingFirstPass, kInUse };

  [[nodiscard]] at::Device home() const { return options_.offload ? at::kCPU : mesh_.device; }
  [[nodiscard]] bool has_custom_gather() const;
  [[nodiscard]] comm::CustomContext custom_context() const;
  void check_local(const ShardedParam& param) const;
  void take_memory(ShardedParam& param);
  void compress(comm::ParamSpec& spec) const;
  void allocate();

  MeshContext mesh_;
  GroupOptions options_;
  std::string name_;
  State state_ = State::kAwaitingFirstPass;
  bool outdated_ = false;
  std::shared_ptr<ModuleBinding> binding_;
  std::vector<std::unique_ptr<ShardedParam>> params_;
  std::unique_ptr<comm::ShardExchange> exchange_;
};

}  // namespace shardkit::fsdp
