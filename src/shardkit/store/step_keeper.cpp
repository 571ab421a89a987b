#include "shardkit/store/step_keeper.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/io/object_files.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store {
namespace {

/// How many of the newest steps, and of the best, must verify before an older one goes. All of them
/// would make the first save after a restart read everything that is kept.
constexpr size_t kStepsReliedOn = 3;
constexpr std::string_view kPruning = "deleting old steps";

}  // namespace

void Retention::check() const {
  if (keep_last < 1) fail("keep_last is ", keep_last, "; expected 1 or more");
  if (keep_best < 0) fail("keep_best is ", keep_best, "; expected 0 or more");
  if (keep_best > 0 && metric.empty()) fail("keep_best needs the name of a metric");
}

StepKeeper::StepKeeper(std::string root, Retention retention, std::chrono::milliseconds timeout,
                       io::FileSystem& files)
    : root_(std::move(root)),
      retention_(std::move(retention)),
      timeout_(timeout),
      files_(&files),
      folders_(root_, files) {
  retention_.check();
}

std::set<int64_t> StepKeeper::passed_over() const {
  const std::scoped_lock lock(mutex_);
  return passed_over_;
}

std::vector<int64_t> StepKeeper::steps() const {
  std::vector<int64_t> steps = folders_.committed();
  std::erase_if(steps, [damaged = passed_over()](int64_t step) { return damaged.contains(step); });
  return steps;
}

std::optional<double> StepKeeper::score_of(const std::map<std::string, double>& metrics) const {
  const auto found = metrics.find(retention_.metric);
  if (found == metrics.end() || std::isnan(found->second)) return std::nullopt;
  return retention_.higher_is_better ? -found->second : found->second;
}

uint64_t StepKeeper::stamp_of(int64_t step, io::FileSystem& files) const {
  const std::string folder = folders_.path(step);
  const std::shared_ptr<io::FileSystem> listed = io::listed(files, folder);
  WireWriter out;
  for (const std::string& name : listed->list(folder)) {
    const std::string path = io::join_path(folder, name);
    if (!is_data_file_name(name) && path != manifest_path(folder)) continue;
    const io::FileStatus status = listed->status(path).value_or(io::FileStatus{});
    out.put_bytes(name).put(status.size).put(status.version);
  }
  return checksum(out.take());
}

StepKeeper::Step StepKeeper::read_step(int64_t step, io::FileSystem& files) const {
  const StepFolders folders(root_, files);
  Step found;
  if (!folders.is_committed(step)) return found;
  found.is_link = files.is_link(folders.path(step));
  const auto read = [&] {
    found.score = score_of(read_manifest(files, folders.path(step)).metrics);
  };
  found.counts = find_damage(read).empty();
  return found;
}

std::optional<int64_t> StepKeeper::best() const {
  std::optional<std::pair<double, int64_t>> best;
  for (const int64_t step : steps()) {
    const std::optional<double> score = read_step(step, *files_).score;
    if (score && (!best || *score < best->first)) best = {*score, step};
  }
  return best ? std::optional(best->second) : std::nullopt;
}

void StepKeeper::read_ahead() {
  refresh(INT64_MAX, *files_);
  // Those may be saves or copies that are still running.
  std::erase_if(known_, [](const auto& entry) { return !entry.second.counts; });
}

/// One listing shows which steps the user, or another job, has added or taken away.
void StepKeeper::refresh(int64_t latest, io::FileSystem& files) {
  decltype(known_) present;
  for (const int64_t step : StepFolders(root_, files).names().live) {
    if (auto entry = known_.extract(step)) {
      present.insert(present.end(), std::move(entry));
    } else if (step <= latest) {
      try {
        present.emplace_hint(present.end(), step, read_step(step, files));
      } catch (const InconclusiveError&) {
        continue;  // It is tried again next time.
      }
    }
  }
  known_ = std::move(present);
}

NewestStep StepKeeper::resume(Channel& channel, const Progress& progress,
                              std::optional<int64_t> first) {
  NewestStep newest = folders_.newest_intact(channel, progress, first);
  has_past_ = has_past_ || newest.step || first;
  const std::scoped_lock lock(mutex_);
  passed_over_.clear();
  for (const PassedOver& passed : newest.passed_over) passed_over_.insert(passed.step);
  return newest;
}

void StepKeeper::abandon_others(int64_t step, bool loaded_a_step, const StepNames& names,
                                io::FileSystem& files) {
  const StepFolders folders(root_, files);
  const std::set<int64_t> damaged = passed_over();
  const auto was_saved = [&](int64_t other) {
    const std::string folder = folders.path(other);
    const bool is_folder = files.status(folder).value_or(io::FileStatus{}).is_folder;
    return is_folder && (has_manifest(files, folder) || foreign::has_dcp(folder, files));
  };
  const bool starts_again =
      !has_past_ && !loaded_a_step && std::ranges::any_of(names.live, [&](int64_t other) {
        return other > step && was_saved(other);
      });
  // The highest goes last, so that a resume after a crash finds it or this step, and none
  // between.
  for (const int64_t other : std::views::reverse(names.live)) {
    const bool left_behind = other > step || starts_again || damaged.contains(other);
    if (other != step && left_behind && was_saved(other)) folders.abandon(other);
  }
  has_past_ = true;
}

void StepKeeper::leave_behind(int64_t step, Channel& channel, bool loaded_a_step) {
  WatchedFiles files(*files_, channel, timeout_);
  files.fail_together("snapshot", [&] {
    if (channel.rank() == 0)
      abandon_others(step, loaded_a_step, StepFolders(root_, files).names(), files);
  });
}

void StepKeeper::adopt(int64_t step, const std::map<std::string, double>& metrics, Channel& channel,
                       bool loaded_a_step) {
  WatchedFiles files(*files_, channel, timeout_);
  files.fail_together("save", [&] {
    if (channel.rank() != 0) return;
    const StepFolders folders(root_, files);
    const StepNames names = folders.names();
    if (names.abandoned.contains(step)) folders.take_back(step);
    abandon_others(step, loaded_a_step, names, files);
    known_[step] = {.counts = true, .score = score_of(metrics)};
  });
  const std::scoped_lock lock(mutex_);
  passed_over_.clear();
}

StepKeeper::Choice StepKeeper::choose(int64_t latest) const {
  std::vector<int64_t> newest;
  std::vector<std::pair<double, int64_t>> ranked;
  for (auto entry = known_.lower_bound(latest); entry != known_.end(); ++entry) {
    const auto& [number, step] = *entry;
    if (step.counts) newest.push_back(number);
    if (step.counts && step.score && retention_.keep_best > 0)
      ranked.emplace_back(*step.score, -number);
  }
  std::ranges::sort(ranked);
  ranked.resize(std::min<size_t>(ranked.size(), retention_.keep_best));

  Choice choice;
  std::set<int64_t> best;
  for (const auto& [score, negated] : ranked) {
    if (best.size() < kStepsReliedOn) choice.relied_on.push_back(-negated);
    best.insert(-negated);
  }
  for (size_t age = 0; age < newest.size(); ++age) {
    const int64_t step = newest[age];
    if (std::cmp_less(age, retention_.keep_last)) {
      if (age < kStepsReliedOn) choice.relied_on.push_back(step);
    } else if (!best.contains(step) && !known_.at(step).is_link) {
      choice.doomed.push_back(step);
    }
  }
  return choice.doomed.empty() ? Choice{} : choice;
}

bool StepKeeper::check_step(int64_t step, uint64_t stamp, WatchedFiles& files, Pruned& pruned) {
  StepVerdict verdict = folders_.verify(step, files, kPruning);
  bool changed = false;
  files.fail_together(kPruning, [&] {
    const std::optional<uint64_t> opened =
        verdict.source ? std::optional(verdict.source->identity()) : std::nullopt;
    verdict.source.reset();
    if (files.channel().rank() != 0) return;
    if (verdict.damage.empty()) {
      known_.at(step).verified = stamp;
      return;
    }
    known_.erase(step);
    const StepFolders folders(root_, files);
    std::optional<uint64_t> present;
    find_damage([&] { present = read_manifest(files, folders.path(step)).id; });
    changed = present != opened || (!opened && !folders.is_committed(step));
    if (!changed) folders.abandon(step);
  });
  if (files.channel().any(kPruning, changed)) return false;
  if (!verdict.damage.empty()) pruned.damaged.push_back({step, verdict.damage});
  return true;
}

Pruned StepKeeper::prune(int64_t latest, Channel& channel) {
  WatchedFiles files(*files_, channel, timeout_);
  Pruned pruned;
  std::set<int64_t> checked;
  while (true) {
    WireWriter unverified;
    files.fail_together(kPruning, [&] {
      if (channel.rank() != 0) return;
      refresh(latest, files);
      const Choice choice = choose(latest);
      for (const int64_t step : choice.relied_on) {
        if (step == latest || !checked.insert(step).second) continue;
        const uint64_t stamp = stamp_of(step, files);
        if (known_.at(step).verified == stamp) continue;
        unverified.put(step).put(stamp);
        return;
      }
      // Another job may have renamed the manifest of a step that is kept, and not yet synced it.
      for (const int64_t step : choice.relied_on) sync_if_present(files, folders_.path(step));
      for (const int64_t step : choice.doomed) {
        known_.erase(step);
        remove_checkpoint(files, folders_.path(step));
        pruned.deleted.push_back(step);
      }
    });
    const std::string next = channel.broadcast(kPruning, unverified.take());
    if (next.empty()) return pruned;
    WireReader in(next);
    const auto step = in.get<int64_t>();
    if (!check_step(step, in.get<uint64_t>(), files, pruned)) return pruned;
  }
}

}  // namespace shardkit::store
