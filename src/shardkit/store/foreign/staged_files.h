#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/io/file_system.h"

namespace shardkit::store::foreign {

/// Writes new files into a folder, one after another, so that a crash leaves either all of them or
/// none that a reader would take for a checkpoint. It never replaces a file.
///
///  1. Write each under a hidden name of its own, and sync it.
///  2. Give all but the last their names, and sync the folder.
///  3. Give the last its name, and sync the folder. So the last should be the index.
///
/// An object appears only once it is whole, so in an object store each is written under its name.
///
/// Unless `commit` succeeds, the destructor removes what was written.
class StagedFiles {
 public:
  /// Makes the folder if it is missing.
  StagedFiles(std::string folder, io::FileSystem& files);
  StagedFiles(const StagedFiles&) = delete;
  StagedFiles& operator=(const StagedFiles&) = delete;
  ~StagedFiles();

  /// Ends the current file and begins another.
  void begin(const std::string& name);
  void append(std::string_view bytes);
  /// Of the current file.
  [[nodiscard]] int64_t size() const { return size_; }

  void commit();

 private:
  struct Staged {
    std::string path;  ///< Where it is now.
    std::string destination;
  };

  void refuse_if_taken(const std::string& path);
  void flush();
  void end_file();

  std::string folder_;
  io::FileSystem& files_;
  bool made_folder_;
  std::vector<Staged> staged_;
  std::unique_ptr<io::WritableFile> file_;
  std::string buffer_;
  int64_t size_ = 0;
};

}  // namespace shardkit::store::foreign
