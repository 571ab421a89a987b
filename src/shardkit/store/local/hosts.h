#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/store/local/courier.h"

namespace shardkit::store::local {

/// Which ranks see the same local folder, and how to reach the others.
class Hosts {
 public:
  /// Every rank must call it. `address` gives where this one can be reached. If its folder cannot
  /// be used, it counts as a host of its own, whose snapshots fail.
  Hosts(const std::string& local, const std::string& root,
        const std::function<std::string()>& address, std::chrono::milliseconds patience,
        Channel& channel);
  Hosts(const Hosts&) = delete;
  Hosts& operator=(const Hosts&) = delete;
  ~Hosts();

  /// This run's, within `local`.
  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] std::chrono::milliseconds patience() const { return patience_; }

  [[nodiscard]] int count() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] int own() const { return own_; }
  /// This rank's position on its host.
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const std::vector<int>& ranks_of(int host) const { return ranks_[host]; }

  /// The rank of `host` that serves this one. There must be several hosts.
  [[nodiscard]] int server_on(int host) const { return ranks_[host][index_ % ranks_[host].size()]; }
  [[nodiscard]] const Contact& contact_of(int rank) const { return contacts_[rank]; }
  [[nodiscard]] int next() const { return (own_ + 1) % count(); }

  /// One rank of each host does the work. Deletes the slots that no rank now writes.
  void remove_unused_slots() const;
  /// No snapshot may be under way.
  void remove_all() const;

 private:
  std::string folder_;
  std::chrono::milliseconds patience_;
  std::vector<std::vector<int>> ranks_;
  int own_ = 0;
  int index_ = 0;
  std::vector<Contact> contacts_;
  std::unique_ptr<SlotServer> server_;
  pid_t process_;
};

}  // namespace shardkit::store::local
