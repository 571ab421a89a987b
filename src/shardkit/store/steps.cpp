#include "shardkit/store/steps.h"

#include <algorithm>
#include <charconv>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/io/object_files.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"
#include "shardkit/store/neighbours.h"

namespace shardkit::store {
namespace {

constexpr std::string_view kStepPrefix = "step-";
constexpr std::string_view kAbandonedSuffix = ".abandoned";

std::optional<int64_t> step_named(std::string_view name) {
  if (!name.starts_with(kStepPrefix)) return std::nullopt;
  const std::string_view digits = name.substr(kStepPrefix.size());
  int64_t step = -1;
  std::from_chars(digits.data(), digits.data() + digits.size(), step);
  return step >= 0 && std::to_string(step) == digits ? std::optional(step) : std::nullopt;
}

bool is_folder(io::FileSystem& files, const std::string& path) {
  return files.status(path).value_or(io::FileStatus{}).is_folder;
}

/// Weights that were exported into a step's folder do not replace the step.
std::unique_ptr<Source> open_step(const std::string& folder, io::FileSystem& files) {
  if (auto source = open_newer_dcp(files, folder)) return source;
  if (auto source = open_native(folder, files)) return source;
  return open(folder, files);
}

}  // namespace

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

std::string StepFolders::marker_path(int64_t step) const {
  return path(step).append(kAbandonedSuffix);
}

StepNames StepFolders::names() const {
  StepNames found;
  for (const std::string& entry : files_->list(root_)) {
    std::string_view name = entry;
    const bool is_marker = name.ends_with(kAbandonedSuffix);
    if (is_marker) name.remove_suffix(kAbandonedSuffix.size());
    const std::optional<int64_t> step = step_named(name);
    if (step && is_marker) found.abandoned.insert(*step);
    if (step && !is_marker) found.live.push_back(*step);
  }
  std::erase_if(found.live, [&](int64_t step) { return found.abandoned.contains(step); });
  std::ranges::sort(found.live, std::greater{});
  return found;
}

bool StepFolders::is_committed(int64_t step) const {
  bool committed = false;
  io::with_listing(*files_, path(step), [&](const std::shared_ptr<io::FileSystem>& files) {
    committed = has_manifest(*files, path(step)) && !has_live_dcp(*files, path(step));
  });
  return committed;
}

std::vector<int64_t> StepFolders::committed() const {
  std::vector<int64_t> steps = names().live;
  std::erase_if(steps, [&](int64_t step) { return !is_committed(step); });
  return steps;
}

std::optional<int64_t> StepFolders::nearest_committed(int64_t step) const {
  std::vector<int64_t> steps = names().live;
  std::ranges::stable_partition(steps, [&](int64_t other) { return other <= step; });
  const auto found =
      std::ranges::find_if(steps, [&](int64_t other) { return is_committed(other); });
  return found == steps.end() ? std::nullopt : std::optional(*found);
}

void StepFolders::abandon(int64_t step) const {
  try {
    files_->create(marker_path(step))->sync_and_close();
  } catch (const Error&) {
    if (!files_->status(marker_path(step))) throw;
  }
  files_->sync_folder(root_);
}

void StepFolders::take_back(int64_t step) const {
  if (files_->remove(marker_path(step))) files_->sync_folder(root_);
}

void StepFolders::clear_interrupted() const {
  StepNames found = names();
  for (const int64_t step : found.abandoned) {
    // The mark of a step that the user has deleted would hide one that is copied in later.
    files_->status(path(step)) ? found.live.push_back(step) : take_back(step);
  }
  for (const int64_t step : found.live) {
    const std::string folder = path(step);
    if (!is_folder(*files_, folder) || files_->is_link(folder)) continue;
    if (has_manifest(*files_, folder)) {
      // A damaged manifest does not say which files are left over, and is for a resume to report.
      try_to_clear_leftovers(*files_, folder);
    } else {
      clear_leftovers(*files_, folder);
      files_->remove_folder_if_empty(folder);
    }
  }
}

StepVerdict StepFolders::verify(int64_t step, WatchedFiles& files, std::string_view operation,
                                const Progress& progress) const {
  const std::string folder = path(step);
  Channel& channel = files.channel();
  const auto agree_on_damage = [&](const std::function<void()>& read) {
    std::string damage;
    files.fail_together(operation, [&] {
      try {
        damage = find_damage(read);
      } catch (const InconclusiveError& error) {
        fail(error.what(), "; ", quote(folder), " may be intact, so it is not passed over; ",
             "to go on from an earlier step, move it away");
      }
    });
    return channel.combine(operation, damage, first_present);
  };
  StepVerdict verdict;
  verdict.damage = agree_on_damage(
      [&] { verdict.source = open_listed(folder, files.for_sources(), open_step); });
  // All have read the same files, so what only some see is not the step's fault.
  if (!channel.all_equal(operation,
                         verdict.source ? to_hex(verdict.source->identity()) : "damaged")) {
    fail(operation, ": the ranks found different things in ", quote(folder),
         "; all must be given the same path, in a file system that they share",
         verdict.damage.empty() ? "" : ": ", verdict.damage);
  }
  if (!verdict.source) return verdict;
  verdict.damage = agree_on_damage([&] {
    verdict.source->verify({.part = channel.rank(), .parts = channel.size(), .progress = progress});
  });
  return verdict;
}

NewestStep StepFolders::newest_intact(Channel& channel, const Progress& progress,
                                      std::optional<int64_t> first) const {
  WireWriter listing;
  channel.fail_together("resume", [&] {
    if (channel.rank() != 0) return;
    const StepNames found = names();
    for (const int64_t step : found.live) {
      if (step < first) break;
      const std::string folder = path(step);
      const std::shared_ptr<io::FileSystem> files = io::listed(*files_, folder);
      if (!is_folder(*files, folder)) continue;
      // A run that began with DCP must not start afresh.
      const bool is_dcp = foreign::has_dcp(folder, *files);
      if (is_dcp || files->status(manifest_path(folder)) || has_save_files(*files, folder)) {
        listing.put(step).put(false);
      }
    }
    for (const int64_t step : found.abandoned) {
      if (!first && is_folder(*files_, path(step))) listing.put(step).put(true);
    }
  });
  const std::string steps = channel.broadcast("resume", listing.take());

  NewestStep newest;
  WatchedFiles files(*files_, channel, {});
  for (WireReader in(steps); !in.done() && !newest.step;) {
    const auto step = in.get<int64_t>();
    if (in.get<bool>()) {
      newest.passed_over.push_back(
          {step, concat("it was abandoned; to take it back, delete ", quote(marker_path(step)))});
      continue;
    }
    StepVerdict verdict = verify(step, files, "resume", progress);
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
