#include "shardkit/store/local/lineage.h"

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"

namespace shardkit::store::local {
namespace {

std::string lineage_path(const std::string& root) {
  return io::join_path(root, "snapshots.lineage");
}

}  // namespace

std::optional<Lineage> read_lineage(io::FileSystem& files, const std::string& root) {
  constexpr int64_t kBytes = 51;
  if (files.status(lineage_path(root)).value_or(io::FileStatus{}).size != kBytes)
    return std::nullopt;
  const std::string text = io::read_file(files, lineage_path(root), kBytes);
  const std::optional<uint64_t> attempt = from_hex(text.substr(0, 16));
  const std::optional<uint64_t> base = from_hex(text.substr(17, 16));
  const std::optional<uint64_t> saved = from_hex(text.substr(34, 16));
  if (!attempt || !base || !saved) return std::nullopt;
  return Lineage{*attempt, *base, static_cast<int64_t>(*saved)};
}

void write_lineage(io::FileSystem& files, const std::string& root, const Lineage& lineage) {
  const std::string path = lineage_path(root);
  const std::string staged = files.object_store(root) != nullptr ? path : path + ".new";
  io::make_folders(files, root);
  if (staged != path) files.remove(staged);
  const std::unique_ptr<io::WritableFile> file = files.create(staged);
  file->append(io::as_bytes(concat(to_hex(lineage.attempt), " ", to_hex(lineage.base), " ",
                                   to_hex(lineage.saved_step), "\n")));
  file->sync_and_close();
  if (staged != path) files.rename(staged, path);
  files.sync_folder(root);
}

void remove_lineage(io::FileSystem& files, const std::string& root) {
  if (files.remove(lineage_path(root))) files.sync_folder(root);
}

}  // namespace shardkit::store::local
