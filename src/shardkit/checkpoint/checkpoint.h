#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/comm/mesh.h"
#include "shardkit/state/state.h"
#include "shardkit/store/convert_result.h"
#include "shardkit/store/rename.h"

/// Every rank must make these calls, in the same order. A failure on one rank is thrown on all, as
/// an Error. Each call first waits for the mesh's background save, and throws if that failed and
/// nobody has been told; a save does so after its own work. One thread at a time may make them for
/// a mesh.
namespace shardkit::checkpoint {

using state::Entry;
using state::PerRank;
using state::State;
using state::StateDict;
using state::Stateful;
using store::Format;
using store::Rename;
using store::rename_by_prefix;

struct Options {
  /// By default the mesh of the state's modules, or else the one from the environment.
  std::optional<Mesh> mesh;
  /// Told what the user should know. By default rank 0 prints it.
  std::function<void(const std::string& warning)> warn;
  /// For a save: kShardkit, or kDcp for a checkpoint that PyTorch's DCP opens too. As DCP does,
  /// that accepts values and unsharded tensors that differ by rank; each rank's are kept.
  Format format = Format::kShardkit;
  /// For a load: if false, what the checkpoint lacks is left as it is, and is no error.
  bool strict = true;
  /// For a load: the key under which each saved entry is wanted. See `rename_by_prefix`.
  Rename rename;
};

/// The dotted keys that a load which was not strict left alone. The same on all ranks.
struct LoadResult {
  std::vector<std::string> missing_keys;     ///< Wanted by a rank, and not saved.
  std::vector<std::string> unexpected_keys;  ///< Saved, and wanted by none.
};

/// Writes a checkpoint in the folder `path`, and returns once it is durable. Whatever happens
/// meanwhile, the folder holds the old checkpoint or the new one, whole.
void save(const State& state, const std::string& path, const Options& options = {});

/// Fills `state` from the checkpoint at `path`, whatever its format and the number of ranks that
/// saved it. Entries not asked for are passed over. If any is missing or misshapen, all such are
/// listed. A load that fails changes nothing, also if the files are damaged or `after_load` throws.
LoadResult load(const State& state, const std::string& path, const Options& options = {});

/// The checkpoint's entries under these keys of its root, or all, with full tensors on the CPU.
StateDict read(const std::string& path, const std::vector<std::string>& keys = {},
               const Options& options = {});

class SaveJob;

/// A save that runs in the background. Dropping it does not stop the save: the process waits for
/// it at exit, and exits with status 1 if it failed and nobody was told. Any thread may use it.
class PendingSave {
 public:
  explicit PendingSave(std::shared_ptr<SaveJob> job) : job_(std::move(job)) {}

  [[nodiscard]] bool done() const;
  /// Returns once the checkpoint is durable, or throws why it is not.
  void wait() const;

 private:
  std::shared_ptr<SaveJob> job_;
};

/// `save`, but it returns once the state has been copied; the caller may then change it.
PendingSave async_save(const State& state, const std::string& path, const Options& options = {});

}  // namespace shardkit::checkpoint
