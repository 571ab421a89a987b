// Recognises what a path holds.
#include "shardkit/base/checksum.h"
#include "shardkit/io/object_files.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"
#include "shardkit/store/neighbours.h"
#include "shardkit/store/source.h"

namespace shardkit::store {
namespace {

std::unique_ptr<Source> open_any_format(const std::string& path, io::FileSystem& files) {
  const std::optional<io::FileStatus> status = files.status(path);
  if (!status) fail("there is no checkpoint at ", quote(path), ": it does not exist");
  // Each format's opener returns null for a path that is not of its format.
  if (auto source = open_newer_dcp(files, path)) return source;
  if (auto source = open_newer_weights(files, path)) return source;
  if (auto source = open_native(path, files)) return source;
  if (auto source = foreign::open(path, files)) return source;
  if (status->is_folder && has_save_files(files, path)) {
    fail("there is no checkpoint at ", quote(path), ": it has data files but no manifest.json, ",
         "so a save or a copy is still running or was interrupted");
  }
  fail("there is no checkpoint at ", quote(path), ": it is in no format that shardkit reads");
}

}  // namespace

std::unique_ptr<Source> open_listed(const std::string& path, io::FileSystem& files,
                                    const Opener& opener) {
  std::unique_ptr<Source> source;
  io::with_listing(files, path, [&](const std::shared_ptr<io::FileSystem>& view) {
    source = opener(path, *view);
    if (view.get() != &files) source->own_remote_files(view);
  });
  return source;
}

std::unique_ptr<Source> open(const std::string& path, io::FileSystem& files) {
  return open_listed(path, files, open_any_format);
}

std::unique_ptr<Source> open(const std::string& path, Channel& channel, io::FileSystem& files) {
  // Another job may commit between one rank's look and the next one's.
  constexpr int kAttempts = 3;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::unique_ptr<Source> source;
    std::string identity;
    channel.fail_together("load", [&] {
      source = open(path, files);
      identity = to_hex(source->identity());
    });
    if (channel.all_equal("load", identity)) return source;
  }
  fail("load: the ranks found different checkpoints; all must be given the same path, in a file ",
       "system that they share");
}

}  // namespace shardkit::store
