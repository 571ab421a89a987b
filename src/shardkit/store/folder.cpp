// The commit protocol in a file system; bucket.cpp has an object store's. One process, the
// committer, does all but step 2.
//
// 1. Clear leftovers. Draw an id, and make the claim, an empty file shardkit-ID.pending, by
//    renaming one with another id. Lock it. Sync the folder, so that no data file can outlast it.
// 2. Each writer checks that it sees the claim, then writes and syncs shardkit-ID-N.safetensors.
//    The writers agree that all succeeded.
// 3. Check that every data file is here and has its size. Sync the folder.
// 4. Write the manifest into the claim, through the lock's descriptor, and sync it.
// 5. Rename the claim to manifest.json. This is the commit.
// 6. Sync the folder. If it has a DCP checkpoint, retire that: until then it is the one that loads.
//    A save for DCP has written shardkit-ID.index before step 3, and now renames it to .metadata.
// 7. Clear leftovers, which now include the checkpoint that was replaced.
//
// To clear leftovers, as anyone may at any time:
//
// a. For each id in the folder whose claim is not locked, rename the claim to shardkit-ID.deleted,
//    a tombstone. That save can no longer commit, since step 5 has nothing to rename.
// b. Only then read the manifest's id: if one of those saves committed first, this shows it.
//    Delete the other saves' shardkit-ID.index, and only then read the id in .metadata.
// c. Sync the folder, so that a loss of power cannot bring back an earlier manifest.
// d. Delete the data files of those ids, except for the two just read. With no manifest, delete
//    only those that have a tombstone: the others may be a copy whose manifest is still to come.
// e. Sync the folder, and delete the tombstones.
//
// To delete a checkpoint, delete its .metadata, rename its manifest to its tombstone and clear
// leftovers, also those with no tombstone: another job may have just replaced the manifest.
//
// Safety rests on the atomic rename alone. The lock only keeps a running save from being cancelled;
// where locks do not work, one of two concurrent saves may fail, and the folder stays whole.
#include "shardkit/store/folder.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <optional>
#include <random>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/store/bucket.h"
#include "shardkit/store/neighbours.h"

namespace shardkit::store {
namespace {

constexpr std::string_view kSavePrefix = "shardkit-";
constexpr std::string_view kClaimSuffix = ".pending";
constexpr std::string_view kTombstoneSuffix = ".deleted";
constexpr std::string_view kDataSuffix = ".safetensors";
constexpr std::string_view kDcpDataSuffix = ".distcp";
constexpr std::string_view kDcpIndexSuffix = ".index";
constexpr size_t kFileNumberDigits = 5;

std::string_view after_save_id(std::string_view name) {
  return name.substr(kSavePrefix.size() + 16);
}

/// The names of the data files of each save that has any file in the folder.
std::map<uint64_t, std::vector<std::string>> list_saves(io::FileSystem& files,
                                                        const std::string& folder) {
  std::map<uint64_t, std::vector<std::string>> saves;
  for (const std::string& name : files.list(folder)) {
    const std::optional<uint64_t> id = save_id_in(name);
    if (!id) continue;
    const std::string_view suffix = after_save_id(name);
    if (suffix == kClaimSuffix || suffix == kTombstoneSuffix) saves.try_emplace(*id);
    if (suffix == kDcpIndexSuffix || is_data_file_name(name)) saves[*id].push_back(name);
  }
  return saves;
}

template <typename Decode>
auto decode_manifest_file(io::FileSystem& files, const std::string& folder, const Decode& decode) {
  const std::string path = manifest_path(folder);
  const std::string text = io::read_file(files, path, format::kMaxManifestBytes);
  return blaming([&] { return "cannot use " + quote(path); }, [&] { return decode(text); });
}

/// Nothing if there is no manifest. Throws if there is one that cannot be read.
std::optional<uint64_t> committed_id(io::FileSystem& files, const std::string& folder) {
  std::optional<uint64_t> id;
  if (!files.status(manifest_path(folder))) return id;
  unless_gone(files, manifest_path(folder),
              [&] { id = decode_manifest_file(files, folder, format::decode_manifest_id); });
  return id;
}

/// Makes a save's claim or manifest its tombstone. False if it is gone already.
bool bury(io::FileSystem& files, const std::string& path, const std::string& tombstone) {
  return unless_gone(files, path, [&] { files.rename(path, tombstone); });
}

/// Deletes a save's data files, and only then the tombstone that shows them to be ours.
void remove_save(io::FileSystem& files, const std::string& folder,
                 const std::vector<std::string>& names, const std::string& tombstone) {
  for (const std::string& name : names) files.remove(io::join_path(folder, name));
  if (!files.status(tombstone)) return;
  sync_if_present(files, folder);
  files.remove(tombstone);
}

class FolderClaim final : public Claim {
 public:
  FolderClaim(io::FileSystem& files, std::string folder);
  FolderClaim(const FolderClaim&) = delete;
  FolderClaim& operator=(const FolderClaim&) = delete;
  ~FolderClaim() override;

  std::vector<std::string> commit(format::Manifest manifest) override;

 private:
  enum class Phase : uint8_t { kWriting, kRenaming, kCommitted };

  bool try_claim();

  io::FileSystem* files_;
  std::string folder_;
  std::unique_ptr<io::FileLock> lock_;
  Phase phase_ = Phase::kWriting;
};

FolderClaim::FolderClaim(io::FileSystem& files, std::string folder)
    : files_(&files), folder_(std::move(folder)) {
  check_manifest_may_be_replaced(files, folder_);
  // Before writing, or saves that keep being killed would fill the disk. A failure is reported
  // when the commit tries again.
  try_to_clear_leftovers(files, folder_);
  constexpr int kAttempts = 5;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (try_claim()) return;
  }
  fail("another process keeps deleting this save's files in ", quote(folder_));
}

/// False if another job, clearing up, removed the empty folder or the claim before it was locked.
bool FolderClaim::try_claim() {
  io::make_folders(*files_, folder_);
  id_ = random_save_id();
  const std::string path = claim_path(folder_, id_);
  // A cleaner that saw the first name must not take it for this save's.
  if (!io::create_by_rename(*files_, claim_path(folder_, random_save_id()), path)) return false;
  lock_ = files_->try_lock(path);
  if (lock_ == nullptr || !files_->status(path)) return false;
  sync_if_present(*files_, folder_);
  return true;
}

FolderClaim::~FolderClaim() {
  if (phase_ == Phase::kCommitted) return;
  // NFS keeps a deleted file under another name for as long as it is open.
  lock_.reset();
  try {
    // A rename can take effect and still report failure; only a claim that is still here proves
    // that it did not.
    const std::string claim = claim_path(folder_, id_);
    const std::string tombstone = tombstone_path(folder_, id_);
    if (!bury(*files_, claim, tombstone) && phase_ == Phase::kRenaming) return;
    remove_save(*files_, folder_, list_saves(*files_, folder_)[id_], tombstone);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save clears them
  }
}

std::vector<std::string> FolderClaim::commit(format::Manifest manifest) {
  const std::string path = claim_path(folder_, id_);
  if (!files_->status(path)) {
    fail(quote(path), " is gone: another job that uses this folder took this save for an ",
         "interrupted one; give each job its own folder, or enable file locks");
  }
  check_data_files(*files_, folder_, manifest);
  note_neighbours(*files_, folder_, manifest);
  files_->sync_folder(folder_);
  lock_->write_and_sync(io::as_bytes(format::encode_manifest(manifest)));
  phase_ = Phase::kRenaming;
  files_->rename(path, manifest_path(folder_));
  phase_ = Phase::kCommitted;
  lock_.reset();
  // Another job may have pruned the folder by now.
  unless_gone(*files_, folder_, [&] {
    files_->sync_folder(folder_);
    retire_dcp(*files_, folder_,
               manifest.packing == format::Packing::kDcp ? dcp_index_path(folder_, id_) : "");
  });
  return try_to_clear_leftovers(*files_, folder_);
}

}  // namespace

std::optional<uint64_t> save_id_in(std::string_view name) {
  if (!name.starts_with(kSavePrefix)) return std::nullopt;
  return from_hex(name.substr(kSavePrefix.size(), 16));
}

std::string save_path(const std::string& folder, uint64_t id, std::string_view suffix) {
  return io::join_path(folder, concat(kSavePrefix, to_hex(id), suffix));
}

std::string tombstone_path(const std::string& folder, uint64_t id) {
  return save_path(folder, id, kTombstoneSuffix);
}

std::string manifest_path(const std::string& folder) {
  return io::join_path(folder, "manifest.json");
}

std::string data_file_name(uint64_t id, int64_t number, format::Packing packing) {
  const std::string digits = concat(std::setfill('0'), std::setw(kFileNumberDigits), number);
  return concat(kSavePrefix, to_hex(id), "-", digits,
                packing == format::Packing::kDcp ? kDcpDataSuffix : kDataSuffix);
}

std::string data_file_path(const std::string& folder, uint64_t id, int64_t number,
                           format::Packing packing) {
  return io::join_path(folder, data_file_name(id, number, packing));
}

std::string dcp_index_path(const std::string& folder, uint64_t id) {
  return save_path(folder, id, kDcpIndexSuffix);
}

std::string claim_path(const std::string& folder, uint64_t id) {
  return save_path(folder, id, kClaimSuffix);
}

bool is_data_file_name(std::string_view name) {
  if (!save_id_in(name)) return false;
  const std::string_view rest = after_save_id(name);
  if (!rest.starts_with('-') || !(rest.ends_with(kDataSuffix) || rest.ends_with(kDcpDataSuffix)))
    return false;
  const std::string_view digits = rest.substr(1, rest.rfind('.') - 1);
  return digits.size() >= kFileNumberDigits &&
         digits.find_first_not_of("0123456789") == std::string_view::npos;
}

bool has_manifest(io::FileSystem& files, const std::string& folder) {
  const std::string path = manifest_path(folder);
  const std::optional<io::FileStatus> status = files.status(path);
  if (!status || status->is_folder) return false;
  std::unique_ptr<io::ReadableFile> file;
  if (!unless_gone(files, path, [&] { file = files.open(path); })) return false;
  const int64_t length = std::min<int64_t>(file->size(), std::ssize(format::kManifestMagic));
  // The damage may be in the first bytes; then the files beside it show whose it is.
  return file->read_string(0, length) == format::kManifestMagic || has_save_files(files, folder);
}

bool has_save_files(io::FileSystem& files, const std::string& folder) {
  return !list_saves(files, folder).empty();
}

format::Manifest read_manifest(io::FileSystem& files, const std::string& folder) {
  return decode_manifest_file(files, folder, format::decode_manifest);
}

void check_manifest_may_be_replaced(io::FileSystem& files, const std::string& folder) {
  // Another job may commit or delete ours between any two of these.
  const auto is_there = [&] { return files.status(manifest_path(folder)).has_value(); };
  if (is_there() && !has_manifest(files, folder) && is_there()) {
    fail(quote(manifest_path(folder)), " was not written by shardkit and will not be replaced; ",
         "move it, or save to another folder");
  }
  // A damaged one may be, but not one that may belong to a newer release.
  blaming([&] { return concat("the checkpoint in ", quote(folder), " will not be replaced"); },
          [&] { find_damage([&] { committed_id(files, folder); }); });
}

uint64_t random_save_id() {
  // Not a seeded generator: two jobs often share every seed.
  std::random_device device;
  return (uint64_t{device()} << 32) | device();
}

void check_data_files(io::FileSystem& files, const std::string& folder,
                      const format::Manifest& manifest) {
  for (const auto& [number, record] : manifest.files) {
    // Opening, unlike looking up, makes NFS refresh the size.
    const std::string data_path = data_file_path(folder, manifest.id, number, manifest.packing);
    const int64_t size = files.open(data_path)->size();
    if (size != record.size) {
      fail(quote(data_path), " was written with ", record.size, " bytes but shows ", size, " here");
    }
  }
}

std::unique_ptr<Claim> Claim::make(io::FileSystem& files, const std::string& folder) {
  if (io::ObjectStore* store = files.object_store(folder)) return bucket::claim(*store, folder);
  return std::make_unique<FolderClaim>(files, folder);
}

bool unless_gone(io::FileSystem& files, const std::string& path,
                 const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Error&) {
    if (files.status(path)) throw;
    return false;
  }
}

void sync_if_present(io::FileSystem& files, const std::string& folder) {
  unless_gone(files, folder, [&] { files.sync_folder(folder); });
}

void clear_leftovers(io::FileSystem& files, const std::string& folder, Unclaimed unclaimed) {
  if (io::ObjectStore* store = files.object_store(folder))
    return bucket::clear_leftovers(*store, folder, unclaimed);
  auto saves = list_saves(files, folder);
  for (auto save = saves.begin(); save != saves.end();) {
    const std::string claim = claim_path(folder, save->first);
    if (const auto lock = files.try_lock(claim)) {
      bury(files, claim, tombstone_path(folder, save->first));
      ++save;
    } else {
      save = saves.erase(save);
    }
  }
  if (saves.empty()) return;
  const std::optional<uint64_t> committed = committed_id(files, folder);
  std::erase_if(saves, [&](const auto& save) {
    if (committed) return save.first == *committed;
    return unclaimed == Unclaimed::kSpare && !files.status(tombstone_path(folder, save.first));
  });
  // A save that has lost its manifest may be about to commit its index for DCP.
  for (const auto& [id, names] : saves) {
    const std::string index = dcp_index_path(folder, id);
    if (files.status(index)) files.remove(index);
  }
  if (const std::optional<uint64_t> id = own_dcp_id(files, folder)) saves.erase(*id);
  if (saves.empty()) return;
  sync_if_present(files, folder);
  // A save that was still running may have made more files before it was cancelled.
  for (const auto& [id, names] : list_saves(files, folder)) {
    if (saves.contains(id)) remove_save(files, folder, names, tombstone_path(folder, id));
  }
}

std::vector<std::string> try_to_clear_leftovers(io::FileSystem& files, const std::string& folder) {
  return as_warning_of_leftovers(folder, [&] { clear_leftovers(files, folder); });
}

std::vector<std::string> as_warning_of_leftovers(const std::string& folder,
                                                 const std::function<void()>& clear) {
  try {
    clear();
    return {};
  } catch (const Error& error) {
    return {concat("old files are left in ", quote(folder), ": ", error.what())};
  }
}

void remove_checkpoint(io::FileSystem& files, const std::string& folder) {
  if (io::ObjectStore* store = files.object_store(folder))
    return bucket::remove_checkpoint(*store, folder);
  const bool had_manifest = has_manifest(files, folder);
  if (had_manifest) {
    // Once the manifest is gone, nothing shows that the files which it replaced are leftovers.
    clear_leftovers(files, folder);
    if (own_dcp_id(files, folder)) {
      remove_own_dcp(files, folder);
      clear_leftovers(files, folder);
    }
    sync_if_present(files, folder);
    if (const std::optional<uint64_t> id = committed_id(files, folder)) {
      bury(files, manifest_path(folder), tombstone_path(folder, *id));
    }
  }
  clear_leftovers(files, folder, had_manifest ? Unclaimed::kDelete : Unclaimed::kSpare);
  files.remove_folder_if_empty(folder);
}

}  // namespace shardkit::store
