#include "shardkit/store/foreign/lost_ranks.h"

#include <algorithm>
#include <charconv>

#include "shardkit/format/json.h"
#include "shardkit/store/foreign/weight_files.h"

namespace shardkit::store::foreign {
namespace {

/// What names such as shard-00003-model-00001-of-00002.safetensors say. Ranks count from 1 there.
struct ShardNames {
  explicit ShardNames(const std::vector<std::string>& parts) {
    constexpr std::string_view kPrefix = "shard-";
    for (const std::string& part : parts) {
      const std::string name = part.substr(part.rfind('/') + 1);
      if (!name.starts_with(kPrefix)) continue;
      int rank = 0;
      std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), rank);
      last_rank = std::max<int64_t>(last_rank, rank);
      series = std::max<int64_t>(series, WeightFile::parse(name).value_or(WeightFile{}).count);
    }
  }

  int64_t last_rank = 0;  ///< 0 if no file is named so.
  int64_t series = 1;     ///< How many files a rank writes, if it has a tensor for each.
};

/// What the user says of the save. 0 stands for a number that is not given.
struct Statement {
  int64_t ranks = 0;
  int64_t files = 0;
};

Statement read_statement(io::FileSystem& files, const std::string& path) {
  if (!files.status(path)) return {};
  const std::string text = read_stored_file(files, path, 4096);
  return in_file(path, [&] {
    Statement statement;
    const format::Value json = format::parse_json(text);
    for (const auto& [key, number] : json.as_dict()) {
      if ((key != "ranks" && key != "files") || number.as_int() < 1)
        fail(R"(expected a positive "ranks" or "files" but found )", to_string(json));
      (key == "ranks" ? statement.ranks : statement.files) = number.as_int();
    }
    return statement;
  });
}

}  // namespace

std::string suspect_lost_ranks(const std::string& folder, const std::vector<std::string>& parts,
                               const Catalog& catalog) {
  const ShardNames names(parts);
  const auto is_cut = [](const std::vector<Chunk>& chunks) { return chunks.size() > 1; };
  if (names.last_rank == 0 && std::ranges::none_of(catalog.chunks, is_cut)) return {};

  const std::string path = io::join_path(folder, "shards.json");
  const Statement stated = read_statement(*catalog.file_system, path);
  if (stated.files == std::ssize(parts)) return {};
  if (stated.files > 0) {
    fail(quote(folder), " has ", parts.size(), " files of shards, but ", quote(path), " gives ",
         stated.files);
  }
  if (stated.ranks > 0 && names.last_rank > 0 && stated.ranks != names.last_rank) {
    fail(quote(folder), " has shards up to number ", names.last_rank, ", but ", quote(path),
         " gives ", stated.ranks, " ranks");
  }

  // A pipeline's stage, or a replica, writes only those files of the series that it has tensors
  // for. The others cannot be told from lost ones.
  if (std::ssize(parts) != names.last_rank * names.series) {
    return concat(quote(folder), " may have lost files: it does not have the whole series of ",
                  names.series, " from each rank, and DCP's sharded safetensors record no whole ",
                  "shapes. Load it into a model, or write how many files the job saved into ",
                  quote(path), R"(, as {"files": N})");
  }
  if (stated.ranks > 0) return {};
  return concat(quote(folder), " may have lost its last ranks: it has shards up to number ",
                names.last_rank, ", and DCP's sharded safetensors record no whole shapes. Load it ",
                "into a model, or write how many ranks saved it into ", quote(path),
                R"(, as {"ranks": N})");
}

}  // namespace shardkit::store::foreign
