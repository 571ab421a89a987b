#include "shardkit/io/file_system.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "shardkit/base/fail.h"
#include "shardkit/io/object_store.h"

namespace shardkit::io {
namespace {

std::string_view without_trailing_slashes(std::string_view path) {
  while (path.size() > 1 && path.back() == '/') path.remove_suffix(1);
  return path;
}

bool is_url(std::string_view path) {
  constexpr std::string_view kSchemeCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+-_:";
  constexpr auto kStores = std::to_array<std::string_view>(
      {"abfs", "abfss", "adl", "az",   "dbfs",  "file", "ftp",  "gcs",
       "gs",   "hdfs",  "hf",  "http", "https", "msc",  "oci",  "oss",
       "r2",   "s3",    "s3a", "s3n",  "sftp",  "ssh",  "wasb", "wasbs"});
  if (path.find("://") != std::string_view::npos) return true;
  const std::string_view first = path.substr(0, path.find('/'));
  if (first.ends_with(':') && first.find_first_not_of(kSchemeCharacters) == std::string_view::npos)
    return true;
  // Further down, a colon may well end an ordinary folder's name.
  return path.find(":/") != std::string_view::npos &&
         std::ranges::any_of(kStores, [&](std::string_view scheme) {
           return path.find(concat("/", scheme, ":/")) != std::string_view::npos;
         });
}

}  // namespace

bool is_s3_url(std::string_view path) {
  return path.starts_with("s3://");
}

void refuse_url(std::string_view path) {
  if (!is_url(path)) return;
  // What stands before an @ may be a password.
  const size_t at = path.rfind('@');
  const std::string shown =
      at == std::string_view::npos ? quote(path) : quote(concat("...", path.substr(at)));
  if (path.starts_with("s3:/") || path.find("/s3:/") != std::string_view::npos) {
    fail_inconclusive(shown,
                      " is a URL that a path library has changed; pass s3://BUCKET/... as a ",
                      "plain string");
  }
  fail_inconclusive(shown, " is a URL; this needs s3:// or a path in a file system, so mount the ",
                    "store or copy the checkpoint");
}

std::string absolute_path(const std::string& path) {
  if (path.empty()) fail("the path is empty");
  if (is_s3_url(path)) {
    s3_bucket(path);  // It throws for one that is malformed.
    return path;
  }
  refuse_url(path);
  return std::filesystem::absolute(path).string();
}

void ReadableFile::inspect(int64_t offset, int64_t length,
                           const std::function<void(Bytes)>& look) const {
  look(as_bytes(read_string(offset, length)));
}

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
  if (files.object_store(path) != nullptr) return;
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

bool create_by_rename(FileSystem& files, const std::string& first_name, const std::string& path) {
  const std::string folder = parent_path(path);
  bool closed = false;
  try {
    files.create(first_name)->sync_and_close();
    closed = true;
    files.rename(first_name, path);
    return true;
  } catch (const Error& error) {
    if (!files.status(closed ? first_name : folder) && !files.status(path)) return false;
    try {
      files.remove(first_name);
      files.remove(path);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure is reported
    }
    if (!closed) throw;
    fail_inconclusive(error.what(), "; a checkpoint is committed by a rename, so if ",
                      quote(folder), " has none, write it elsewhere and copy it there");
  }
}

std::string read_file(FileSystem& files, const std::string& path, int64_t max_bytes) {
  const std::unique_ptr<ReadableFile> file = files.open(path);
  if (file->size() > max_bytes) {
    fail_inconclusive(quote(path), " has ", file->size(), " bytes; the limit is ", max_bytes);
  }
  return file->read_string(0, file->size());
}

}  // namespace shardkit::io
