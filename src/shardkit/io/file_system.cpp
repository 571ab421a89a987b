#include "shardkit/io/file_system.h"

#include "shardkit/base/fail.h"

namespace shardkit::io {
namespace {

std::string_view without_trailing_slashes(std::string_view path) {
  while (path.size() > 1 && path.back() == '/') path.remove_suffix(1);
  return path;
}

}  // namespace

std::string ReadableFile::read_string(int64_t offset, int64_t length) const {
  if (offset < 0 || length < 0 || offset > size() || length > size() - offset) {
    fail("cannot read ", length, " bytes at offset ", offset, " of a file of ", size(), " bytes");
  }
  std::string bytes(length, '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string join_path(std::string_view folder, std::string_view name) {
  std::string path(without_trailing_slashes(folder));
  if (!path.empty() && path.back() != '/') path += '/';
  return path.append(name);
}

std::string parent_path(std::string_view path) {
  const size_t slash = without_trailing_slashes(path).rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(without_trailing_slashes(path.substr(0, slash + 1)));
}

void make_folders(FileSystem& files, const std::string& path) {
  if (path.empty()) fail("the path is empty");
  const std::string parent = parent_path(path);
  if (const std::optional<FileStatus> status = files.status(path)) {
    if (!status->is_folder) fail(quote(path), " is a file, but a folder is needed");
  } else if (files.is_link(std::string(without_trailing_slashes(path)))) {
    fail(quote(path),
         " is a symbolic link to something that does not exist; remove the link, or make its "
         "target");
  } else {
    if (parent != path) make_folders(files, parent);
    files.make_folder(path);
  }
  // Also for a folder that exists: whoever made it may have died before syncing its name.
  files.sync_folder(parent);
}

std::string read_file(FileSystem& files, const std::string& path, int64_t max_bytes) {
  const std::unique_ptr<ReadableFile> file = files.open(path);
  if (file->size() > max_bytes) {
    fail_inconclusive(quote(path), " has ", file->size(), " bytes; the limit is ", max_bytes);
  }
  return file->read_string(0, file->size());
}

}  // namespace shardkit::io
