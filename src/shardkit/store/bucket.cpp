// The commit protocol for a store with no renames and no locks. The committer does all but step 2.
//
// 1. Clear leftovers. Draw an id, and put the claim, shardkit-ID.pending. Check that two
//    conditional puts to it fail. While the save runs, put shardkit-ID.lease now and then.
// 2. Each writer checks that it sees the claim, and uploads its data files.
// 3. Take the tag of manifest.json. If there is none, put the mark shardkit-ID.committing.
// 4. Only then list the folder: the claim must be there, and every data file with its size.
// 5. Put the manifest, if it still has that tag or is still absent. This is the commit. If the
//    condition fails, the manifest may be ours all the same, after a lost answer; else go to 3.
// 6. Check that the claim is still there. Retire a DCP checkpoint, and delete the claim.
// 7. Clear leftovers.
//
// To clear leftovers, as anyone may at any time:
//
// a. For each save whose claim and lease are both old, put shardkit-ID.deleted, a tombstone, and
//    delete the claim. That save can no longer pass step 4, but may have passed it.
// b. If there is a tombstone, put the manifest again with one more line break, on the condition
//    that it has not changed. Its tag is then one that none of those saves has seen, so their step
//    5 fails. With no manifest that cannot be done, so spare the saves that have a mark.
// c. Delete the data files of saves with no claim, except those of the manifest and of .metadata.
//    With no manifest, delete only those that have a tombstone.
// d. Abort the uploads of the saves that have a tombstone, and delete the tombstones.
//
// Safety rests on the conditional put alone. The lease only keeps a running save from being
// cancelled.
#include "shardkit/store/bucket.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "shardkit/base/fail.h"
#include "shardkit/io/object_files.h"
#include "shardkit/store/neighbours.h"

namespace shardkit::store::bucket {
namespace {

constexpr std::string_view kLeaseSuffix = ".lease";
constexpr std::string_view kMarkSuffix = ".committing";
/// A save that stood still for longer between steps 4 and 5 learns in step 6 that it failed.
constexpr std::chrono::hours kMarkTime{1};
constexpr int kAttempts = 20;

struct ListedSave {
  std::vector<std::string> paths;  ///< All but its claim and its tombstone.
  bool has_claim = false;
  bool has_tombstone = false;
  bool is_young = false;
  bool has_old_mark = false;
};

std::map<uint64_t, ListedSave> group_by_save(const std::vector<io::ObjectInfo>& objects,
                                             const std::string& folder) {
  std::map<uint64_t, ListedSave> saves;
  for (const io::ObjectInfo& object : objects) {
    const std::optional<uint64_t> id = save_id_in(object.name);
    if (!id || object.is_folder) continue;
    const std::string path = io::join_path(folder, object.name);
    const bool is_lease = path == save_path(folder, *id, kLeaseSuffix);
    const bool is_mark = path == save_path(folder, *id, kMarkSuffix);
    if (path == claim_path(folder, *id)) {
      saves[*id].has_claim = true;
    } else if (path == tombstone_path(folder, *id)) {
      saves[*id].has_tombstone = true;
    } else if (is_lease || is_mark || path == dcp_index_path(folder, *id) ||
               is_data_file_name(object.name)) {
      saves[*id].paths.push_back(path);
    } else {
      continue;
    }
    if (is_mark) saves[*id].has_old_mark = object.age > kMarkTime;
    if ((is_lease || path == claim_path(folder, *id)) && object.age < kLeaseTime)
      saves[*id].is_young = true;
  }
  return saves;
}

struct Committed {
  uint64_t id = 0;
  std::string tag;
  std::string text;
};

/// The manifest as it is now. Throws if it cannot be read.
std::optional<Committed> read_committed(io::ObjectStore& store, const std::string& folder) {
  const std::string path = manifest_path(folder);
  for (std::optional<io::ObjectInfo> object = store.head(path); object;) {
    if (object->size > format::kMaxManifestBytes)
      fail_inconclusive(quote(path), " has ", object->size, " bytes, which is over the limit");
    Committed found{.tag = object->tag, .text = std::string(object->size, '\0')};
    try {
      if (object->size > 0)
        store.start_read(path, found.tag, 0, std::as_writable_bytes(std::span(found.text)))->wait();
    } catch (const Error&) {
      object = store.head(path);
      if (object && object->tag == found.tag) throw;
      continue;
    }
    found.id = blaming([&] { return "cannot use " + quote(path); },
                       [&] { return format::decode_manifest_id(found.text); });
    return found;
  }
  return std::nullopt;
}

/// Step b. Returns the manifest's id.
std::optional<uint64_t> fence(io::ObjectStore& store, const std::string& folder,
                              const std::map<uint64_t, ListedSave>& saves) {
  const std::optional<Committed> first = read_committed(store, folder);
  if (!first) return std::nullopt;
  // A listing of several pages can miss both the claim and the tombstone that follows it.
  const bool needed = std::ranges::any_of(saves, [&](const auto& entry) {
    return entry.first != first->id &&
           (entry.second.has_tombstone || store.head(tombstone_path(folder, entry.first)));
  });
  if (!needed) return first->id;
  const std::string text =
      format::seal_manifest(first->text.substr(first->text.find('\n') + 1) + "\n");
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (store.put_if(manifest_path(folder), io::as_bytes(text), first->tag)) return first->id;
    // Anyone's change serves as well.
    const std::optional<Committed> now = read_committed(store, folder);
    if (!now) return std::nullopt;
    if (now->tag != first->tag) return now->id;
  }
  fail_inconclusive("the store keeps refusing to replace ", quote(manifest_path(folder)));
}

void cancel(io::ObjectStore& store, const std::string& folder, uint64_t id) {
  store.put(tombstone_path(folder, id), {});
  store.remove(std::vector{claim_path(folder, id)});
}

/// Steps c and d. Of a save that stands, only what served its commit goes.
void remove_save(io::ObjectStore& store, const std::string& folder, uint64_t id, ListedSave save,
                 bool stands) {
  std::erase_if(save.paths, [&](const std::string& path) {
    return stands && path != save_path(folder, id, kLeaseSuffix) &&
           path != save_path(folder, id, kMarkSuffix);
  });
  store.remove(save.paths);
  if (!save.has_tombstone) return;
  store.abort_uploads(save_path(folder, id, "-"));
  store.remove(std::vector{tombstone_path(folder, id)});
}

void clear_listed(io::ObjectFiles& files, io::ObjectStore& store, const std::string& folder,
                  Unclaimed unclaimed) {
  std::map<uint64_t, ListedSave> saves = group_by_save(files.objects(folder), folder);
  std::erase_if(saves,
                [](const auto& save) { return save.second.has_claim && save.second.is_young; });
  if (saves.empty()) return;
  for (auto& [id, save] : saves) {
    if (save.has_claim) cancel(store, folder, id);
    save.has_tombstone |= save.has_claim;
  }
  const std::optional<uint64_t> committed = fence(store, folder, saves);
  if (!committed) {
    std::erase_if(saves, [&](const auto& entry) {
      const auto& [id, save] = entry;
      if (!save.has_tombstone && unclaimed == Unclaimed::kSpare) return true;
      // It may have committed since the manifest was looked for, and deleted its mark.
      return (!save.has_old_mark && store.head(save_path(folder, id, kMarkSuffix))) ||
             store.head(manifest_path(folder));
    });
  }
  const bool any_goes =
      std::ranges::any_of(saves, [&](const auto& save) { return save.first != committed; });
  // A save that has lost its manifest may be about to commit its index for DCP.
  for (const auto& [id, save] : saves) {
    if (id != committed && std::ranges::count(save.paths, dcp_index_path(folder, id)) > 0)
      store.remove(std::vector{dcp_index_path(folder, id)});
  }
  io::ObjectFiles now(store, folder);
  const std::optional<uint64_t> for_dcp = any_goes ? own_dcp_id(now, folder) : std::nullopt;
  for (const auto& [id, save] : saves)
    remove_save(store, folder, id, save, /*stands=*/id == committed || id == for_dcp);
}

/// Returns why it failed, if it did.
std::vector<std::string> try_to_clear(io::ObjectFiles& files, io::ObjectStore& store,
                                      const std::string& folder) {
  return as_warning_of_leftovers(folder,
                                 [&] { clear_listed(files, store, folder, Unclaimed::kSpare); });
}

class BucketClaim final : public Claim {
 public:
  BucketClaim(io::ObjectStore& store, std::string folder)
      : store_(&store), folder_(std::move(folder)) {
    io::ObjectFiles files(store, folder_);
    io::with_listing(files, folder_, [&](const std::shared_ptr<io::FileSystem>& view) {
      check_manifest_may_be_replaced(*view, folder_);
      auto& listed = static_cast<io::ObjectFiles&>(*view);
      const std::vector<io::ObjectInfo>& objects = listed.objects(folder_);
      const auto manifest = std::ranges::find(objects, "manifest.json", &io::ObjectInfo::name);
      tag_ = manifest == objects.end() ? "" : manifest->tag;
      try_to_clear(listed, store, folder_);
    });
    const std::string claim = claim_path(folder_, id());
    store.put(claim, {});
    try {
      // Twice, since a cleaner may take the claim away if this process stands still.
      const auto passes = [&](const std::string& tag) {
        return store.put_if(claim, {}, tag) && store.put_if(claim, {}, tag);
      };
      if (passes("") || passes("\"0\"")) {
        fail_inconclusive("the store of ", quote(folder_), " ignores the conditions of a write, ",
                          "without which no commit is safe; save to another, or to a folder");
      }
    } catch (const Error&) {
      store.remove({&claim, 1});
      throw;
    }
    renewer_ = std::jthread([this](const std::stop_token& stop) { renew_lease(stop); });
  }
  BucketClaim(const BucketClaim&) = delete;
  BucketClaim& operator=(const BucketClaim&) = delete;

  ~BucketClaim() override {
    renewer_ = {};
    if (phase_ == Phase::kDone) return;
    try {
      cancel(*store_, folder_, id());
      if (phase_ == Phase::kCommitting) {
        clear_leftovers(*store_, folder_, Unclaimed::kSpare);
      } else {
        remove_save(*store_, folder_, id(),
                    group_by_save(store_->list(folder_, /*all=*/true), folder_)[id()], false);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a later save clears them
    }
  }

  std::vector<std::string> commit(format::Manifest manifest) override {
    const std::unique_ptr<io::ObjectFiles> files = put_manifest(manifest);
    if (!store_->head(claim_path(folder_, id()))) fail_for_lost_claim();
    retire_dcp(*files, folder_,
               manifest.packing == format::Packing::kDcp ? dcp_index_path(folder_, id()) : "");
    renewer_ = {};
    phase_ = Phase::kDone;
    return as_warning_of_leftovers(folder_, [&] {
      store_->remove(std::vector{claim_path(folder_, id())});
      clear_leftovers(*store_, folder_, Unclaimed::kSpare);
    });
  }

 private:
  enum class Phase : uint8_t { kWriting, kCommitting, kDone };

  /// Steps 3 to 5. Returns the listing of step 4.
  std::unique_ptr<io::ObjectFiles> put_manifest(format::Manifest& manifest) {
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      if (tag_.empty()) store_->put(save_path(folder_, id(), kMarkSuffix), {});
      auto files = std::make_unique<io::ObjectFiles>(*store_, folder_);
      if (!files->status(claim_path(folder_, id()))) fail_for_lost_claim();
      check_data_files(*files, folder_, manifest);
      note_neighbours(*files, folder_, manifest);
      const std::string text = format::encode_manifest(manifest);
      phase_ = Phase::kCommitting;
      if (store_->put_if(manifest_path(folder_), io::as_bytes(text), tag_)) return files;
      std::optional<Committed> found;
      find_damage([&] { found = read_committed(*store_, folder_); });
      if (found && found->id == id()) return files;
      tag_ = store_->head(manifest_path(folder_)).value_or(io::ObjectInfo{}).tag;
    }
    fail_inconclusive("other jobs keep replacing ", quote(manifest_path(folder_)));
  }

  [[noreturn]] void fail_for_lost_claim() const {
    fail(quote(claim_path(folder_, id())), " is gone: this save gave no sign of life for ",
         kLeaseTime.count(),
         " s, and another job that uses the folder took it for an interrupted one");
  }

  void renew_lease(const std::stop_token& stop) const {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!never.wait_for(lock, stop, kLeaseTime / 6, [&] { return stop.stop_requested(); })) {
      try {
        store_->put(save_path(folder_, id(), kLeaseSuffix), {});
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next turn tries again
      }
    }
  }

  io::ObjectStore* store_;
  std::string folder_;
  std::string tag_;  ///< The manifest's, when it was last seen; empty if there was none.
  Phase phase_ = Phase::kWriting;
  std::jthread renewer_;
};

}  // namespace

std::unique_ptr<Claim> claim(io::ObjectStore& store, const std::string& folder) {
  return std::make_unique<BucketClaim>(store, folder);
}

void clear_leftovers(io::ObjectStore& store, const std::string& folder, Unclaimed unclaimed) {
  io::ObjectFiles files(store, folder);
  clear_listed(files, store, folder, unclaimed);
}

void remove_checkpoint(io::ObjectStore& store, const std::string& folder) {
  io::ObjectFiles files(store, folder);
  const bool had_manifest = has_manifest(files, folder);
  if (had_manifest) {
    // Once the manifest is gone, nothing shows that the files which it replaced are leftovers.
    if (own_dcp_id(files, folder)) remove_own_dcp(files, folder);
    clear_listed(files, store, folder, Unclaimed::kSpare);
    if (const std::optional<Committed> committed = read_committed(store, folder)) {
      store.put(tombstone_path(folder, committed->id), {});
      store.remove(std::vector{manifest_path(folder)});
    }
  }
  clear_leftovers(store, folder, had_manifest ? Unclaimed::kDelete : Unclaimed::kSpare);
}

}  // namespace shardkit::store::bucket
