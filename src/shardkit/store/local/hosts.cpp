#include "shardkit/store/local/hosts.h"

#include <unistd.h>

#include <filesystem>
#include <map>

#include "shardkit/base/checksum.h"
#include "shardkit/base/wire.h"
#include "shardkit/store/folder.h"

namespace shardkit::store::local {
namespace {

/// A link is made together with its contents, so ranks that race read the same.
std::string mark_folder(const std::string& folder, const std::string& proposal) try {
  make_private_folder(folder);
  std::error_code exists;
  std::filesystem::create_symlink(proposal, io::join_path(folder, "host"), exists);
  return std::filesystem::read_symlink(io::join_path(folder, "host"));
} catch (const std::exception&) {
  return proposal;
}

}  // namespace

Hosts::Hosts(const std::string& local, const std::string& root,
             const std::function<std::string()>& find_address, std::chrono::milliseconds patience,
             Channel& channel)
    : patience_(patience), process_(getpid()) {
  const std::string run = std::filesystem::path(io::join_path(root, "")).lexically_normal();
  folder_ = io::join_path(local, concat("shardkit-", geteuid(), "-",
                                        channel.broadcast("Manager", to_hex(checksum(run)))));

  // The mark is made anew, since hosts that were cloned from one image would share an old one.
  std::error_code absent;
  std::filesystem::remove(io::join_path(folder_, "host"), absent);
  channel.barrier("Manager");
  std::map<std::string, int> by_mark;
  int rank = 0;
  for (const std::string& mark :
       channel.all_gather("Manager", mark_folder(folder_, to_hex(random_save_id())))) {
    const int host = by_mark.try_emplace(mark, count()).first->second;
    if (host == count()) ranks_.emplace_back();
    if (rank == channel.rank()) {
      own_ = host;
      index_ = static_cast<int>(ranks_[host].size());
    }
    ranks_[host].push_back(rank++);
  }
  if (count() == 1) return;

  WireWriter out;
  channel.fail_together("Manager", [&] {
    const std::string address = find_address();
    if (address.empty()) fail("snapshots travel unencrypted, but Gloo is set to encrypt");
    server_ = std::make_unique<SlotServer>(folder_, address, patience);
    out.put_bytes(address)
        .put_bytes(server_->contact().endpoint.port)
        .put(server_->contact().token);
  });
  for (const std::string& message : channel.all_gather("Manager", out.take())) {
    WireReader in(message);
    contacts_.push_back(
        {{std::string(in.get_bytes()), std::string(in.get_bytes())}, in.get<uint64_t>()});
  }
}

Hosts::~Hosts() {
  // A forked child has none of the server's threads, and shares its socket with the parent.
  [[maybe_unused]] const SlotServer* leaked = process_ == getpid() ? nullptr : server_.release();
}

void Hosts::remove_unused_slots() const {
  if (index_ != 0) return;
  const int64_t copies = count() == 1 ? 0 : std::ssize(ranks_[(own_ + count() - 1) % count()]);
  for (const SlotName& slot : SlotName::list(folder_)) {
    if (slot.index >= (slot.is_copy != 0 ? copies : std::ssize(ranks_[own_])))
      io::posix_file_system().remove(slot.path(folder_));
  }
}

void Hosts::remove_all() const {
  if (server_) server_->unmap();
  if (index_ != 0) return;
  io::FileSystem& files = io::posix_file_system();
  if (!files.status(folder_)) return;
  make_private_folder(folder_);
  for (const SlotName& slot : SlotName::list(folder_)) files.remove(slot.path(folder_));
  files.remove(io::join_path(folder_, "host"));
  files.remove_folder_if_empty(folder_);
}

}  // namespace shardkit::store::local
