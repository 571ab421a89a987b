#include "shardkit/store/local/recover.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "shardkit/base/wire.h"
#include "shardkit/io/object_reader.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/local/lineage.h"
#include "shardkit/store/local/slot_files.h"

namespace shardkit::store::local {
namespace {

constexpr std::string_view kResume = "resume";

struct Copy {
  Label label;
  SlotName slot;
  int64_t host = 0;
};

struct Run {
  Lineage lineage;
  int64_t newest_step = -1;  ///< In its root.
};

template <typename T>
std::vector<T> gather_lists(const std::vector<T>& mine, Channel& channel) {
  std::vector<T> all;
  for (const std::string& message : channel.all_gather(kResume, WireWriter().put(mine).take()))
    std::ranges::copy(WireReader(message).get_list<T>(), std::back_inserter(all));
  return all;
}

std::optional<Run> read_run(const std::string& root, io::FileSystem& files, Channel& channel) {
  std::vector<Run> found;
  channel.fail_together(kResume, [&] {
    const auto lineage = channel.rank() == 0 ? read_lineage(files, root) : std::nullopt;
    if (!lineage) return;
    const std::vector<int64_t> steps = StepFolders(root, files).names().live;
    found.push_back({*lineage, steps.empty() ? -1 : steps.front()});
  });
  found = gather_lists(found, channel);
  return found.empty() ? std::nullopt : std::optional(found.front());
}

std::vector<Copy> list_own_copies(const Hosts& hosts, std::string& trouble) try {
  std::vector<Copy> copies;
  if (hosts.index() != 0) return copies;
  make_private_folder(hosts.folder());
  for (const SlotName& name : SlotName::list(hosts.folder())) {
    if (const auto slot = SlotReader::open(name.path(hosts.folder())))
      copies.push_back({slot->label(), name, hosts.own()});
  }
  return copies;
} catch (const Error& error) {
  trouble = error.what();
  return {};  // Like a host that is new: a disk that has died must not stop the job.
}

/// The copies of each snapshot of the run, newest first.
std::vector<std::vector<Copy>> group_by_snapshot(const std::vector<Copy>& copies, const Run& run) {
  std::map<int64_t, std::vector<Copy>, std::greater<>> by_age;
  for (const Copy& copy : copies) {
    if (copy.label.attempt == run.lineage.attempt) by_age[copy.label.sequence].push_back(copy);
    if (copy.label.id == run.lineage.base) by_age[-1].push_back(copy);
  }
  std::vector<std::vector<Copy>> snapshots;
  for (auto& [sequence, of_snapshot] : by_age) snapshots.push_back(std::move(of_snapshot));
  return snapshots;
}

/// The ranks of which fewer than `wanted` hosts have a copy.
std::vector<int> ranks_short_of(size_t wanted, const std::vector<Copy>& copies,
                                int64_t world_size) {
  std::map<int64_t, std::set<int64_t>> hosts;
  for (const Copy& copy : copies) hosts[copy.label.rank].insert(copy.host);
  std::vector<int> ranks;
  for (int rank = 0; rank < world_size; ++rank) {
    if (hosts[rank].size() < wanted) ranks.push_back(rank);
  }
  return ranks;
}

std::unique_ptr<SlotReader> open_copy(const Hosts& hosts, const Copy& copy) {
  const std::string path = copy.slot.path(hosts.folder());
  std::unique_ptr<SlotReader> slot = SlotReader::open(path);
  if (!slot || slot->label().id != copy.label.id) fail(quote(path), " has changed meanwhile");
  return slot;
}

class RangeFetch final : public io::Transfer {
 public:
  explicit RangeFetch(std::function<void()> fetch) : fetch_(std::move(fetch)) {}
  void wait() override { fetch_(); }

 private:
  std::function<void()> fetch_;
};

SlotFiles::Open opener_of(const Hosts& hosts, const Copy& copy, const std::string& path,
                          int64_t size) {
  if (copy.host == hosts.own()) return [&hosts, copy] { return open_copy(hosts, copy); };
  const Contact& server = hosts.contact_of(hosts.server_on(static_cast<int>(copy.host)));
  const auto start = [server, patience = hosts.patience(), slot = copy.slot](
                         int64_t offset, io::MutableBytes target) {
    return std::make_unique<RangeFetch>(
        [=] { fetch_range(server, patience, slot, offset, target); });
  };
  return [reader = std::make_shared<io::ObjectReader>(path, size, start)] {
    return io::as_file(reader);
  };
}

/// Reads each rank's part from the first of its copies. A load from it verifies again only what
/// crosses the network.
std::unique_ptr<Source> open_snapshot(const Hosts& hosts, format::Manifest manifest,
                                      const std::vector<Copy>& copies) {
  const std::string name = concat("snapshot of step ", copies.front().label.step);
  const auto files = std::make_shared<SlotFiles>();
  std::set<int64_t> verified;
  for (const Copy& copy : copies) {
    const std::string path = data_file_path(name, manifest.id, copy.label.rank);
    if (files->files.contains(path)) continue;
    files->files[path] = opener_of(hosts, copy, path, manifest.files.at(copy.label.rank).size);
    if (copy.host == hosts.own()) verified.insert(copy.label.rank);
  }
  std::unique_ptr<Source> source =
      open_native(name, std::move(manifest), *files, std::move(verified));
  source->own_remote_files(files);
  return source;
}

bool succeeds(const std::function<void()>& read) try {
  read();
  return true;
} catch (const Error&) {
  return false;
}

/// This rank's share of those on its host.
std::vector<Copy> own_share(const std::vector<Copy>& copies, const Hosts& hosts) {
  std::vector<Copy> mine;
  for (size_t turn = 0; const Copy& copy : copies) {
    if (copy.host == hosts.own() &&
        std::cmp_equal(turn++ % hosts.ranks_of(hosts.own()).size(), hosts.index()))
      mine.push_back(copy);
  }
  return mine;
}

std::string add_second_copies(std::vector<Copy> copies, const Hosts& hosts, Channel& channel) {
  // Beyond the slots that any rank writes, so the next snapshot that is confirmed clears them away.
  constexpr int64_t kFirstSpare = 1'000'000;
  if (hosts.count() == 1) return "";
  const std::vector<int> lone = ranks_short_of(2, copies, copies.front().label.world_size);
  std::set<int64_t> seen;
  std::erase_if(copies, [&](const Copy& copy) {
    return !std::ranges::binary_search(lone, copy.label.rank) ||
           !seen.insert(copy.label.rank).second;
  });
  std::string trouble;
  try {
    for (const Copy& copy : own_share(copies, hosts)) {
      send_copy(hosts.contact_of(hosts.server_on(hosts.next())), hosts.patience(),
                kFirstSpare + copy.label.rank, *open_copy(hosts, copy));
    }
  } catch (const Error& error) {
    trouble = error.what();
  }
  return channel.combine(kResume, trouble, first_present);
}

/// Returns the manifest, or nothing if no copy of that is intact, and leaves the copies that
/// verify.
std::optional<format::Manifest> keep_intact(std::vector<Copy>& copies, const Hosts& hosts,
                                            Channel& channel) {
  std::vector<Copy> mine = own_share(copies, hosts);
  std::string text;
  std::erase_if(mine, [&](const Copy& copy) {
    return copy.label.rank == 0 && !succeeds([&] {
             std::string found = open_copy(hosts, copy)->read_manifest();
             if (format::decode_manifest_id(found) != copy.label.id)
               fail("it is another snapshot's");
             text = std::move(found);
           });
  });
  text = channel.combine(kResume, text, first_present);
  if (text.empty()) return std::nullopt;

  std::optional<format::Manifest> manifest;
  channel.fail_together(kResume, [&] {
    manifest = format::decode_manifest(text);
    std::erase_if(mine, [&](const Copy& copy) {
      const VerifyOptions part{static_cast<int>(copy.label.rank), manifest->world_size};
      return !succeeds([&] { open_snapshot(hosts, *manifest, {copy})->verify(part); });
    });
  });
  copies = gather_lists(mine, channel);
  return manifest;
}

}  // namespace

Recovered recover(const Hosts& hosts, const std::string& root, io::FileSystem& files,
                  Channel& channel) {
  Recovered result;
  const std::optional<Run> run = read_run(root, files, channel);
  if (!run) return result;
  const std::vector<Copy> all = gather_lists(list_own_copies(hosts, result.trouble), channel);
  result.trouble = channel.combine(kResume, result.trouble, first_present);
  result.saved_step = run->lineage.saved_step;
  for (std::vector<Copy>& copies : group_by_snapshot(all, *run)) {
    const Label label = copies.front().label;
    if (result.saved_step > run->newest_step) {
      result.passed_over.push_back(
          {label.step, concat("step ", result.saved_step, " has been taken out of the run")});
      break;
    }
    std::vector<int> lacking = ranks_short_of(1, copies, label.world_size);
    if (!lacking.empty()) {
      result.passed_over.push_back({label.step, "no host has the part of " + name_ranks(lacking)});
      continue;
    }
    std::optional<format::Manifest> manifest = keep_intact(copies, hosts, channel);
    lacking = manifest ? ranks_short_of(1, copies, label.world_size) : std::vector{0};
    if (!manifest || !lacking.empty()) {
      result.passed_over.push_back({label.step, "every copy of the part of " + name_ranks(lacking) +
                                                    " is damaged or unreadable"});
      continue;
    }
    result.label = label;
    result.add_second_copies = [copies, &hosts, &channel] {
      return add_second_copies(copies, hosts, channel);
    };
    std::ranges::stable_partition(copies,
                                  [&](const Copy& copy) { return copy.host == hosts.own(); });
    result.source = open_snapshot(hosts, std::move(*manifest), copies);
    break;
  }
  return result;
}

}  // namespace shardkit::store::local
