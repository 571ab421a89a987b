// Decides which foreign format a file or a folder is in, and which files belong to it.

#include <algorithm>
#include <iomanip>
#include <optional>
#include <set>

#include "shardkit/base/fail.h"
#include "shardkit/format/torch_legacy.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"
#include "shardkit/store/foreign/weight_files.h"
#include "shardkit/store/neighbours.h"
#include "shardkit/store/open_files.h"

namespace shardkit::store::foreign {
namespace {

using Names = std::vector<std::string>;

bool is_rank_metadata(std::string_view name) {
  return name.starts_with("__") && name.ends_with(".metadata");
}

std::unique_ptr<Source> open_indexed(const std::string& path, const std::string& index_path,
                                     bool is_torch, io::FileSystem& files) {
  const std::string folder = path == index_path ? io::parent_path(path) : path;
  const std::string text = read_stored_file(files, index_path, format::kMaxWeightIndexBytes);
  format::WeightMap index = in_file(index_path, [&] { return format::decode_weight_index(text); });
  std::set<std::string> parts;
  for (auto& [name, file] : index) parts.insert(file = io::join_path(folder, file));
  if (parts.empty()) fail(quote(index_path), " lists no tensors");
  const auto open_parts = is_torch ? open_torch_save : open_safetensors;
  std::unique_ptr<Source> source =
      open_parts(path, Names(parts.begin(), parts.end()), index, files);
  // DCP's index counts the bytes of all ranks, even where each wrote over the others' file.
  if (source->shapes_are_inferred()) {
    const int64_t saved = in_file(index_path, [&] { return format::decode_total_bytes(text); });
    if (source->bytes() < saved) {
      fail(quote(index_path), " counts ", saved, " bytes of tensors, but its files hold ",
           source->bytes(), "; DCP keeps the shards of all ranks only with save_distributed=True");
    }
  }
  return source;
}

std::unique_ptr<Source> open_foreign_file(const std::string& path, io::FileSystem& files) {
  const auto named = WeightFile::parse(std::string_view(path).substr(path.rfind('/') + 1));
  if (named && named->is_index) return open_indexed(path, path, named->is_torch, files);

  constexpr size_t kTarMagicAt = 257;
  const std::string head = [&] {
    const std::unique_ptr<io::ReadableFile> file = open_stored_file(files, path);
    return file->read_string(0, std::min<int64_t>(file->size(), 512));
  }();
  // Byte 8 begins a safetensors header; in a zip it is 0, for "not compressed".
  if (head.size() > 8 && head[8] == '{' && head[7] == '\0')
    return open_safetensors(path, {path}, {}, files);
  if (head.starts_with("PK\3\4") || format::is_legacy_torch_save(head))
    return open_torch_save(path, {path}, {}, files);
  if (head.find("ustar", kTarMagicAt) == kTarMagicAt) {
    fail_inconclusive(quote(path), " is a tar archive; unpack it or, if it is from the first ",
                      "releases of PyTorch, load it with torch.load and save it again");
  }
  return path.ends_with(".safetensors") ? open_safetensors(path, {path}, {}, files) : nullptr;
}

std::unique_ptr<Source> open_weight_files(const std::string& folder,
                                          const std::vector<WeightFile>& chosen,
                                          io::FileSystem& files) {
  Names parts;
  for (const WeightFile& file : chosen) parts.push_back(io::join_path(folder, file.name));
  const WeightFile& first = chosen.front();
  if (first.is_index) return open_indexed(folder, parts[0], first.is_torch, files);
  if (!first.is_torch) return open_safetensors(folder, parts, {}, files);
  return parts.size() == 1 ? open_foreign_file(parts[0], files)
                           : open_torch_save(folder, parts, {}, files);
}

constexpr std::string_view kMegatronTracker = "latest_checkpointed_iteration.txt";

/// The folder of the iteration that Megatron would resume from. The tracker holds its number, or
/// "release".
std::string latest_megatron_folder(const std::string& root, io::FileSystem& files) {
  const std::string tracker = io::join_path(root, kMegatronTracker);
  std::string word;
  std::istringstream(read_stored_file(files, tracker, 1024)) >> word;
  if (word == "release") return io::join_path(root, word);
  if (word.empty() || word.find_first_not_of("0123456789") != std::string::npos) {
    fail(quote(tracker), " holds ", quote(word), "; expected the number of an iteration");
  }
  return io::join_path(root, concat("iter_", std::setfill('0'), std::setw(7), word));
}

std::unique_ptr<Source> open_foreign_folder(const std::string& folder, io::FileSystem& files) {
  Names names = files.list(folder);
  // What an interrupted save of ours left here holds shards, not a model.
  std::erase_if(names, is_data_file_name);
  const auto matching = [&](const auto& matches) {
    Names paths;
    for (const std::string& name : names) {
      if (matches(name)) paths.push_back(io::join_path(folder, name));
    }
    return paths;
  };
  const auto named = [&](std::string_view wanted) {
    return matching([&](std::string_view name) { return name == wanted; });
  };

  const Names common = named(".metadata");
  const Names of_ranks = matching(is_rank_metadata);
  // Our saves retire the ranks' indexes, so those are newer than an index of ours.
  if (!of_ranks.empty() && (common.empty() || own_dcp_id(files, folder)))
    return open_dcp(folder, of_ranks, files);
  if (!common.empty()) return open_dcp(folder, common, files);
  if (auto source = open_weights(folder, files)) return source;
  if (!named(kMegatronTracker).empty()) {
    const std::string latest = latest_megatron_folder(folder, files);
    if (!files.status(latest)) fail(quote(latest), " is missing, but is the latest iteration");
    if (files.status(io::join_path(latest, kMegatronTracker))) return nullptr;  // It may be a loop.
    return open_foreign_folder(latest, files);
  }
  if (!matching([](std::string_view name) { return name.ends_with(".distcp"); }).empty()) {
    fail(quote(folder), " has DCP's data files but no .metadata: its save did not finish, ",
         "or a copy left out that hidden file");
  }
  const Names others = matching([](std::string_view name) {
    return name.starts_with("mp_rank_") || name.ends_with(".ckpt") || name.ends_with(".pt") ||
           name.ends_with(".pth") || name.ends_with(".bin");
  });
  if (!others.empty()) {
    fail_inconclusive("nothing in ", quote(folder), " says how its files, such as ",
                      quote(others[0]), ", belong together; name the one torch.save file to read");
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<Source> open(const std::string& path, io::FileSystem& files) {
  const std::optional<io::FileStatus> status = files.status(path);
  return status && status->is_folder ? open_foreign_folder(path, files)
                                     : open_foreign_file(path, files);
}

std::unique_ptr<Source> open_weights(const std::string& folder, io::FileSystem& files) {
  Names names = files.list(folder);
  std::erase_if(names, is_data_file_name);
  const std::vector<WeightFile> chosen = choose_weight_files(folder, names);
  return chosen.empty() ? nullptr : open_weight_files(folder, chosen, files);
}

bool marks_a_checkpoint(std::string_view name) {
  if (is_data_file_name(name)) return false;
  return name == ".metadata" || is_rank_metadata(name) || WeightFile::parse(name);
}

bool has_dcp(const std::string& folder, io::FileSystem& files) {
  return std::ranges::any_of(files.list(folder), [](const std::string& name) {
    return name == ".metadata" || is_rank_metadata(name);
  });
}

void check_index_is_met(const format::WeightMap& index, const format::Dict& state) {
  for (const auto& [name, file] : index) {
    if (state.find(name) == nullptr) {
      fail("the index puts ", quote(name), " in ", quote(file), ", which does not have it");
    }
  }
}

}  // namespace shardkit::store::foreign
