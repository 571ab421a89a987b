#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "shardkit/base/fail.h"
#include "shardkit/io/file_system.h"

namespace shardkit::store::local {

/// Shows data files that lie in slots, here or on other hosts, as those of one folder.
class SlotFiles final : public io::FileSystem {
 public:
  using Open = std::function<std::unique_ptr<io::ReadableFile>()>;

  std::map<std::string, Open> files;

  std::unique_ptr<io::ReadableFile> open(const std::string& path) override {
    return files.at(path)();
  }
  std::optional<io::FileStatus> status(const std::string& path) override {
    return files.contains(path) ? std::optional(io::FileStatus{}) : std::nullopt;
  }

  std::unique_ptr<io::WritableFile> create(const std::string& path) override { refuse(path); }
  bool is_link(const std::string& path) override { refuse(path); }
  std::vector<std::string> list(const std::string& folder) override { refuse(folder); }
  void rename(const std::string& from, const std::string& /*to*/) override { refuse(from); }
  void link(const std::string& from, const std::string& /*to*/) override { refuse(from); }
  bool remove(const std::string& path) override { refuse(path); }
  void make_folder(const std::string& path) override { refuse(path); }
  void remove_folder_if_empty(const std::string& path) override { refuse(path); }
  void sync_folder(const std::string& path) override { refuse(path); }
  std::unique_ptr<io::FileLock> try_lock(const std::string& path) override { refuse(path); }

 private:
  [[noreturn]] static void refuse(const std::string& path) {
    fail_inconclusive(quote(path), " is part of a snapshot, which can only be read");
  }
};

}  // namespace shardkit::store::local
