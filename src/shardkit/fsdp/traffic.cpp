#include "shardkit/fsdp/traffic.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/fsdp/own_work.h"
#include "shardkit/schedule/bits.h"

namespace shardkit::fsdp {
namespace {

using schedule::Op;

/// What the ranks tell each other to open a pass.
struct Greeting {
  uint64_t signature = 0;
  uint64_t script = 0;  ///< 0 if the ranks do not all have the same one.
  int prefetch = 0;
  comm::GatherFor purpose = comm::GatherFor::kForward;
  std::string marks;
  std::string writes;
  std::string problem;

  static Greeting read(std::string_view bytes) {
    WireReader in(bytes);
    return {in.get<uint64_t>(),         in.get<uint64_t>(),          in.get<int>(),
            in.get<comm::GatherFor>(),  std::string(in.get_bytes()), std::string(in.get_bytes()),
            std::string(in.get_bytes())};
  }

  [[nodiscard]] std::string write() const {
    return WireWriter()
        .put(signature)
        .put(script)
        .put(prefetch)
        .put(purpose)
        .put_bytes(marks)
        .put_bytes(writes)
        .put_bytes(problem)
        .take();
  }

  static std::string merge(std::string_view lower, std::string_view higher) {
    Greeting a = read(lower);
    const Greeting b = read(higher);
    if (a.problem.empty()) a.problem = b.problem;
    if (a.problem.empty() && a.signature != b.signature) {
      a.problem =
          "ranks differ in which parameters require gradients, in their dtypes, or in the units "
          "that they still hold";
    }
    if (a.problem.empty() && a.writes != b.writes) a.problem = unequal_writes(a.writes, b.writes);
    if (a.script != b.script) a.script = 0;
    a.prefetch = std::min(a.prefetch, b.prefetch);
    a.purpose = std::min(a.purpose, b.purpose);
    a.marks = schedule::union_of(a.marks, b.marks);
    return a.write();
  }

  static std::string unequal_writes(std::string_view a, std::string_view b) {
    if (a.size() < b.size()) std::swap(a, b);
    const std::string_view before = a.substr(0, std::ranges::mismatch(a, b).in1 - a.begin());
    const std::string_view line = a.substr(before.rfind('\n') + 1);
    return concat("ranks made different writes to ",
                  line.substr(0, line.rfind(' ', line.find('\n'))),
                  " while it was gathered between passes, and each has kept only its own rows. "
                  "Write the same on every rank, or call reshard() first and write to the shards");
  }
};

/// Tells a rank that has waited in vain what for.
template <typename Action>
auto waiting_for(const char* collective, const Group& group, const Action& action) {
  try {
    return action();
  } catch (const PeerError& error) {
    throw PeerError(concat(
        error.what(), ". This rank was waiting for the ", collective, " of unit ",
        quote(group.name()),
        ". A rank that is alive may have skipped that unit, and be waiting in a collective of your "
        "own: call the unit on every rank, or move that collective out of forward and backward"));
  }
}

/// Adds its lifetime to a counter.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  double& seconds_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

void Traffic::Report::noting_problems(const Channel& channel, const std::function<void()>& work) {
  try {
    work();
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    problem = concat("rank ", channel.rank(), ": ", error.what());
  } catch (const c10::Error& error) {
    problem = concat("rank ", channel.rank(), ": ", error.what_without_backtrace());
  }
}

Traffic::Traffic(const Opening& opening, Channel& channel, comm::Transport& transport,
                 FindGroup find_group)
    : channel_(channel),
      transport_(transport),
      find_group_(std::move(find_group)),
      purpose_(opening.purpose),
      script_(opening.script) {
  RECORD_USER_SCOPE("shardkit::open_pass");
  const Report& report = opening.report;
  Greeting mine{.signature = std::hash<std::string>{}(report.signature),
                .prefetch = opening.prefetch,
                .purpose = opening.purpose,
                .writes = report.writes,
                .problem = report.problem};
  const auto is_alive = [&](const auto& line) { return retain(line.op.group) != nullptr; };
  if (std::ranges::all_of(script_->lines, is_alive)) mine.script = script_->fingerprint();
  schedule::set_bits(mine.marks, 0, report.marks);

  const Greeting all =
      Greeting::read(channel_.combine(opening.operation, mine.write(), Greeting::merge));
  if (!all.problem.empty()) fail(opening.operation, ": ", all.problem);
  opening.prepare(schedule::get_bits(all.marks, 0, report.marks.size()));
  purpose_ = all.purpose;
  const bool backward = purpose_ == comm::GatherFor::kBackward;
  pass_.emplace(all.script == 0 ? schedule::Script() : *script_,
                schedule::Pass::Options{
                    "the course of " + opening.operation,
                    backward ? schedule::Direction::kBackward : schedule::Direction::kForward,
                    all.prefetch, comm::kBucketBytes},
                channel_, static_cast<Performer&>(*this));
}

Group* Traffic::retain(uint32_t id) {
  std::shared_ptr<Group>& group = groups_[id];
  if (!group) group = find_group_(id);
  return group.get();
}

std::unique_ptr<comm::Gather> Traffic::obtain(Group& group, comm::GatherFor local_purpose,
                                              bool afresh) {
  const bool local = transport_.gathers_locally();
  if (afresh || !local) {
    const Op op{afresh ? Op::Kind::kGatherAfresh : Op::Kind::kGather, group.id()};
    waiting_for("gather", group, [&] { need(op); });
  }
  if (afresh) uses_[group.id()].aware = uses_[group.id()].void_gathers = true;
  return local ? group.start_gather(local_purpose) : std::move(reached_);
}

bool Traffic::must_gather_afresh(Group& group) {
  Use& use = uses_[group.id()];
  // In backward the program can hardly mean an edit, and penalties on weights make many aliases.
  const bool backward = purpose_ == comm::GatherFor::kBackward;
  const bool edited = group.was_edited();
  use.called = !backward;
  use.edited |= edited && !backward;
  return edited || (!backward && group.was_aliased()) ||
         (use.void_gathers && !(use.current && group.is_gathered()));
}

void Traffic::fill(Group& group, bool afresh) {
  const OwnWork own_work;
  const Stopwatch stopwatch(group.costs.gather_seconds);
  RECORD_USER_SCOPE("shardkit::gather " + group.name());
  group.fill(*obtain(group, purpose_, afresh));
  uses_[group.id()].current = afresh;
}

void Traffic::gather_current(Group& group) {
  const bool afresh = must_gather_afresh(group);
  if (afresh || !group.is_gathered()) fill(group, afresh);
  if (afresh || purpose_ == comm::GatherFor::kBackward) return;
  const OwnWork own_work;
  if (!group.differs_from_shards()) return;
  uses_[group.id()].edited = true;
  fill(group, /*afresh=*/true);
}

void Traffic::gather(Group& group) {
  if (!group.is_gathered()) fill(group, must_gather_afresh(group));
}

std::vector<at::Tensor> Traffic::gather_copies(Group& group) {
  const OwnWork own_work;
  const Stopwatch stopwatch(group.costs.gather_seconds);
  RECORD_USER_SCOPE("shardkit::gather " + group.name());
  const bool afresh = must_gather_afresh(group) ||
                      (purpose_ != comm::GatherFor::kBackward && group.may_be_edited());
  if (group.is_gathered() && !afresh) return group.copies(nullptr);
  return group.copies(obtain(group, comm::GatherFor::kUser, afresh).get());
}

void Traffic::reduce(Group& group) {
  if (!group.needs_reduce()) return;
  const Stopwatch stopwatch(group.costs.reduce_seconds);
  RECORD_USER_SCOPE("shardkit::reduce " + group.name());
  const auto kind =
      group.reduces_across_replicas() ? Op::Kind::kReduce : Op::Kind::kReduceWithinReplica;
  waiting_for("reduction", group, [&] { need({kind, group.id()}); });
}

template <typename Action>
auto Traffic::ending_on_error(const Action& action) {
  try {
    return action();
  } catch (const Error&) {
    over_ = true;
    throw;
  }
}

void Traffic::need(Op op) {
  ending_on_error([&] { pass_->need(op); });
}

Marks Traffic::close(Marks marks) {
  const OwnWork own_work;
  for (const auto& [id, use] : uses_) {
    const Group* group = abandoned_ || !use.called ? nullptr : retain(id);
    if (group == nullptr) continue;
    marks[group->mark(Group::kCalledAfterEdit)] = use.edited;
    marks[group->mark(Group::kCalledUnaware)] = !use.aware;
  }
  // What is left to wait for is the last reduction.
  double unattributed = 0;
  const Stopwatch stopwatch(last_reduced_ ? last_reduced_->costs.reduce_seconds : unattributed);
  RECORD_USER_SCOPE("shardkit::close_pass");
  schedule::Pass::Outcome outcome = ending_on_error([&] { return pass_->finish(marks); });
  over_ = true;
  if (!abandoned_) *script_ = std::move(outcome.script);
  return std::move(outcome.marks);
}

void Traffic::abandon() {
  abandoned_ = true;
  transport_.forget_targets();
}

void Traffic::start(size_t line, Op op) {
  Group* group = retain(op.group);
  if (group == nullptr) fail("another rank is running a sharded model that this rank has dropped");
  const OwnWork own_work;
  transport_.send_reductions();  // If `reach` ran out of memory, they must still go first.
  if (op.kind == Op::Kind::kGather) {
    gathers_[line] = group->start_gather(purpose_);
  } else if (op.kind == Op::Kind::kGatherAfresh) {
    start_afresh(line, *group);
  } else {
    group->start_reduce(op.kind == Op::Kind::kReduce, /*contribute=*/!abandoned_);
    last_reduced_ = group;
  }
}

void Traffic::start_afresh(size_t line, Group& group) {
  if (group.may_be_edited()) {
    Use& use = uses_[group.id()];
    use.void_gathers = true;
    use.current = false;
  }
  if (transport_.gathers_locally()) {
    transport_.settle();
    group.notice_writes();
    const std::string operation = concat("gathering unit ", quote(group.name()), " afresh");
    channel_.barrier(operation);
    channel_.together(operation, [&] { group.follow_edits(); });
    return;
  }
  group.follow_edits();
  // Slices that were kept for backward are as old as the forward.
  const auto purpose =
      purpose_ == comm::GatherFor::kBackward ? comm::GatherFor::kInference : purpose_;
  // If sending runs out of memory, only that is done again.
  if (!gathers_.contains(line)) gathers_[line] = group.start_gather(purpose);
  send_gathers();
}

void Traffic::send_gathers() {
  const OwnWork own_work;
  RECORD_USER_SCOPE("shardkit::send_gathers");
  transport_.send_gathers();
}

void Traffic::reach(size_t line, Op /*op*/, bool wanted) {
  const OwnWork own_work;
  transport_.send_reductions();
  auto gather = gathers_.extract(line);
  if (!gather) return;
  gather.mapped()->wait();
  if (wanted) reached_ = std::move(gather.mapped());
}

void Traffic::settle() {
  const OwnWork own_work;
  transport_.settle();
}

}  // namespace shardkit::fsdp
