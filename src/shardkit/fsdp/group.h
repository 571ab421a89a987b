#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/comm/transport.h"
#include "shardkit/fsdp/collector.h"
#include "shardkit/fsdp/gradient.h"
#include "shardkit/fsdp/shard.h"
#include "shardkit/fsdp/summary.h"
#include "shardkit/fsdp/whole.h"

namespace shardkit::fsdp {

struct ParamInit {
  std::string name;  ///< Within the unit.
  tensor::Split split;
  std::shared_ptr<Face> face;
};

/// What is fixed when a group is made. It is the same on every rank.
struct GroupOptions {
  std::optional<at::ScalarType> param_dtype;
  std::optional<at::ScalarType> reduce_dtype;
  bool offload = false;    ///< Shards rest on the CPU,
  bool pin_memory = true;  ///< in page-locked memory.
  int keep_across = 0;     ///< See BankSpec.
};

/// Bits that ranks OR together when a pass opens or closes. Each group has a range of them.
using Marks = std::vector<bool>;

/// The parameters of one unit, which are gathered and reduced together. The engine says when.
class Group : public std::enable_shared_from_this<Group> {
 public:
  /// What a group needs of its mesh.
  struct Site {
    comm::Position position;
    at::Device device = at::kCPU;
    std::shared_ptr<Channel> channel;
    std::shared_ptr<comm::Transport> transport;
    std::shared_ptr<tensor::Pool> pool;
  };

  /// What the user may change between passes.
  struct Settings {
    bool sync = true;
    bool across_replicas = true;
    bool reshard_after_backward = true;
    bool zeros_for_unused = false;
    std::optional<double> divide_factor;  ///< By default, the number of ranks.
  };

  struct Param {
    explicit Param(ParamInit init)
        : name(std::move(init.name)),
          shard(std::move(init.face), init.split),
          spec{std::move(init.split)} {}

    std::string name;
    std::string title;  ///< With the unit's name, for errors.
    Shard shard;
    comm::ParamSpec spec;  ///< In memory order.
    Whole whole;
    Gradient gradient{shard, title};
    std::shared_ptr<const GradientSink> sink;
    NodePtr collector;
    /// Of a leaf with hooks, from forward to backward, so that they run alike on ranks that skip
    /// it.
    NodePtr gate;
    /// Whether reductions carry it. A frozen parameter stays in until a backward has ended, since a
    /// graph may still hold it.
    bool in_reductions = false;
    bool set_after_sharding = false;  ///< And before the first forward.
    // As they were when the whole last followed the leaf.
    bool leaf_required_grad = false;
    bool whole_required_grad = false;
    int64_t leaf_version = 0;
    at::Tensor no_gradient;  ///< What the whole shows as its `grad`, if the front needs one.
  };

  /// The marks of a group as a whole. One for each parameter follows them.
  enum Mark : uint8_t {
    // When a forward opens; see Findings.
    kReplaced,
    kOutdated,
    // When a pass closes.
    kWholeWritten,
    kCalledAfterEdit,  ///< A call followed an edit of a shard within the pass.
    kCalledUnaware,    ///< The pass called it, and never gathered it afresh.
    kGroupMarks,
  };

  Group(uint32_t id, GroupOptions options, Site site)
      : id_(id), options_(options), site_(std::move(site)) {}

  /// Those that it has already, by their faces, stay as they are. `adopt` must follow.
  void set_params(std::vector<ParamInit> params, size_t first_mark);

  [[nodiscard]] uint32_t id() const { return id_; }
  [[nodiscard]] size_t size() const { return params_.size(); }
  [[nodiscard]] size_t mark(Mark which) const { return first_mark_ + which; }
  [[nodiscard]] const std::string& name() const { return name_; }
  void set_name(const std::string& name);

  // Shards: group.cpp.

  struct Findings {
    bool replaced = false;  ///< A leaf has other memory, so `adopt` is needed.
    bool outdated = false;  ///< Wholes that any rank has kept must be gathered again.
  };
  /// Looks at the leaves before a pass, and adds to `signature` what must be the same on all ranks.
  Findings inspect(std::string& signature);
  /// Takes the leaves' memory as the shards, and makes replicas and scalars agree. Every rank must
  /// call it.
  void adopt();
  [[nodiscard]] bool is_on_meta() const;
  /// Has the next `inspect` ask for adoption, since users often initialise after sharding.
  void distrust() { trusted_ = false; }
  [[nodiscard]] bool is_trusted() const { return trusted_; }
  /// Throws on every rank if two shards of a parameter hold the same random numbers. A rank that
  /// has not `drawn` any since sharding vouches for its own. Every rank must call it.
  void check_shards_differ(bool drawn) const;

  /// See comm::Bank.
  void publish();
  // See tensor::EditWatch.
  void watch_memory();
  void stop_watching_memory();
  /// Whether a shard may have changed within the pass, so that a gather which began earlier is
  /// void.
  [[nodiscard]] bool may_be_edited() const;
  [[nodiscard]] bool was_edited() const;
  [[nodiscard]] bool was_aliased() const;
  /// For a gathered group: compares the shards that may have changed in a way that counts no edit.
  [[nodiscard]] bool differs_from_shards() const;
  /// Takes the shards as they now are, for a fresh gather. It does not communicate.
  void follow_edits();
  /// For an optimizer that is about to step these. It throws if their gradients are incomplete.
  void note_step(const std::vector<size_t>& params);
  void append_leaves(std::vector<at::Tensor>& leaves) const;

  // Wholes: group_wholes.cpp.

  [[nodiscard]] comm::Bank& bank() const;
  [[nodiscard]] bool is_gathered() const { return gathered_; }
  [[nodiscard]] bool backs(const at::Tensor& tensor) const;
  void append_wholes(std::vector<at::Tensor>& wholes) const;
  [[nodiscard]] int64_t whole_bytes() const { return whole_bytes_; }
  /// Counts it in the summary too.
  std::unique_ptr<comm::Gather> start_gather(comm::GatherFor purpose);
  void fill(comm::Gather& gather);
  /// Wholes that the group does not keep: the gather's, or with none, clones of its own.
  [[nodiscard]] std::vector<at::Tensor> copies(comm::Gather* gather) const;
  /// Frees the wholes, unless they are pinned, held or staying. One that was written to remains.
  void release();
  /// Whether the wholes serve the next forward too, unless a shard changes before it.
  [[nodiscard]] bool is_kept() const;
  void drop_wholes();

  /// Runs `collect` within a backward pass, which it may have to open.
  using Collect = std::function<void(Group& group, Param& param, at::Tensor gradient)>;
  /// While pinned, the modules show the wholes. Their gradients go to `collect` if it is given.
  void pin(const std::shared_ptr<const Collect>& collect);
  void unpin();
  /// The same as a pin, for the user, and it does not nest.
  void hold(std::shared_ptr<const Collect> collect);
  void end_hold();
  [[nodiscard]] bool is_held() const { return held_; }

  /// What the modules show between calls, as FSDP2's do if the unit has not been resharded.
  [[nodiscard]] View resting_view() const { return resting_view_; }
  void set_resting_view(View view);
  /// Whether a parameter's whole still stands for its leaf. Freezing either freezes both.
  bool is_current(size_t param);
  void update_faces();

  // Writes to wholes: group_wholes.cpp.

  /// Whether this rank has any. It throws if one gave a whole another shape.
  bool find_writes();
  /// Before shards are published within a pass, which changes what writes are compared with.
  void notice_writes();
  /// Takes all ranks' writes into the shards and the wholes. Every rank must call it.
  void merge_writes();
  /// The same outside a pass, where this rank can take only its own rows. The next `inspect` makes
  /// sure that all wrote the same.
  void keep_own_writes();
  void discard_writes();
  /// Names the parameters that `keep_own_writes` has seen since the last call, with their values.
  std::string take_write_record() { return std::exchange(write_record_, {}); }

  // Gradients: group_gradients.cpp.

  void collect(Param& param, at::Tensor gradient);
  /// For a gradient whose memory the caller will reuse.
  void collect_copy(size_t param, const at::Tensor& gradient);
  [[nodiscard]] bool has_pending() const;
  /// Marks the pending gradients that the user has cleared. It throws if one cannot be completed.
  void review_pending(Marks& marks) const;
  void resume_pending(const Marks& marks);
  /// Throws if a part of one of these gradients is still pending.
  void check_synced(const std::vector<size_t>& params) const;
  [[nodiscard]] bool reduces_across_replicas() const;
  [[nodiscard]] bool needs_reduce();
  /// Without `contribute`, this rank sends zeros and keeps nothing.
  void start_reduce(bool across_replicas, bool contribute);
  void mark_collected(Marks& marks) const;
  /// For a group in a model whose backward has run: marks what is to get zeros if it is unused.
  void mark_unused(Marks& marks) const;
  /// Ends a backward, and appends the hooks that follow complete gradients. Returns whether any
  /// rank had a gradient for the group.
  bool commit(const Marks& marks, std::vector<std::function<void()>>& hooks);
  void abandon_gradients();

  UnitSummary summary(bool reset);

  Settings settings;
  UnitSummary costs;  ///< The counters of the summary.
  // The engine's numbers of passes.
  uint64_t last_inspected = 0;
  uint64_t last_forward = 0;  ///< With gradients.
  // In that forward.
  int calls_in_forward = 0;
  uint64_t last_call = 0;
  bool kept_by_budget = false;

 private:
  [[nodiscard]] at::Device home() const;
  [[nodiscard]] size_t mark_of(size_t param) const { return first_mark_ + kGroupMarks + param; }
  void check_shard(const Param& param, const at::Tensor& local) const;
  void hold_shard(size_t param);
  void allocate();
  void agree_on_scalars();
  void connect_gradients(bool collect);
  void follow_assignments();
  static void follow_freezing(Param& param, const at::Tensor& leaf);

  uint32_t id_;
  size_t first_mark_ = 0;
  std::string name_;
  GroupOptions options_;
  Site site_;
  std::vector<std::shared_ptr<Param>> params_;  ///< Graphs refer to them weakly.
  std::unique_ptr<comm::Bank> bank_;
  int64_t whole_bytes_ = 0;
  int64_t foreign_bytes_ = 0;  ///< The part of them that other ranks hold.
  bool trusted_ = false;

  bool gathered_ = false;
  int pins_ = 0;
  bool held_ = false;
  /// A compiled graph that ends a hold afterwards puts back the wholes that it found.
  bool was_held_ = false;
  View resting_view_ = View::kLeaves;
  View view_ = View::kLeaves;
  std::shared_ptr<const Collect> collect_;

  std::string misassigned_;  ///< The title of a parameter whose whole was given another shape.
  std::string write_record_;
};

}  // namespace shardkit::fsdp
