#include "shardkit/checkpoint/load.h"

#include <ATen/ATen.h>

#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

#include "shardkit/checkpoint/saver.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/state/describe.h"
#include "shardkit/state/match.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::checkpoint {
namespace {

/// A part that cannot be read where it lies: on a device, strided, or in another dtype.
struct StagedRead : store::ReadRequest {
  at::Tensor tensor_to_fill;
};

/// Cuts a load's passes into batches, and shows how far they have come.
class ReadProgress {
 public:
  ReadProgress(const store::Source& source, int rank)
      : source_(source), show_(show_progress("load", rank)) {}

  /// For each pass over these.
  void expect(std::span<const store::ReadRequest> requests) {
    for (const store::ReadRequest& request : requests) total_ += bytes_of(request);
  }

  /// Small tensors are read together. A batch has 64 MiB, and at most one tensor more.
  template <typename Request, typename Read>
  void in_batches(std::span<const Request> requests, const Read& read) {
    constexpr int64_t kBatchBytes = int64_t{64} << 20;
    while (!requests.empty()) {
      size_t count = 0;
      for (const int64_t goal = done_ + kBatchBytes; done_ < goal && count < requests.size();
           ++count)
        done_ += bytes_of(requests[count]);
      read(requests.first(count));
      requests = requests.subspan(count);
      if (show_) show_(done_, total_);
    }
  }

 private:
  [[nodiscard]] int64_t bytes_of(const store::ReadRequest& request) const {
    return request.box.numel() * dtype_size(source_.tensors()[request.tensor].dtype);
  }

  const store::Source& source_;
  store::Progress show_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

void read_staged(store::Source& source, std::span<const StagedRead> reads) {
  std::vector<at::Tensor> buffers;
  std::vector<store::ReadRequest> requests(reads.begin(), reads.end());
  for (store::ReadRequest& request : requests) {
    buffers.push_back(at::empty(request.box.sizes,
                                tensor::to_scalar_type(source.tensors()[request.tensor].dtype)));
    request.target = static_cast<std::byte*>(buffers.back().mutable_data_ptr());
  }
  source.read(requests);
  for (size_t i = 0; i < buffers.size(); ++i) {
    const c10::InferenceMode mode(reads[i].tensor_to_fill.is_inference());
    const at::NoGradGuard no_grad;
    reads[i].tensor_to_fill.copy_(buffers[i]);
  }
}

struct Reads {
  std::vector<store::ReadRequest> direct;
  std::vector<StagedRead> staged;
  std::vector<store::ReadRequest> all;
};

/// The reads into the tensors that the match made, or else into the caller's.
Reads plan_reads(const state::Match& match, const store::Source& source, bool into_new) {
  Reads reads;
  std::set<std::pair<at::ScalarType, at::ScalarType>> casts;
  for (const state::Fill& fill : match.fills) {
    if (fill.is_new != into_new) continue;
    const state::LocalTensor& target = match.loaded.tensors[fill.target];
    const at::ScalarType stored = tensor::to_scalar_type(source.tensors()[fill.stored].dtype);
    const bool same_dtype = target.local.scalar_type() == stored;
    // Not every pair of dtypes converts, and that must show before any tensor is written.
    if (!same_dtype && casts.emplace(stored, target.local.scalar_type()).second)
      at::empty({1}, target.local.scalar_type()).copy_(at::empty({1}, stored));
    for (const state::Part& part : target.parts) {
      if (part.box.empty()) continue;
      at::Tensor view = target.view(part, part.box);
      reads.all.push_back({.tensor = fill.stored, .box = part.box});
      store::ReadRequest request{.tensor = fill.stored, .box = part.box, .verified = !into_new};
      if (same_dtype && tensor::is_plain_memory(view)) {
        request.target = static_cast<std::byte*>(view.mutable_data_ptr());
        reads.direct.push_back(std::move(request));
      } else {
        reads.staged.push_back({std::move(request), std::move(view)});
      }
    }
  }
  return reads;
}

void run_reads(const Reads& reads, store::Source& source, ReadProgress& progress) {
  progress.in_batches(std::span(reads.direct), [&](auto some) { source.read(some); });
  progress.in_batches(std::span(reads.staged), [&](auto some) { read_staged(source, some); });
}

/// None of the caller's tensors is written until every rank has verified all that it needs.
void read_fills(const state::Match& match, store::Source& source, Channel& channel) {
  const at::NoGradGuard no_grad;
  Reads in_place;
  ReadProgress progress(source, channel.rank());
  channel.fail_together("load", [&] {
    in_place = plan_reads(match, source, /*into_new=*/false);
    const Reads fresh = plan_reads(match, source, /*into_new=*/true);
    source.prefetch(in_place.all);
    source.prefetch(fresh.all);
    source.check(fresh.all);
    progress.expect(in_place.all);
    progress.expect(in_place.all);
    progress.expect(fresh.all);
    progress.in_batches(std::span<const store::ReadRequest>(in_place.all),
                        [&](auto some) { source.verify_reads(some); });
    run_reads(fresh, source, progress);
  });
  channel.fail_together("load", [&] {
    for (const state::Fill& fill : match.fills) {
      // Autograd, and caches of gathered weights, must learn that the values changed.
      const at::Tensor& target = match.loaded.tensors[fill.target].local;
      if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
    }
    const auto subject = [] {
      return "a file that had just verified failed when read again, so the state is partly loaded";
    };
    blaming(subject, [&] { run_reads(in_place, source, progress); });
  });
}

std::mutex loaded_folders_mutex;
std::set<std::filesystem::path> loaded_folders;

std::filesystem::path normal_folder(const std::string& path) {
  return (std::filesystem::path(io::absolute_path(path)) / "").lexically_normal();
}

}  // namespace

std::unique_ptr<store::Source> open_source(const std::string& path, const Mesh& mesh) {
  Saver::of(mesh).settle("load");
  wait_for_saves();
  std::unique_ptr<store::Source> source = store::open(path, *mesh.state()->channel);
  const std::scoped_lock lock(loaded_folders_mutex);
  loaded_folders.insert((normal_folder(path) / "../").lexically_normal());
  return source;
}

bool has_loaded_from(const std::string& folder) {
  const std::scoped_lock lock(loaded_folders_mutex);
  return loaded_folders.contains(normal_folder(folder));
}

LoadResult load_from(const State& state, store::Source& source, const Mesh& mesh,
                     const Options& options) {
  Channel& channel = *mesh.state()->channel;
  state::Walk walk{.rank = mesh.rank(), .loading = true};
  state::Restorer restorer;
  state::Match match;
  state::Restore restore{match.loaded};

  // 1. Describe the state, match it with the checkpoint, and plan how its objects get the result.
  channel.fail_together("load", [&] {
    restorer = describe_root(state, walk);
    if (options.rename) source.replace_tree(store::rename_entries(source.tree(), options.rename));
    match = state::match(walk.out, source, channel.rank(), channel.size(), !options.strict);
    restore.findings = std::move(match.findings);
    if (restore.findings.problems.empty()) restore.plan(restorer, match.loaded.tree);
  });

  // 2. Agree that everything fits. Nothing has changed yet.
  restore.findings.agree(channel, "load");
  for (const std::string& warning : restore.findings.warnings)
    warn(options, mesh, "load: " + warning);

  LoadResult result;
  if (!options.strict) {
    result = {state::lines_of_any_rank(match.missing, channel, "load"),
              state::lines_of_all_ranks(match.passed_over, channel, "load")};
  }

  // 3. Plan the way back, if any rank's objects may still refuse their state.
  state::Change undo;
  if (channel.any("load", walk.has_own_setters))
    channel.fail_together("load", [&] { undo = plan_undo(restorer, walk.out); });

  // 4. Verify the bytes, and read them.
  read_fills(match, source, channel);

  // 5. Give the objects their state, or on all ranks their old one.
  state::apply_or_undo([&] { channel.fail_together("load", [&] { restore.apply(); }); }, undo);
  return result;
}

LoadResult load(const State& state, const std::string& path, const Options& options) {
  const Mesh mesh = choose_mesh(state, options.mesh);
  const std::unique_ptr<store::Source> source = open_source(path, mesh);
  source->show_buffers_of(mesh.rank(), mesh.size());
  return load_from(state, *source, mesh, options);
}

StateDict read(const std::string& path, const std::vector<std::string>& keys,
               const Options& options) {
  StateDict dict;
  for (const std::string& key : keys) dict.tree.as_dict().set(key, {});
  const Mesh mesh = choose_mesh(dict, options.mesh);
  load_from(dict, *open_source(path, mesh), mesh, options);
  return dict;
}

}  // namespace shardkit::checkpoint
