#include "shardkit/store/steps.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store {
namespace {

constexpr std::string_view kStepPrefix = "step-";

using Metrics = std::map<std::string, double>;
using MetricsByStep = std::map<int64_t, Metrics, std::greater<>>;

enum class IfUnreadable : uint8_t { kThrow, kSkip };

/// The committed steps whose manifests are intact.
MetricsByStep read_step_metrics(const StepFolders& steps, io::FileSystem& files,
                                IfUnreadable policy) {
  MetricsByStep metrics;
  for (const int64_t step : steps.committed()) {
    try {
      find_damage([&] { metrics.emplace(step, read_manifest(files, steps.path(step)).metrics); });
    } catch (const InconclusiveError&) {
      if (policy == IfUnreadable::kThrow) throw;
    }
  }
  return metrics;
}

std::vector<int64_t> best_steps_first(const MetricsByStep& steps, const std::string& metric,
                                      bool higher_is_better) {
  std::vector<int64_t> ranked;
  for (const auto& [step, metrics] : steps) {
    if (metrics.contains(metric) && !std::isnan(metrics.at(metric))) ranked.push_back(step);
  }
  std::ranges::stable_sort(ranked, {}, [&](int64_t step) {
    return steps.at(step).at(metric) * (higher_is_better ? -1 : 1);
  });
  return ranked;
}

/// Runs `read` on every rank, and returns the damage that the lowest found, if any did.
std::string agree_on_damage(const std::string& folder, Channel& channel,
                            const std::function<void()>& read) {
  std::string damage;
  channel.together("resume", [&] {
    try {
      damage = find_damage(read);
    } catch (const InconclusiveError& error) {
      fail(error.what(), "; ", quote(folder), " may be intact, so it is not passed over; ",
           "to resume from an earlier step, move it away");
    }
  });
  return channel.combine("resume", damage, first_present);
}

struct Verdict {
  std::unique_ptr<Source> source;
  std::string damage;  ///< Empty if the step is intact.
};

Verdict verify_step(const std::string& folder, Channel& channel, io::FileSystem& files) {
  Verdict verdict;
  verdict.damage = agree_on_damage(folder, channel, [&] { verdict.source = open(folder, files); });
  // All have read the same files, so what only some see is not the step's fault.
  if (!channel.all_say("resume", verdict.source ? to_hex(verdict.source->identity()) : "damaged")) {
    fail("resume: the ranks found different things in ", quote(folder),
         "; all must be given the same path, in a file system that they share",
         verdict.damage.empty() ? "" : ": ", verdict.damage);
  }
  if (!verdict.source) return verdict;
  verdict.damage = agree_on_damage(folder, channel, [&] {
    verdict.source->verify({.part = channel.rank(), .parts = channel.size()});
  });
  return verdict;
}

}  // namespace

void Retention::check() const {
  if (keep_last < 1) fail("keep_last is ", keep_last, "; expected 1 or more");
  if (keep_best < 0) fail("keep_best is ", keep_best, "; expected 0 or more");
  if (keep_best > 0 && metric.empty()) fail("keep_best needs the name of a metric");
}

StepFolders::StepFolders(std::string root, io::FileSystem& files)
    : root_(std::move(root)), files_(&files) {
  if (root_.empty()) fail("the path of the run's folder is empty");
}

std::string StepFolders::path(int64_t step) const {
  if (step < 0) fail("the step ", step, " is negative");
  return io::join_path(root_, std::string(kStepPrefix) + std::to_string(step));
}

std::string StepFolders::path_to_save(int64_t step) const {
  std::string folder = path(step);
  if (files_->is_link(folder)) {
    fail(quote(folder), " is a symbolic link, and a save would replace the checkpoint that it ",
         "points to; remove the link, or save another step");
  }
  return folder;
}

std::vector<int64_t> StepFolders::numbered() const {
  std::vector<int64_t> steps;
  for (const std::string& name : files_->list(root_)) {
    if (!name.starts_with(kStepPrefix)) continue;
    const std::string_view digits = std::string_view(name).substr(kStepPrefix.size());
    int64_t step = -1;
    std::from_chars(digits.data(), digits.data() + digits.size(), step);
    if (step < 0 || std::to_string(step) != digits) continue;
    if (files_->status(path(step)).value_or(io::FileStatus{}).is_folder) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater{});
  return steps;
}

std::vector<int64_t> StepFolders::committed() const {
  std::vector<int64_t> steps = numbered();
  std::erase_if(steps, [&](int64_t step) { return !has_manifest(*files_, path(step)); });
  return steps;
}

std::optional<int64_t> StepFolders::best(const std::string& metric, bool higher_is_better) const {
  const std::vector<int64_t> ranked = best_steps_first(
      read_step_metrics(*this, *files_, IfUnreadable::kThrow), metric, higher_is_better);
  if (ranked.empty()) return std::nullopt;
  return ranked.front();
}

std::vector<int64_t> StepFolders::prune(const Retention& retention, int64_t latest) const {
  retention.check();
  MetricsByStep steps = read_step_metrics(*this, *files_, IfUnreadable::kSkip);
  steps.erase(steps.begin(), steps.lower_bound(latest));
  std::vector<int64_t> best = best_steps_first(steps, retention.metric, retention.higher_is_better);
  best.resize(std::min<size_t>(best.size(), retention.keep_best));

  std::vector<int64_t> doomed;
  int seen = 0;
  for (const auto& [step, metrics] : steps) {
    const bool kept = ++seen <= retention.keep_last || std::ranges::count(best, step) > 0;
    if (!kept && !files_->is_link(path(step))) doomed.push_back(step);
  }
  if (doomed.empty()) return doomed;
  // Another job may have renamed the manifest of a step that is kept, and not yet synced it.
  for (const auto& [step, metrics] : steps) {
    if (std::ranges::find(doomed, step) == doomed.end()) sync_if_present(*files_, path(step));
  }
  for (const int64_t step : doomed) remove_checkpoint(*files_, path(step));
  return doomed;
}

void StepFolders::clear_interrupted() const {
  for (const int64_t step : numbered()) {
    const std::string folder = path(step);
    if (files_->is_link(folder)) continue;
    if (has_manifest(*files_, folder)) {
      // A damaged manifest does not say which files are left over, and is for a resume to report.
      try_to_clear_leftovers(*files_, folder);
    } else {
      clear_leftovers(*files_, folder);
      files_->remove_folder_if_empty(folder);
    }
  }
}

NewestStep StepFolders::newest_intact(Channel& channel) const {
  WireWriter listing;
  channel.together("resume", [&] {
    if (channel.rank() != 0) return;
    for (const int64_t step : numbered()) {
      const std::string folder = path(step);
      // A run that began with DCP must not start afresh.
      const bool is_dcp = foreign::has_dcp(folder, *files_);
      if (is_dcp || files_->status(manifest_path(folder)) || has_save_files(*files_, folder)) {
        listing.put(step);
      }
    }
  });
  const std::string steps = channel.broadcast("resume", listing.take());

  NewestStep newest;
  for (WireReader in(steps); !in.done() && !newest.step;) {
    const auto step = in.get<int64_t>();
    Verdict verdict = verify_step(path(step), channel, *files_);
    if (verdict.damage.empty()) {
      newest.step = step;
      newest.source = std::move(verdict.source);
    } else {
      newest.passed_over.push_back({step, std::move(verdict.damage)});
    }
  }
  return newest;
}

}  // namespace shardkit::store
