// Decides which foreign format a file or a folder is in, and which files belong to it.

#include <algorithm>
#include <charconv>
#include <optional>
#include <set>

#include "shardkit/base/fail.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"

namespace shardkit::store::foreign {
namespace {

using Names = std::vector<std::string>;

bool is_rank_metadata(std::string_view name) {
  return name.starts_with("__") && name.ends_with(".metadata");
}

/// Hidden files, such as the "._NAME" that macOS leaves beside a copy, are not weights.
bool is_safetensors_name(std::string_view name) {
  return name.ends_with(".safetensors") && !name.starts_with('.');
}

bool is_safetensors_index(std::string_view name) {
  return name.ends_with(".safetensors.index.json") && !name.starts_with('.');
}

std::unique_ptr<Source> open_foreign_file(const std::string& path, io::FileSystem& files) {
  constexpr std::string_view kLegacyTorchMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20";
  const std::unique_ptr<io::ReadableFile> file = files.open(path);
  const std::string head = file->read_string(0, std::min<int64_t>(file->size(), 32));
  if (head.find(kLegacyTorchMagic) != std::string::npos) {
    fail_inconclusive(quote(path), " is in the format that torch.save used before PyTorch 1.6; ",
                      "load it with torch.load and save it again");
  }
  // Byte 8 begins a safetensors header; in a zip it is 0, for "not compressed".
  if (head.size() > 8 && head[8] == '{' && head[7] == '\0')
    return open_safetensors(path, {path}, {}, files);
  if (head.starts_with("PK\3\4")) return open_torch_save(path, {path}, {}, files);
  return path.ends_with(".safetensors") ? open_safetensors(path, {path}, {}, files) : nullptr;
}

struct PlaceInSeries {
  int number = 0;
  int count = 0;
};

/// The two numbers in a name such as model-2-of-3.safetensors, however they are padded.
std::optional<PlaceInSeries> place_in_series(std::string_view name) {
  constexpr std::string_view kOf = "-of-";
  const size_t of = name.rfind(kOf);
  if (!is_safetensors_name(name) || of == std::string_view::npos) return std::nullopt;
  const std::string_view before = name.substr(0, of);
  const std::string_view word = before.substr(before.find_last_of("-_.") + 1);
  const std::string_view after = name.substr(of + kOf.size());
  PlaceInSeries place;
  const auto number = std::from_chars(word.data(), word.data() + word.size(), place.number);
  const auto count = std::from_chars(after.data(), after.data() + after.size(), place.count);
  const bool parsed = number.ec == std::errc() && number.ptr == word.data() + word.size() &&
                      count.ec == std::errc();
  return parsed && place.number <= place.count ? std::optional(place) : std::nullopt;
}

/// With no index, only a name such as model-00002-of-00003.safetensors shows that a file is lost.
void check_series_is_whole(const std::string& folder, const Names& names) {
  std::set<int> present;
  int expected = 0;
  for (const std::string& name : names) {
    if (const std::optional<PlaceInSeries> place = place_in_series(name)) {
      present.insert(place->number);
      expected = std::max(expected, place->count);
    }
  }
  // Some publishers count from 0, and then end at either the count or one less.
  const int first = present.contains(0) ? 0 : 1;
  for (int number = first; number - first < expected; ++number) {
    if (!present.contains(number)) {
      fail(quote(folder), " lacks file ", number, " of its ", expected, " safetensors files");
    }
  }
}

template <typename Open>
std::unique_ptr<Source> open_indexed(const std::string& folder, const std::string& index_path,
                                     io::FileSystem& files, const Open& open_parts) {
  const std::string text = io::read_file(files, index_path, format::kMaxWeightIndexBytes);
  format::WeightMap index = in_file(index_path, [&] { return format::decode_weight_index(text); });
  std::set<std::string> parts;
  for (auto& [name, file] : index) parts.insert(file = io::join_path(folder, file));
  if (parts.empty()) fail(quote(index_path), " lists no tensors");
  return open_parts(folder, Names(parts.begin(), parts.end()), index, files);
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

  if (const Names parts = named(".metadata"); !parts.empty()) return open_dcp(folder, parts, files);
  if (const Names parts = matching(is_rank_metadata); !parts.empty())
    return open_dcp(folder, parts, files);

  // From here on, the order is that of transformers' from_pretrained.
  if (const Names parts = named("model.safetensors"); !parts.empty()) {
    return open_safetensors(folder, parts, {}, files);
  }
  Names indexes = named("model.safetensors.index.json");
  if (indexes.empty()) indexes = matching(is_safetensors_index);
  if (indexes.size() > 1) {
    fail_inconclusive(quote(folder), " has several indexes, such as ", quote(indexes[0]), " and ",
                      quote(indexes[1]), "; give each model a folder of its own");
  }
  if (!indexes.empty()) return open_indexed(folder, indexes[0], files, open_safetensors);
  if (const Names parts = named("pytorch_model.bin"); !parts.empty())
    return open_foreign_file(parts[0], files);
  if (const Names index = named("pytorch_model.bin.index.json"); !index.empty()) {
    return open_indexed(folder, index[0], files, open_torch_save);
  }
  if (const Names parts = matching(is_safetensors_name); !parts.empty()) {
    check_series_is_whole(folder, names);
    return open_safetensors(folder, parts, {}, files);
  }
  if (!matching([](std::string_view name) { return name.ends_with(".distcp"); }).empty()) {
    fail(quote(folder), " has DCP's data files but no .metadata: its save did not finish, ",
         "or a copy left out that hidden file");
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<Source> open(const std::string& path, io::FileSystem& files) {
  const std::optional<io::FileStatus> status = files.status(path);
  return status && status->is_folder ? open_foreign_folder(path, files)
                                     : open_foreign_file(path, files);
}

bool marks_a_checkpoint(std::string_view name) {
  if (is_data_file_name(name)) return false;
  return name == ".metadata" || is_rank_metadata(name) || is_safetensors_name(name) ||
         is_safetensors_index(name) || name == "pytorch_model.bin" ||
         name == "pytorch_model.bin.index.json";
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
