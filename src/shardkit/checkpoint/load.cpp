#include "shardkit/checkpoint/load.h"

#include <ATen/ATen.h>

#include <filesystem>
#include <mutex>
#include <set>
#include <utility>

#include "shardkit/checkpoint/backup.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/comm/mesh_state.h"
#include "shardkit/format/tree.h"
#include "shardkit/tensor/dtype.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::checkpoint {
namespace {

/// A part that cannot be read where it lies: on a device, strided, or in another dtype.
struct StagedRead {
  store::ReadRequest request;
  at::Tensor target;
};

/// Small tensors are read together, and the host holds one batch, or one tensor, at a time.
void read_staged(store::Source& source, std::span<const StagedRead> reads) {
  constexpr size_t kBatchBytes = size_t{64} << 20;
  while (!reads.empty()) {
    std::vector<at::Tensor> buffers;
    std::vector<store::ReadRequest> requests;
    for (size_t bytes = 0; bytes < kBatchBytes && requests.size() < reads.size();
         bytes += buffers.back().nbytes()) {
      store::ReadRequest& request = requests.emplace_back(reads[requests.size()].request);
      buffers.push_back(at::empty(request.box.sizes,
                                  tensor::to_scalar_type(source.tensors()[request.tensor].dtype)));
      request.target = static_cast<std::byte*>(buffers.back().mutable_data_ptr());
    }
    source.read(requests);
    for (size_t i = 0; i < buffers.size(); ++i) {
      const c10::InferenceMode mode(reads[i].target.is_inference());
      const at::NoGradGuard no_grad;
      reads[i].target.copy_(buffers[i]);
    }
    reads = reads.subspan(buffers.size());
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
    const state::Leaf& leaf = match.loaded.tensors[fill.leaf];
    const at::ScalarType stored = tensor::to_scalar_type(source.tensors()[fill.stored].dtype);
    const bool same_dtype = leaf.local.scalar_type() == stored;
    // Not every pair of dtypes converts, and that must show before any tensor is written.
    if (!same_dtype && casts.emplace(stored, leaf.local.scalar_type()).second)
      at::empty({1}, leaf.local.scalar_type()).copy_(at::empty({1}, stored));
    for (const state::Part& part : leaf.parts) {
      if (part.box.empty()) continue;
      at::Tensor view = view_of(leaf, part);
      reads.all.push_back({.tensor = fill.stored, .box = part.box});
      store::ReadRequest request{.tensor = fill.stored, .box = part.box, .rehearsed = !into_new};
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

void run_reads(const Reads& reads, store::Source& source) {
  source.read(reads.direct);
  read_staged(source, reads.staged);
}

struct LoadedFolders {
  std::mutex mutex;
  std::set<std::filesystem::path> paths;
};

LoadedFolders& loaded_folders() {
  static LoadedFolders folders;
  return folders;
}

std::filesystem::path normal_folder(const std::string& path) {
  return (std::filesystem::absolute(path) / "").lexically_normal();
}

using Changes = std::vector<std::function<void()>>;

/// The other ranks may wait for this one in a later change, so all run before a failure is thrown.
void apply_all(const Changes& changes) {
  std::exception_ptr first;
  for (const auto& change : changes) {
    try {
      change();
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  }
  if (first) std::rethrow_exception(first);
}

/// The changes that give the objects of a state back what they hold now.
Changes plan_undo(const State& state, const state::Described& wanted, const state::Walk& asked) {
  state::Walk walk{.modules = asked.modules, .rank = asked.rank};
  const format::Value present = describe(state, walk, "").node;
  std::vector<at::Tensor> tensors;
  for (const StateDict* dict : {&asked.out, &std::as_const(walk.out)}) {
    for (const state::Leaf& leaf : dict->tensors) tensors.push_back(leaf.local);
  }
  state::Findings findings;
  state::Restore restore{walk.out, findings};
  restore.changes.emplace_back(
      [backup = std::make_shared<Backup>(tensors)] { backup->put_back(); });
  state::restore_from(wanted, present, restore);
  return std::move(restore.changes);
}

}  // namespace

void read_fills(const state::Match& match, store::Source& source, Channel& channel) {
  const at::NoGradGuard no_grad;
  Reads in_place;
  channel.together("load", [&] {
    in_place = plan_reads(match, source, /*into_new=*/false);
    const Reads fresh = plan_reads(match, source, /*into_new=*/true);
    source.check(fresh.all);
    source.rehearse(in_place.all);
    run_reads(fresh, source);
  });
  channel.together("load", [&] {
    for (const state::Fill& fill : match.fills) {
      // Autograd, and caches of gathered weights, must learn that the values changed.
      const at::Tensor& target = match.loaded.tensors[fill.leaf].local;
      if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
    }
    const auto subject = [] {
      return "a file that had just verified failed when read again, so the state is partly loaded";
    };
    blaming(subject, [&] { run_reads(in_place, source); });
  });
}

std::unique_ptr<store::Source> open_source(const std::string& path, const Mesh& mesh,
                                           Buffers buffers) {
  Saver::of(mesh).settle("load");
  wait_for_saves();
  std::unique_ptr<store::Source> source = store::open(path, *mesh.state()->channel);
  if (buffers == Buffers::kOwn) source->show_buffers_of(mesh.rank(), mesh.size());
  const std::scoped_lock lock(loaded_folders().mutex);
  loaded_folders().paths.insert(normal_folder(path + "/.."));
  return source;
}

bool has_loaded_from(const std::string& folder) {
  const std::scoped_lock lock(loaded_folders().mutex);
  return loaded_folders().paths.contains(normal_folder(folder));
}

state::Match agree_on_match(const StateDict& wanted, const store::Source& source, Channel& channel,
                            const std::function<void(state::Match&)>& inspect) {
  state::Match match;
  channel.together("load", [&] {
    match = state::match(wanted, source, channel.rank(), channel.size());
    if (inspect) inspect(match);
  });
  match.findings.agree(channel, "load");
  return match;
}

void load_from(const State& state, store::Source& source, const Mesh& mesh,
               const Options& options) {
  Channel& channel = *mesh.state()->channel;
  state::Walk walk{
      .modules = state::Describer::of(state).modules, .rank = mesh.rank(), .loading = true};
  state::Described described;
  channel.together("load", [&] { described = describe(state, walk, ""); });
  walk.out.tree = std::move(described.node);

  Changes changes;
  const state::Match match = agree_on_match(walk.out, source, channel, [&](state::Match& planned) {
    // Where an entry is missing, the tree holds the request and not something to restore from.
    if (!planned.findings.problems.empty()) return;
    state::Restore restore{planned.loaded, planned.findings};
    state::restore_from(described, planned.loaded.tree, restore);
    changes = std::move(restore.changes);
  });
  Changes undo;
  const bool may_be_refused = channel.any("load", walk.has_own_setters);
  channel.together("load", [&] {
    if (may_be_refused) undo = plan_undo(state, described, walk);
  });
  read_fills(match, source, channel);
  try {
    channel.together("load", [&] { apply_all(changes); });
  } catch (const PeerError&) {
    throw;
  } catch (const Error& error) {
    try {
      apply_all(undo);
    } catch (const std::exception& again) {
      fail(error.what(), "; putting back the earlier state failed too: ", again.what());
    }
    throw;
  }
  for (const std::string& warning : match.findings.warnings)
    warn(options, mesh, "load: " + warning);
}

}  // namespace shardkit::checkpoint
