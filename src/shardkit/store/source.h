#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/base/dtype.h"
#include "shardkit/format/manifest.h"
#include "shardkit/format/value.h"
#include "shardkit/io/file_system.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::store {

/// Told the bytes done so far and in all. It may throw to stop the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

struct TensorInfo {
  std::string name;
  DType dtype = DType::kFloat32;
  layout::Shape shape;

  [[nodiscard]] int64_t bytes() const;
};

struct ReadRequest {
  size_t tensor = 0;  ///< A position in `Source::tensors()`.
  layout::Box box;
  /// Room for the box, row-major, in the stored dtype. `check` does not use it.
  std::byte* target = nullptr;
  bool verified = false;  ///< `Source::verify_reads` has just verified it, so `read` need not.
};

struct VerifyOptions {
  /// Callers that pass 0 to `parts - 1` verify everything between them.
  int part = 0;
  int parts = 1;
  Progress progress;
};

class Source;
using Opener =
    std::function<std::unique_ptr<Source>(const std::string& path, io::FileSystem& files)>;

/// An opened checkpoint of any format, for one thread at a time. Its errors name the file and the
/// tensor; the caller adds the operation.
class Source {
 public:
  /// All that is known without reading a tensor.
  struct Contents {
    std::string format;  ///< "shardkit", "safetensors"...
    std::string path;
    format::Value tree;  ///< Its tensor leaves are positions in `tensors`.
    std::vector<TensorInfo> tensors;
    int world_size = 0;  ///< How many ranks saved it; 0 if the format does not say.
    // Only shardkit's own format has these.
    std::vector<format::RankCopies> rank_copies;
    std::vector<format::RankValue> rank_values;
    std::map<std::string, double> metrics;
    std::string writer;  ///< The release that wrote it.
    // Only foreign formats have these.
    /// The paths of files that a framework saved with it, and that are not in the tree.
    std::vector<std::string> companions;
    bool shapes_are_inferred = false;  ///< From the shards that are there.
    std::string doubt;  ///< Why shards may be missing, which would make those shapes too small.
  };

  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  [[nodiscard]] const std::string& format_name() const { return contents_.format; }
  [[nodiscard]] const std::string& path() const { return contents_.path; }
  [[nodiscard]] const format::Value& tree() const { return contents_.tree; }
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const { return contents_.tensors; }
  [[nodiscard]] int64_t bytes() const;  ///< Of all tensors.
  [[nodiscard]] int world_size() const { return contents_.world_size; }
  [[nodiscard]] const std::map<std::string, double>& metrics() const { return contents_.metrics; }
  [[nodiscard]] const std::string& writer() const { return contents_.writer; }
  [[nodiscard]] const std::vector<std::string>& companions() const { return contents_.companions; }
  [[nodiscard]] bool shapes_are_inferred() const { return contents_.shapes_are_inferred; }
  [[nodiscard]] const std::string& doubt() const { return contents_.doubt; }

  /// Throws if there is a `doubt`. For whoever takes a shape from here with none to compare it to.
  void require_sure_shapes() const;

  /// The boxes in which a tensor is stored. They cover it exactly.
  [[nodiscard]] virtual std::vector<layout::Box> stored_boxes(size_t tensor) const = 0;

  /// Whether reading notices a changed byte. A safetensors file, for one, has no checksums.
  [[nodiscard]] virtual bool has_checksums() const { return true; }

  /// Equal for two openings of one checkpoint. By default, a checksum of the contents.
  [[nodiscard]] virtual uint64_t identity() const;

  /// From now on, a buffer or a plain value that differed by rank is the one that `rank` saved, and
  /// not the lowest rank's. On another number of ranks than saved it, nothing changes.
  void show_buffers_of(int rank, int world_size);

  /// For the files that it was opened on, if they lie across a network.
  void own_remote_files(std::shared_ptr<io::FileSystem> files) { remote_files_ = std::move(files); }

  /// Announces requests that `verify_reads` and `read` will get. From remote files their bytes
  /// are fetched now, once, and stay in memory as long as the source.
  void prefetch(std::span<const ReadRequest> requests);

  /// From now on the tree is this one, whose tensor leaves are still positions in `tensors`.
  void replace_tree(format::Value tree) { contents_.tree = std::move(tree); }

  /// Throws if a request is out of bounds, or a file that it needs is missing or of the wrong size.
  void check(std::span<const ReadRequest> requests);
  void check_all();

  /// Checks the requests, then fills their targets and verifies the checksums of what it reads.
  /// If a checksum fails, what the targets hold is unspecified.
  void read(std::span<const ReadRequest> requests);

  /// Throws as `read` would, but writes no target. It takes bounded memory.
  void verify_reads(std::span<const ReadRequest> requests);

  /// Reads every byte, in bounded memory, and throws at the first damage.
  virtual void verify(const VerifyOptions& options) = 0;

 protected:
  explicit Source(Contents contents) : contents_(std::move(contents)) {}

  // They are given only requests that are in bounds and not empty.
  virtual void prefetch_boxes(std::span<const ReadRequest> /*requests*/) {}
  virtual void check_files(std::span<const ReadRequest> requests) = 0;
  virtual void read_boxes(std::span<const ReadRequest> requests) = 0;
  /// By default it reads them into a scratch buffer.
  virtual void verify_boxes(std::span<const ReadRequest> requests);

 private:
  [[nodiscard]] std::vector<ReadRequest> in_bounds(std::span<const ReadRequest> requests) const;
  [[nodiscard]] ReadRequest from_own_row(const ReadRequest& request) const;

  /// Where this rank's own copy of a box of a buffer is stored: a row of the tensor `stack`.
  struct OwnRow {
    layout::Box box;
    size_t stack = 0;
    int64_t row = 0;
    bool like_the_lowest = false;  ///< In dtype and shape.
  };

  std::shared_ptr<io::FileSystem> remote_files_;
  std::multimap<size_t, OwnRow> own_rows_;  ///< By the buffer's position.
  Contents contents_;
};

/// Opens the checkpoint at `path`, whatever its format. `files` must outlive the source. The tree
/// of a foreign one may hold placeholders, which are not to be passed on: see format/unreadable.h.
std::unique_ptr<Source> open(const std::string& path,
                             io::FileSystem& files = io::default_file_system());

/// Calls `opener` with files that answer from one listing of the path, if it is in an object store.
std::unique_ptr<Source> open_listed(const std::string& path, io::FileSystem& files,
                                    const Opener& opener);

/// Opens a checkpoint in shardkit's own format. Null if `path` is not a folder that has one.
std::unique_ptr<Source> open_native(const std::string& path, io::FileSystem& files);
/// The same, by a manifest that need not be in the folder. `verify_reads` passes over the data
/// files in `verified`, which the caller has just read.
std::unique_ptr<Source> open_native(const std::string& path, format::Manifest manifest,
                                    io::FileSystem& files, std::set<int64_t> verified = {});

/// Every rank must call it. All get the same checkpoint, or all throw the same error.
std::unique_ptr<Source> open(const std::string& path, Channel& channel,
                             io::FileSystem& files = io::default_file_system());

}  // namespace shardkit::store
