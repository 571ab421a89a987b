#include "shardkit/store/foreign/weight_files.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>

#include "shardkit/base/fail.h"

namespace shardkit::store::foreign {
namespace {

using WeightFiles = std::vector<WeightFile>;

bool remove_ending(std::string& text, std::string_view ending) {
  if (!text.ends_with(ending)) return false;
  text.resize(text.size() - ending.size());
  return true;
}

/// "model", "adapter_model", "diffusion_pytorch_model".
bool is_library_stem(std::string_view stem) {
  return stem == "model" || stem.ends_with("_model");
}

/// Whether the word after a stem's last dot is a variant. The libraries allow any word, but in
/// other names a dot may mean anything: llama-3.1, layer.7.
bool names_a_variant(std::string_view stem, std::string_view word) {
  constexpr auto kUsual = std::to_array<std::string_view>(
      {"fp64", "fp32", "fp16", "bf16", "fp8", "ema", "non_ema", "no_ema"});
  if (std::ranges::find(kUsual, word) != kUsual.end()) return true;
  return is_library_stem(stem) && word != "safetensors" &&
         word.find_first_not_of("0123456789") != std::string_view::npos;
}

/// Moves "-2-of-3", however it is padded, from the stem into the numbers.
void take_place_in_series(WeightFile& file) {
  constexpr std::string_view kOf = "-of-";
  std::string& stem = file.model;
  const size_t of = stem.rfind(kOf);
  if (of == std::string::npos) return;
  const size_t first = std::string_view(stem).substr(0, of).find_last_of("-_.") + 1;
  int number = 0;
  int count = 0;
  const auto before = std::from_chars(&stem[first], &stem[of], number);
  const auto after = std::from_chars(&stem[of + kOf.size()], stem.data() + stem.size(), count);
  if (before.ec != std::errc() || before.ptr != &stem[of] || after.ec != std::errc()) return;
  if (number > count) return;
  file.number = number;
  file.count = count;
  const size_t begin = first > 0 ? first - 1 : 0;
  stem.erase(begin, after.ptr - &stem[begin]);
}

/// STEM.EXTENSION.index.json, with a variant on either side of "index".
bool parse_index_name(WeightFile& file) {
  for (const std::string_view extension : {".safetensors.", ".bin."}) {
    const size_t at = file.model.rfind(extension);
    if (at == std::string::npos) continue;
    std::string rest = file.model.substr(at + extension.size());
    if (rest.starts_with("index.")) {
      file.variant = rest.substr(rest.find('.') + 1);
    } else if (remove_ending(rest, ".index")) {
      file.variant = rest;
    } else if (rest != "index") {
      return false;
    }
    file.is_torch = extension == ".bin.";
    file.model.resize(at);
    return true;
  }
  return false;
}

/// A variant counts only where its model has no main weights, as for `from_pretrained`.
void drop_variants(const std::string& folder, WeightFiles& files) {
  std::set<std::string> with_main;
  for (const WeightFile& file : files) {
    if (file.variant.empty()) with_main.insert(file.model);
  }
  std::erase_if(files, [&](const WeightFile& file) {
    return !file.variant.empty() && with_main.contains(file.model);
  });

  // Whole safetensors files may be parts, as model.encoder and model.decoder are. They are opened
  // together, which fails if they hold the same tensors.
  const auto may_be_a_part = [](const WeightFile& file) {
    return !file.is_index && !file.is_torch && file.count == 0;
  };
  std::map<std::string, const WeightFile*> firsts;
  for (const WeightFile& file : files) {
    const WeightFile& first = *firsts.try_emplace(file.model, &file).first->second;
    if (first.variant != file.variant && !(may_be_a_part(first) && may_be_a_part(file))) {
      fail_inconclusive(quote(folder), " has the variants ", quote(first.variant), " and ",
                        quote(file.variant), " but no main weights; name the file or the index ",
                        "to read");
    }
  }
}

/// With no index, only a name such as model-00002-of-00003.safetensors shows that a file is lost.
void check_series_are_whole(const std::string& folder, const WeightFiles& files) {
  std::set<int> present;
  int expected = 0;
  for (const WeightFile& file : files) {
    if (file.count == 0) continue;
    present.insert(file.number);
    expected = std::max(expected, file.count);
  }
  // Some publishers count from 0, and then end at either the count or one less.
  const int first = present.contains(0) ? 0 : 1;
  for (int number = first; number - first < expected; ++number) {
    if (!present.contains(number)) {
      fail(quote(folder), " lacks file ", number, " of its ", expected,
           files.front().is_torch ? " .bin files" : " safetensors files");
    }
  }
}

/// Lower is preferred. The first five are in the order of transformers' `from_pretrained`.
int precedence(const WeightFile& file) {
  const bool usual = file.model == "model";
  if (!file.is_torch) {
    if (file.is_index) return usual ? 1 : 2;
    return usual && file.count == 0 ? 0 : 5;
  }
  if (file.is_index) return usual ? 4 : 7;
  if (file.count > 0) return 8;
  return usual ? 3 : 6;
}

}  // namespace

std::optional<WeightFile> WeightFile::parse(std::string_view name) {
  // Hidden files, such as the "._NAME" that macOS leaves beside a copy, are not weights.
  if (name.starts_with('.')) return std::nullopt;
  WeightFile file{.name = std::string(name), .model = std::string(name)};
  file.is_index = remove_ending(file.model, ".json");
  if (file.is_index) {
    if (!parse_index_name(file)) return std::nullopt;
  } else {
    file.is_torch = remove_ending(file.model, ".bin");
    if (!file.is_torch && !remove_ending(file.model, ".safetensors")) return std::nullopt;
    take_place_in_series(file);
  }
  const size_t dot = file.model.rfind('.');
  if (dot != std::string::npos && file.variant.empty() &&
      names_a_variant(file.model.substr(0, dot), file.model.substr(dot + 1))) {
    file.variant = file.model.substr(dot + 1);
    file.model.resize(dot);
  }
  // Trainers keep other things in such files as training_args.bin and optimizer.bin.
  if (file.is_torch && !file.is_index && !file.model.ends_with("_model")) return std::nullopt;
  if (file.is_torch && file.model == "pytorch_model") file.model = "model";
  return file;
}

std::vector<WeightFile> choose_weight_files(const std::string& folder,
                                            const std::vector<std::string>& names) {
  WeightFiles files;
  for (const std::string& name : names) {
    if (std::optional<WeightFile> file = WeightFile::parse(name)) files.push_back(std::move(*file));
  }
  if (files.empty()) return {};
  drop_variants(folder, files);
  const int best = precedence(std::ranges::min(files, {}, precedence));
  std::erase_if(files, [&](const WeightFile& file) { return precedence(file) != best; });
  const WeightFile& first = files.front();
  if (files.size() > 1 && (first.is_index || (first.is_torch && first.count == 0))) {
    fail_inconclusive(quote(folder), " has several ", first.is_index ? "indexes" : "models",
                      ", such as ", quote(first.name), " and ", quote(files[1].name),
                      "; name the one to read");
  }
  check_series_are_whole(folder, files);
  return files;
}

}  // namespace shardkit::store::foreign
