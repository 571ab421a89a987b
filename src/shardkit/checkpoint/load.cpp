#include "shardkit/checkpoint/load.h"

#include <ATen/ATen.h>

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
    for (size_t i = 0; i < buffers.size(); ++i) reads[i].target.copy_(buffers[i]);
    reads = reads.subspan(buffers.size());
  }
}

}  // namespace

void read_fills(const state::Match& match, store::Source& source, Channel& channel) {
  const at::NoGradGuard no_grad;
  std::vector<store::ReadRequest> direct;
  std::vector<StagedRead> staged;
  channel.together("load", [&] {
    std::vector<store::ReadRequest> others;
    for (const state::Fill& fill : match.fills) {
      const state::Leaf& leaf = match.loaded.tensors[fill.leaf];
      const bool same_dtype =
          tensor::to_dtype(leaf.local.scalar_type()) == source.tensors()[fill.stored].dtype;
      for (const state::Part& part : leaf.parts) {
        if (part.box.empty()) continue;
        at::Tensor view = view_of(leaf, part);
        if (same_dtype && tensor::is_plain_memory(view)) {
          direct.push_back(
              {fill.stored, part.box, static_cast<std::byte*>(view.mutable_data_ptr())});
          // Autograd, and caches of gathered weights, must learn that the values changed.
          if (!view.is_inference()) view.unsafeGetTensorImpl()->bump_version();
        } else {
          others.push_back({fill.stored, part.box});
          staged.push_back({others.back(), std::move(view)});
        }
      }
    }
    source.check(direct);
    source.check(others);
  });
  channel.together("load", [&] {
    source.read(direct);
    read_staged(source, staged);
  });
}

std::unique_ptr<store::Source> open_source(const std::string& path, const Mesh& mesh) {
  Saver::of(mesh).settle("load");
  wait_for_saves();
  return store::open(path, *mesh.state()->channel);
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

  std::vector<std::function<void()>> changes;
  const state::Match match = agree_on_match(walk.out, source, channel, [&](state::Match& planned) {
    // Where an entry is missing, the tree holds the request and not something to restore from.
    if (!planned.findings.problems.empty()) return;
    state::Restore restore{planned.loaded, planned.findings};
    state::restore_from(described, planned.loaded.tree, restore);
    changes = std::move(restore.changes);
  });
  read_fills(match, source, channel);
  channel.together("load", [&] {
    for (const auto& change : changes) change();
  });
  for (const std::string& warning : match.findings.warnings)
    warn(options, mesh, "load: " + warning);
}

}  // namespace shardkit::checkpoint
