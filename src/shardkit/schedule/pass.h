#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"

namespace shardkit::schedule {

/// One collective on one group of parameters.
struct Op {
  enum class Kind : uint8_t {
    kGather,
    kReduce,
    kReduceWithinReplica,
    kRegather,  ///< For shards that have changed during the pass. It never starts early.
  };

  Kind kind = Kind::kGather;
  uint32_t group = 0;

  bool operator==(const Op&) const = default;
};

/// The ops that earlier passes of one kind ran, in order. It is the same on every rank.
struct Schedule {
  struct Line {
    Op op;
    uint8_t idle_passes = 0;  ///< How many passes in a row no rank has wanted it.
  };

  std::vector<Line> lines;

  [[nodiscard]] uint64_t fingerprint() const;
};

/// Carries out a pass's ops. `line` tells apart the ops of one pass.
class Executor {
 public:
  virtual ~Executor() = default;

  /// What a gather of the group yields. The same on every rank.
  virtual int64_t bytes_of(uint32_t group) = 0;
  /// Begins the op. Every rank gets the same calls in the same order.
  virtual void start(size_t line, Op op) = 0;
  /// Sends the gathers that were started since the last call, as one bucket.
  virtual void send_gathers() = 0;
  /// The pass has reached an op that was started. If it is not `wanted`, this rank only takes part.
  virtual void reach(size_t line, Op op, bool wanted) = 0;
  /// Completes the reductions in flight, so that no peer waits for this rank while it is blocked.
  virtual void wait_for_reductions() = 0;
  /// Whether a call that threw this has sent nothing, and can be made again.
  [[nodiscard]] virtual bool can_retry(const std::exception& /*error*/) const { return false; }
};

enum class Direction : uint8_t { kForward, kBackward };

/// Orders the collectives of one forward or backward, so that they pair up whatever each rank does.
///
///  1. Every rank walks the whole schedule. It takes part in the ops that it did not want, with
///     zeros for gradients. Nothing is agreed on the way, and buckets of gathers start early.
///  2. Past the schedule's end, ranks propose what they want next, all run one of the proposals,
///     and they go on until nobody wants anything.
///  3. What ran becomes the next schedule.
///
/// So a steady pass costs one agreement here, and one in which ranks differ is slower but right.
class Pass {
 public:
  struct Options {
    std::string operation;  ///< For the channel's errors.
    Direction direction = Direction::kForward;
    // The same on every rank.
    int prefetch = 1;          ///< How many buckets may run ahead.
    int64_t bucket_bytes = 0;  ///< Neighbouring gathers are one bucket, as far as they fit.
  };

  struct Outcome {
    Schedule schedule;
    std::vector<bool> flags;  ///< The union of all ranks' flags.
  };

  /// Starts the first gathers.
  Pass(Schedule schedule, Options options, Channel& channel, Executor& executor);

  /// Returns once `op` has been reached as wanted.
  void need(Op op);

  /// Serves the other ranks until all have finished.
  Outcome finish(const std::vector<bool>& flags);

 private:
  struct Progress {
    bool started = false;
    bool wanted = false;
    size_t bucket = 0;  ///< Of a gather.
  };

  void start(size_t line);
  void form_buckets();
  void send_buckets(size_t count);
  void step(bool wanted);
  void run_out_schedule();
  /// One round of step 2. Returns what ran, and leaves the union of `flags` in it.
  std::optional<Op> negotiate(std::optional<Op> proposal, std::string& flags);
  [[nodiscard]] Schedule next_schedule(const std::string& wanted_by_any) const;

  Schedule schedule_;
  std::vector<Progress> progress_;
  std::vector<std::vector<size_t>> buckets_;  ///< The lines of each.
  size_t sent_buckets_ = 0;
  size_t cursor_ = 0;
  size_t scheduled_;  ///< Later lines were negotiated.
  Options options_;
  Channel& channel_;
  Executor& executor_;
};

}  // namespace shardkit::schedule
