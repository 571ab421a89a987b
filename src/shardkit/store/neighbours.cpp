#include "shardkit/store/neighbours.h"

#include <algorithm>
#include <map>
#include <optional>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/format/dcp_metadata.h"
#include "shardkit/format/tree.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store {
namespace {

constexpr std::string_view kDcpIndex = ".metadata";
/// Ranks that save without collectives write an index each, and `kDcpIndex` hides those.
constexpr std::string_view kFirstRanksDcpIndex = "__0.metadata";

bool is_file(io::FileSystem& files, const std::string& path) {
  const std::optional<io::FileStatus> status = files.status(path);
  return status && !status->is_folder;
}

bool has_foreign_weights(io::FileSystem& files, const std::string& folder) {
  return std::ranges::any_of(files.list(folder), [](const std::string& name) {
    return foreign::marks_a_checkpoint(name) && !name.ends_with(kDcpIndex);
  });
}

/// The foreign weights in a folder, as far as they bear on a manifest.
struct SharedWeights {
  std::unique_ptr<Source> source;
  std::vector<std::string> names;  ///< Those that the manifest's tree has too.
  bool has_all = false;
  uint64_t sample = 0;  ///< A checksum of their first and last elements; 0 if there are none.
};

void sample_ends(Source& source, size_t tensor, WireWriter& out) {
  const TensorInfo& info = source.tensors()[tensor];
  if (info.bytes() == 0) return;
  layout::Box box = layout::Box::whole(info.shape);
  int64_t room = 1024;
  for (size_t d = box.sizes.size(); d-- > 0; room /= box.sizes[d]) {
    box.sizes[d] = std::min(box.sizes[d], room);
  }
  std::vector<std::byte> bytes(box.numel() * dtype_size(info.dtype));
  for (const bool last : {false, true}) {
    for (size_t d = 0; last && d < box.sizes.size(); ++d)
      box.offsets[d] = info.shape[d] - box.sizes[d];
    const ReadRequest request{tensor, box, bytes.data()};
    source.read({&request, 1});
    out.put(checksum(bytes.data(), bytes.size()));
  }
}

/// Nothing if the files cannot be read: they are then no checkpoint that could load instead.
std::optional<SharedWeights> shared_weights(io::FileSystem& files, const std::string& folder,
                                            const format::Manifest& manifest) try {
  SharedWeights shared{foreign::open_weights(folder, files)};
  if (!shared.source) return shared;
  std::map<std::string_view, size_t> theirs;
  for (size_t i = 0; i < shared.source->tensors().size(); ++i)
    theirs.emplace(shared.source->tensors()[i].name, i);
  const std::vector<std::string> ours = format::name_tensors(manifest.tree);
  WireWriter out;
  for (const std::string& name : ours) {
    const auto found = theirs.find(name);
    if (found == theirs.end()) continue;
    shared.names.push_back(name);
    sample_ends(*shared.source, found->second, out.put_bytes(name));
  }
  shared.has_all = shared.names.size() == ours.size();
  if (!shared.names.empty()) shared.sample = checksum(out.take());
  return shared;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

void note_neighbours(io::FileSystem& files, const std::string& folder, format::Manifest& manifest) {
  manifest.retires_dcp = true;
  if (!has_foreign_weights(files, folder)) {
    manifest.weights_beside = 0;
  } else if (!has_live_dcp(files, folder)) {
    if (const auto shared = shared_weights(files, folder, manifest))
      manifest.weights_beside = shared->sample;
  }
}

void retire_dcp(io::FileSystem& files, const std::string& folder, const std::string& successor) {
  const auto retire = [&](std::string_view name) {
    const std::string path = io::join_path(folder, name);
    unless_gone(files, path, [&] { files.rename(path, path + ".replaced"); });
  };
  std::vector<std::string> of_ranks = files.list(folder);
  std::erase_if(of_ranks, [](const std::string& name) {
    return !(name.starts_with("__") && name.ends_with(kDcpIndex));
  });
  // Whichever of the first rank's and the common one decides goes while the checkpoint is whole.
  std::ranges::stable_partition(
      of_ranks, [](const std::string& name) { return name == kFirstRanksDcpIndex; });
  for (const std::string& name : of_ranks) {
    retire(name);
    if (name == kFirstRanksDcpIndex || &name == &of_ranks.back()) files.sync_folder(folder);
  }
  const std::string index = io::join_path(folder, kDcpIndex);
  if (!successor.empty()) {
    // It is gone if another job's save has replaced this one already. The index is then that job's.
    unless_gone(files, successor, [&] { files.rename(successor, index); });
  } else {
    if (!files.status(index)) return;
    own_dcp_id(files, folder) ? remove_own_dcp(files, folder) : retire(kDcpIndex);
  }
  files.sync_folder(folder);
}

std::optional<uint64_t> own_dcp_id(io::FileSystem& files, const std::string& folder) {
  const std::string path = io::join_path(folder, kDcpIndex);
  std::string start;
  if (!is_file(files, path)) return std::nullopt;
  unless_gone(files, path, [&] {
    const std::unique_ptr<io::ReadableFile> file = files.open(path);
    start = file->read_string(0, std::min(file->size(), format::kDcpStampBytes));
  });
  return format::stamped_id(start);
}

void remove_own_dcp(io::FileSystem& files, const std::string& folder) {
  files.remove(io::join_path(folder, kDcpIndex));
}

bool has_live_dcp(io::FileSystem& files, const std::string& folder) {
  return is_file(files, io::join_path(folder, kFirstRanksDcpIndex)) ||
         (is_file(files, io::join_path(folder, kDcpIndex)) && !own_dcp_id(files, folder));
}

std::unique_ptr<Source> open_newer_dcp(io::FileSystem& files, const std::string& folder) {
  if (!has_live_dcp(files, folder) || !has_manifest(files, folder)) return nullptr;
  if (!read_manifest(files, folder).retires_dcp) {
    fail_inconclusive(quote(folder), " holds a DCP checkpoint and one from an earlier release of ",
                      "shardkit, which did not record which is newer; move away either .metadata ",
                      "or manifest.json");
  }
  return foreign::open(folder, files);
}

std::unique_ptr<Source> open_newer_weights(io::FileSystem& files, const std::string& folder) {
  if (!has_manifest(files, folder) || !has_foreign_weights(files, folder)) return nullptr;
  const format::Manifest manifest = read_manifest(files, folder);
  if (!manifest.weights_beside) return nullptr;
  std::optional<SharedWeights> shared = shared_weights(files, folder, manifest);
  if (!shared || shared->names.empty() || shared->sample == manifest.weights_beside) return nullptr;
  if (shared->has_all) return std::move(shared->source);
  fail_inconclusive(quote(folder), " holds a checkpoint, and newer files in the format ",
                    shared->source->format_name(),
                    " that replace only some of its tensors, such as ",
                    quote(shared->names.front()), "; give each a folder of its own");
}

}  // namespace shardkit::store
