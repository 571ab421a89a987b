#include "shardkit/schedule/pass.h"

#include <algorithm>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/schedule/bits.h"

namespace shardkit::schedule {
namespace {

/// A unit that is skipped now and then stays in the schedule, since dropping it costs a slow pass.
constexpr uint8_t kMaxIdlePasses = 4;

constexpr uint64_t kNoProposal = UINT64_MAX;

/// The lowest priority wins. Groups are numbered as they were made, which is mostly the order of
/// forward, so the rank that is furthest behind goes first. A regather goes last, when
/// every rank has come as far as its own change to the shards.
uint64_t priority(Op op, Direction direction) {
  const uint32_t turn = direction == Direction::kForward ? op.group : ~op.group;
  const uint64_t last = op.kind == Op::Kind::kRegather ? 1 : 0;
  return last << 40 | uint64_t{turn} << 8 | static_cast<uint8_t>(op.kind);
}

Op op_of(uint64_t priority, Direction direction) {
  const auto turn = static_cast<uint32_t>(priority >> 8);
  return {static_cast<Op::Kind>(priority & 0xff), direction == Direction::kForward ? turn : ~turn};
}

std::string merge_proposals(std::string_view lower, std::string_view higher) {
  WireReader a(lower);
  WireReader b(higher);
  const uint64_t winner = std::min(a.get<uint64_t>(), b.get<uint64_t>());
  return WireWriter().put(winner).put_bytes(union_of(a.get_bytes(), b.get_bytes())).take();
}

}  // namespace

uint64_t Schedule::fingerprint() const {
  WireWriter out;
  for (const Line& line : lines) out.put(line.op.kind).put(line.op.group).put(line.idle_passes);
  return std::hash<std::string>{}(out.take());
}

Pass::Pass(Schedule schedule, Options options, Channel& channel, Executor& executor)
    : schedule_(std::move(schedule)),
      progress_(schedule_.lines.size()),
      scheduled_(schedule_.lines.size()),
      options_(std::move(options)),
      channel_(channel),
      executor_(executor) {
  form_buckets();
  try {
    send_buckets(options_.prefetch);
  } catch (const std::exception& error) {
    // The first step tries again, when there is a pass that can be closed.
    if (!executor_.can_retry(error)) throw;
  }
}

void Pass::need(Op op) {
  for (size_t line = cursor_; line < schedule_.lines.size(); ++line) {
    if (schedule_.lines[line].op != op) continue;
    while (cursor_ < line) step(false);
    step(true);
    return;
  }
  run_out_schedule();
  std::string no_flags;
  while (negotiate(op, no_flags) != op) no_flags.clear();
}

Pass::Outcome Pass::finish(const std::vector<bool>& flags) {
  run_out_schedule();
  // A bit for each scheduled line, and then the flags. Negotiated lines were wanted by somebody.
  std::string mine;
  for (size_t line = 0; line < scheduled_; ++line) {
    if (progress_[line].wanted) set_bit(mine, line);
  }
  set_bits(mine, scheduled_, flags);
  std::string all = mine;
  while (negotiate(std::nullopt, all)) all = mine;
  return {next_schedule(all), get_bits(all, scheduled_, flags.size())};
}

void Pass::start(size_t line) {
  if (progress_[line].started) return;
  executor_.start(line, schedule_.lines[line].op);
  progress_[line].started = true;
}

// What starts early depends on the schedule alone, never on what a rank wants, so all agree on it.
void Pass::form_buckets() {
  int64_t filled = 0;
  for (size_t line = 0; line < scheduled_; ++line) {
    const Op op = schedule_.lines[line].op;
    if (op.kind != Op::Kind::kGather) continue;
    const int64_t bytes = executor_.bytes_of(op.group);
    if (buckets_.empty() || options_.prefetch == 0 || filled + bytes > options_.bucket_bytes) {
      buckets_.emplace_back();
      filled = 0;
    }
    filled += bytes;
    buckets_.back().push_back(line);
    progress_[line].bucket = buckets_.size() - 1;
  }
}

void Pass::send_buckets(size_t count) {
  for (; sent_buckets_ < std::min(count, buckets_.size()); ++sent_buckets_) {
    for (const size_t line : buckets_[sent_buckets_]) start(line);
    executor_.send_gathers();
  }
}

void Pass::step(bool wanted) {
  if (cursor_ == 0) send_buckets(options_.prefetch);
  const size_t line = cursor_;
  const Op op = schedule_.lines[line].op;
  op.kind == Op::Kind::kGather ? send_buckets(progress_[line].bucket + 1 + options_.prefetch)
                               : start(line);
  // Only now, so that a step that ran out of memory can be taken again.
  ++cursor_;
  progress_[line].wanted = wanted;
  executor_.reach(line, op, wanted);
}

void Pass::run_out_schedule() {
  while (cursor_ < schedule_.lines.size()) step(false);
}

std::optional<Op> Pass::negotiate(std::optional<Op> proposal, std::string& flags) {
  executor_.wait_for_reductions();
  const uint64_t mine = proposal ? priority(*proposal, options_.direction) : kNoProposal;
  const std::string reply = channel_.combine(
      options_.operation, WireWriter().put(mine).put_bytes(flags).take(), merge_proposals);
  WireReader in(reply);
  const auto winner = in.get<uint64_t>();
  flags = in.get_bytes();
  if (winner == kNoProposal) return std::nullopt;

  const Op op = op_of(winner, options_.direction);
  schedule_.lines.push_back({op});
  progress_.push_back({.bucket = buckets_.size()});
  if (op.kind == Op::Kind::kGather) buckets_.push_back({schedule_.lines.size() - 1});
  step(winner == mine);
  return op;
}

Schedule Pass::next_schedule(const std::string& wanted_by_any) const {
  // After a change of order the unwanted lines have come again at the end, so they go at once.
  const bool changed = schedule_.lines.size() > scheduled_;
  Schedule next;
  for (size_t i = 0; i < schedule_.lines.size(); ++i) {
    const Schedule::Line& line = schedule_.lines[i];
    if (i >= scheduled_ || has_bit(wanted_by_any, i)) {
      next.lines.push_back({line.op});
    } else if (!changed && line.idle_passes < kMaxIdlePasses) {
      next.lines.push_back({line.op, static_cast<uint8_t>(line.idle_passes + 1)});
    }
  }
  return next;
}

}  // namespace shardkit::schedule
