#include "shardkit/io/routed_files.h"

#include "shardkit/io/object_files.h"

namespace shardkit::io {

std::shared_ptr<FileSystem> RoutedFiles::files_of(const std::string& path) {
  if (ObjectStore* store = route_(path)) return std::make_shared<ObjectFiles>(*store, "");
  return {std::shared_ptr<void>(), local_};
}

std::unique_ptr<ReadableFile> RoutedFiles::open(const std::string& path) {
  return files_of(path)->open(path);
}

std::unique_ptr<WritableFile> RoutedFiles::create(const std::string& path) {
  return files_of(path)->create(path);
}

std::optional<FileStatus> RoutedFiles::status(const std::string& path) {
  return files_of(path)->status(path);
}

bool RoutedFiles::is_link(const std::string& path) {
  return files_of(path)->is_link(path);
}

std::vector<std::string> RoutedFiles::list(const std::string& folder) {
  return files_of(folder)->list(folder);
}

void RoutedFiles::rename(const std::string& from, const std::string& to) {
  files_of(from)->rename(from, to);
}

void RoutedFiles::link(const std::string& from, const std::string& to) {
  files_of(from)->link(from, to);
}

bool RoutedFiles::remove(const std::string& path) {
  return files_of(path)->remove(path);
}

void RoutedFiles::make_folder(const std::string& path) {
  files_of(path)->make_folder(path);
}

void RoutedFiles::remove_folder_if_empty(const std::string& path) {
  files_of(path)->remove_folder_if_empty(path);
}

void RoutedFiles::sync_folder(const std::string& path) {
  files_of(path)->sync_folder(path);
}

std::unique_ptr<FileLock> RoutedFiles::try_lock(const std::string& path) {
  return files_of(path)->try_lock(path);
}

FileSystem& default_file_system() {
  // Never destroyed: a background save may still be running while the process exits.
  static auto* const files = new RoutedFiles(posix_file_system(), [](const std::string& path) {
    return is_s3_url(path) ? &s3_bucket(path) : nullptr;
  });
  return *files;
}

}  // namespace shardkit::io
