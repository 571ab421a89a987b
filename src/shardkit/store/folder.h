#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/format/manifest.h"
#include "shardkit/io/file_system.h"

// The files of a checkpoint in shardkit's own format: their names, the commit, and their deletion.

namespace shardkit::store {

uint64_t random_save_id();
/// The id in a name that begins as those of a save's files do.
std::optional<uint64_t> save_id_in(std::string_view name);
std::string save_path(const std::string& folder, uint64_t id, std::string_view suffix);

std::string manifest_path(const std::string& folder);
std::string data_file_name(uint64_t id, int64_t number, format::Packing packing);
std::string data_file_path(const std::string& folder, uint64_t id, int64_t number,
                           format::Packing packing = format::Packing::kSafetensors);
/// Where a save writes DCP's index, until the commit.
std::string dcp_index_path(const std::string& folder, uint64_t id);
std::string claim_path(const std::string& folder, uint64_t id);
std::string tombstone_path(const std::string& folder, uint64_t id);
bool is_data_file_name(std::string_view name);

/// Whether the folder has a manifest of ours, intact or not.
bool has_manifest(io::FileSystem& files, const std::string& folder);
/// Whether the folder has a data file, a claim or a tombstone of any save.
bool has_save_files(io::FileSystem& files, const std::string& folder);

format::Manifest read_manifest(io::FileSystem& files, const std::string& folder);

/// Throws if someone else's manifest.json is in the way, or one of a newer version.
void check_manifest_may_be_replaced(io::FileSystem& files, const std::string& folder);
/// Throws unless each of the manifest's data files is there, with its size.
void check_data_files(io::FileSystem& files, const std::string& folder,
                      const format::Manifest& manifest);

/// One save's right to commit to a folder, held by one process. If it is destroyed without having
/// committed, it deletes that save's files.
class Claim {
 public:
  /// Makes the folder if need be, checks that its manifest may be replaced, and clears leftovers.
  static std::unique_ptr<Claim> make(io::FileSystem& files, const std::string& folder);

  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  virtual ~Claim() = default;

  [[nodiscard]] uint64_t id() const { return id_; }

  /// Makes `manifest` the folder's checkpoint, durably. Its data files, and any index for
  /// DCP, must have been synced.
  /// Returns why files that are no longer needed could not be deleted, if any could not.
  virtual std::vector<std::string> commit(format::Manifest manifest) = 0;

 protected:
  Claim() = default;

  uint64_t id_ = random_save_id();
};

/// What becomes of data files that have neither a claim nor a tombstone, in a folder with no
/// manifest.
enum class Unclaimed : uint8_t { kSpare, kDelete };

/// Deletes the files of saves that were replaced or interrupted. It spares the checkpoint, saves
/// that are still running, and every file that shardkit did not write. Unclaimed files may be a
/// copy in progress. If the manifest cannot be read, it throws and deletes no data.
void clear_leftovers(io::FileSystem& files, const std::string& folder,
                     Unclaimed unclaimed = Unclaimed::kSpare);

/// The same, but it returns the reason for a failure.
std::vector<std::string> try_to_clear_leftovers(io::FileSystem& files, const std::string& folder);
std::vector<std::string> as_warning_of_leftovers(const std::string& folder,
                                                 const std::function<void()>& clear);

/// Runs `work` on a path that another job may delete or rename. False if it failed and that is why.
bool unless_gone(io::FileSystem& files, const std::string& path, const std::function<void()>& work);

/// Syncs a folder that another job may have deleted.
void sync_if_present(io::FileSystem& files, const std::string& folder);

/// Deletes a checkpoint, and its folder if nothing else is in it. If it is interrupted, the
/// checkpoint is whole or gone, and `clear_leftovers` finishes the work. If the manifest cannot be
/// read, it throws and deletes no data.
void remove_checkpoint(io::FileSystem& files, const std::string& folder);

}  // namespace shardkit::store
