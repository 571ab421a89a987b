#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/comm/transport.h"
#include "shardkit/fsdp/collector.h"
#include "shardkit/fsdp/face.h"
#include "shardkit/fsdp/gradient.h"
#include "shardkit/fsdp/summary.h"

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
  bool offload = false;  ///< Shards rest on the CPU.
  // See BankSpec.
  bool pin_memory = true;
  int keep_across = 0;
};

/// The parameters that one `fully_shard` call took, which are gathered and reduced together. It
/// knows nothing of passes; the engine says when.
class Group {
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
    std::optional<double> divide_factor;  ///< By default, the number of ranks.
  };

  /// `first_mark` is where its parameters lie among a pass's marks.
  Group(uint32_t id, size_t first_mark, std::vector<ParamInit> params, GroupOptions options,
        Site site);

  [[nodiscard]] uint32_t id() const { return id_; }
  [[nodiscard]] size_t size() const { return params_.size(); }
  [[nodiscard]] const std::string& name() const { return name_; }
  void set_name(const std::string& name);

  // Shards.

  /// Looks at the leaves, and adds to `signature` what must be the same on all ranks. Returns
  /// whether `adopt` is needed, since a leaf has been given other memory.
  bool inspect(std::string& signature);
  /// Takes the leaves' values into the bank. Every rank must call it.
  void adopt();
  [[nodiscard]] bool is_on_meta() const;
  /// Has the next `inspect` ask for adoption, which makes replicas and scalars agree.
  void distrust() { trusted_ = false; }

  /// The name of a leaf that has been edited in place since `inspect`, or null.
  [[nodiscard]] const std::string* edited_leaf() const;
  void append_leaves(std::vector<at::Tensor>& leaves) const;

  // Wholes.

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
  /// Frees the wholes, unless they are pinned or held.
  void release();
  /// Frees wholes that an optimizer may have outdated since they were gathered.
  void release_if_outdated();

  using Collect = std::function<void(size_t param, at::Tensor gradient)>;
  /// While pinned, the modules show the wholes, and gradients go to `collect` if it is given.
  void pin(const std::shared_ptr<const Collect>& collect);
  void unpin();
  /// The same as a pin, for the user, and it does not nest.
  void hold(bool held);
  [[nodiscard]] bool is_held() const { return held_; }
  void update_faces();

  // Gradients.

  void collect(size_t param, at::Tensor gradient);
  /// For a gradient whose memory the caller will reuse.
  void collect_copy(size_t param, const at::Tensor& gradient);
  /// Returns whether a pending gradient was edited in place.
  bool review_pending();
  [[nodiscard]] bool needs_reduce();
  /// Without `contribute`, this rank sends zeros and keeps nothing.
  void start_reduce(bool across_replicas, bool contribute);
  void mark_collected(std::vector<bool>& marks) const;
  /// Ends a backward, and appends the leaves whose gradients are complete. Returns whether any
  /// rank had a gradient for the group.
  bool commit(const std::vector<bool>& marks, std::vector<at::Tensor>& complete);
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
  struct Param {
    std::string name;
    std::shared_ptr<Face> face;
    comm::ParamSpec spec;
    at::Tensor shard;
    at::Tensor blank;  ///< A plain tensor over the whole's storage.
    at::Tensor whole;
    std::string released_message;
    NodePtr collector;
    Gradient gradient;
    /// Whether reductions carry it. A frozen parameter stays in until a backward has ended, since a
    /// graph may still hold it.
    bool in_reductions = false;
    bool got_gradient = false;  ///< In the last backward.
    int64_t leaf_version = 0;
    int64_t whole_version = 0;
    /// The leaf's count of edits, and what it was at `inspect`.
    c10::VariableVersion edits{c10::VariableVersion::DISABLED};
    uint32_t inspected_edits = 0;
  };

  [[nodiscard]] at::Device home() const;
  void check_shard(const Param& param, const at::Tensor& local) const;
  void allocate();
  void make_whole(Param& param, at::ScalarType dtype);
  void agree_on_scalars();
  void drop_wholes();
  static void follow_version(Param& param, const at::Tensor& leaf);
  void undo_writes();

  uint32_t id_;
  size_t first_mark_;
  std::string name_;
  GroupOptions options_;
  Site site_;
  std::vector<Param> params_;
  std::unique_ptr<comm::Bank> bank_;
  int64_t whole_bytes_ = 0;
  int64_t foreign_bytes_ = 0;  ///< The part of them that other ranks hold.
  bool trusted_ = false;
  bool gathered_ = false;
  bool kept_after_backward_ = false;
  int pins_ = 0;
  bool held_ = false;
  /// A compiled graph that ends a hold afterwards puts back the wholes that it found.
  bool was_held_ = false;
  bool showing_wholes_ = false;
  bool warned_ = false;
  bool reduced_across_ = false;  ///< In this backward.
};

}  // namespace shardkit::fsdp
