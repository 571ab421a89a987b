#include "shardkit/format/manifest.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_set>

#include "shardkit/base/checked.h"
#include "shardkit/base/checksum.h"
#include "shardkit/format/json_writing.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_json.h"

namespace shardkit::format {
namespace {

std::string manifest_first_line(uint64_t body_checksum) {
  return concat(kManifestMagic, R"("checksum":")", to_hex(body_checksum), "\",\n");
}

constexpr std::string_view kVersionKey = R"("version":)";

std::string manifest_body_start(int version) {
  return concat(kVersionKey, version, R"(,"id":")");
}

/// Relies only on what all versions share: the magic, and the version at the start of line two.
void refuse_newer_version(std::string_view text) {
  std::string_view rest = text.substr(text.find('\n') + 1);
  if (!text.starts_with(kManifestMagic) || !rest.starts_with(kVersionKey)) return;
  rest.remove_prefix(kVersionKey.size());
  int64_t version = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), version);
  if (error != std::errc() || version <= kFormatVersion) return;
  rest.remove_prefix(end - rest.data());
  // If the checksum is right for one of our versions, then the number itself is what is damaged.
  for (int known = 1; known <= kFormatVersion; ++known) {
    if (text.starts_with(manifest_first_line(checksum(concat(kVersionKey, known, rest))))) return;
  }
  fail_inconclusive("it has format version ", version, " and this release reads up to version ",
                    kFormatVersion, "; upgrade shardkit");
}

Json encode_stored_tensor(const StoredTensor& tensor) {
  Json grids = Json::array();
  for (const layout::Grid& grid : tensor.grids) {
    Json& items = grids.emplace_back(std::array{grid.owner});
    for (const layout::Axis& axis : grid.axes)
      items.emplace_back(std::array{axis.offset, axis.size, axis.count, axis.step});
  }
  return {{"name", tensor.name},
          {"dtype", dtype_name(tensor.dtype)},
          {"shape", tensor.shape},
          {"grids", std::move(grids)}};
}

Json encode_rank_copies(const RankCopies& copies) {
  std::vector<std::array<int64_t, 2>> runs;
  for (const auto& [first, count] : copies.ranks) runs.push_back({first, count});
  return {{"tensor", copies.tensor},
          {"stack", copies.stack},
          {"shape", copies.shape},
          {"offsets", copies.offsets},
          {"ranks", runs}};
}

int64_t int_between(const Value& json, int64_t least, int64_t most, std::string_view what) {
  const int64_t number = json.as_int();
  if (number < least || number > most) {
    fail(what, " is ", number, "; expected ", least, " to ", most);
  }
  return number;
}

const List& items_of_length(const Value& json, size_t length) {
  if (json.items().size() != length) {
    fail("expected ", length, " items but found ", to_string(json));
  }
  return json.items();
}

layout::Grid decode_grid(const Value& json, const layout::Shape& shape) {
  const List& items = items_of_length(json, shape.size() + 1);
  layout::Grid grid{.owner = int_between(items[0], 0, INT32_MAX, "a file's number")};
  grid.axes.reserve(shape.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    const List& numbers = items_of_length(items[d + 1], 4);
    layout::Axis& axis = grid.axes.emplace_back();
    axis.offset = int_between(numbers[0], 0, shape[d], "an offset");
    const int64_t room = shape[d] - axis.offset;
    axis.size = int_between(numbers[1], 1, room, "a size");
    axis.count =
        int_between(numbers[2], 1, std::min(room / axis.size, kMaxCellsPerTensor), "a count");
    const bool several = axis.count > 1;
    axis.step = int_between(numbers[3], several ? 1 : 0, several ? INT32_MAX : 0, "a step");
  }
  return grid;
}

void decode_tensor_layout(const Dict& fields, StoredTensor& tensor) {
  const std::optional<DType> dtype = dtype_from_name(fields.at("dtype").as_string());
  if (!dtype)
    fail_inconclusive("the dtype ", to_string(fields.at("dtype")), " is unknown; upgrade shardkit");
  tensor.dtype = *dtype;
  for (const Value& size : fields.at("shape").items()) tensor.shape.push_back(size.as_int());
  layout::check_dimensions(tensor.shape.size());
  checked_mul(layout::numel(tensor.shape), dtype_size(tensor.dtype));

  std::vector<layout::Box> extents;
  int64_t cells = 0;
  for (const Value& json : fields.at("grids").items()) {
    const layout::Grid& grid = tensor.grids.emplace_back(decode_grid(json, tensor.shape));
    extents.push_back(grid.extent());
    cells = checked_add(cells, grid.cell_count());
  }
  if (cells > kMaxCellsPerTensor) {
    fail("it has ", cells, " boxes; the limit is ", kMaxCellsPerTensor);
  }
  layout::check_cover(tensor.shape, extents);
}

std::vector<StoredTensor> decode_stored_tensors(const List& items) {
  std::vector<StoredTensor> tensors(items.size());
  std::unordered_set<std::string_view> names(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    tensors[i].name = items[i].as_dict().at("name").as_string();
    blaming([&] { return "tensor " + quote(tensors[i].name); },
            [&] {
              if (!names.insert(tensors[i].name).second) fail("the name is repeated");
              decode_tensor_layout(items[i].as_dict(), tensors[i]);
            });
  }
  return tensors;
}

std::map<int64_t, FileRecord> decode_file_records(const List& items) {
  std::map<int64_t, FileRecord> files;
  int64_t total = 0;
  for (const Value& json : items) {
    const List& fields = items_of_length(json, 4);
    const int64_t number = int_between(fields[0], 0, INT32_MAX, "a file's number");
    const int64_t size = int_between(fields[1], 8, INT64_MAX - total, "a file's size");
    const int64_t head_size = int_between(fields[2], 8, size, "the size of a file's head");
    const std::optional<uint64_t> head_checksum = from_hex(fields[3].as_string());
    if (!head_checksum) fail(to_string(fields[3]), " is not a checksum");
    if (!files.emplace(number, FileRecord{size, head_size, *head_checksum}).second) {
      fail("file ", number, " is listed twice");
    }
    total += size;
  }
  return files;
}

RankCopies decode_rank_copies(const Dict& fields, const Manifest& manifest) {
  const int64_t last = std::ssize(manifest.tensors) - 1;
  RankCopies copies{.tensor = int_between(fields.at("tensor"), 0, last, "a buffer's position"),
                    .stack = int_between(fields.at("stack"), 0, last, "a stack's position")};
  for (const Value& size : fields.at("shape").items()) copies.shape.push_back(size.as_int());
  for (const Value& at : fields.at("offsets").items()) copies.offsets.push_back(at.as_int());
  int64_t next = 0;
  for (const Value& json : fields.at("ranks").items()) {
    const List& run = items_of_length(json, 2);
    const int64_t first = int_between(run[0], next, manifest.world_size, "a rank");
    const int64_t count = int_between(run[1], 1, manifest.world_size - first, "a count of ranks");
    copies.ranks.push_back({first, count});
    next = first + count;
  }
  const StoredTensor& stack = manifest.tensors[copies.stack];
  checked_mul(layout::numel(copies.shape), dtype_size(stack.dtype));
  if (stack.shape.size() != copies.offsets.size() + 1 || stack.shape.front() != copies.rows() ||
      !layout::fits({copies.offsets, {stack.shape.begin() + 1, stack.shape.end()}}, copies.shape)) {
    fail("the tensor ", quote(stack.name), " does not hold a box for each of its ranks");
  }
  return copies;
}

RankValue decode_rank_value(const Value& entry, int world_size) {
  check_tree(entry, 0);
  const List& fields = items_of_length(entry, 3);
  return {static_cast<int>(int_between(fields[0], 0, world_size - 1, "a rank")), fields[1].items(),
          fields[2]};
}

bool has_ties(const Manifest& manifest) {
  std::unordered_set<size_t> seen;
  bool repeated = false;
  for_each_tensor(manifest.tree, [&](const std::string& /*path*/, const Value& leaf) {
    repeated = repeated || !seen.insert(leaf.tensor_index()).second;
  });
  return repeated;
}

}  // namespace

void put_in_tree(const RankValue& own, Value& tree) {
  Value* node = &tree;
  for (const Value& step : own.path) {
    while (node->is(Value::Kind::kTagged)) node = &node->inner();
    node = node->is_sequence()
               ? &node->items()[int_between(step, 0, std::ssize(node->items()) - 1, "a position")]
               : node->as_dict().find(step);
    if (node == nullptr) fail("a rank's value lies under ", to_string(step), ", which is absent");
  }
  check_tree(*node, 0);
  *node = own.value;
}

int64_t RankCopies::rows() const {
  int64_t count = 0;
  for (const layout::Range& run : ranks) count += run.size;
  return count;
}

std::optional<int64_t> RankCopies::row_of(int rank) const {
  int64_t row = 0;
  for (const auto& [first, count] : ranks) {
    if (rank >= first && rank < first + count) return row + rank - first;
    row += count;
  }
  return std::nullopt;
}

std::string this_release() {
  return "shardkit " SHARDKIT_VERSION;
}

std::string seal_manifest(std::string_view body) {
  return manifest_first_line(checksum(body)).append(body);
}

std::string encode_manifest(const Manifest& manifest) {
  const bool plain = manifest.packing == Packing::kSafetensors;
  const int version = plain && manifest.rank_values.empty() && !has_ties(manifest) ? 1 : 2;
  Json json = {{"version", version},
               {"id", to_hex(manifest.id)},
               {"world_size", manifest.world_size},
               {"writer", manifest.writer},
               {"metrics", Json::object()},
               {"files", Json::array()},
               {"tensors", Json::array()},
               {"tree", nullptr}};
  // Members that may be absent are added before the large ones are filled, since that copies them.
  if (manifest.retires_dcp) json["retires_dcp"] = true;
  if (manifest.weights_beside) json["weights_beside"] = to_hex(*manifest.weights_beside);
  if (!plain) json["packing"] = manifest.packing == Packing::kDcp ? "dcp" : "incremental";
  for (const auto& [rank, path, value] : manifest.rank_values)
    json["rank_values"].push_back(tree_to_json(Value::list({rank, Value::list(path), value})));
  for (const RankCopies& copies : manifest.rank_copies)
    json["rank_copies"].push_back(encode_rank_copies(copies));
  for (const auto& [name, number] : manifest.metrics) {
    if (!is_utf8(name)) fail("the name of the metric ", quote(name), " is not UTF-8");
    json["metrics"][name] = tree_to_json(number);
  }
  for (const auto& [number, file] : manifest.files)
    json["files"].push_back({number, file.size, file.head_size, to_hex(file.head_checksum)});
  for (const StoredTensor& tensor : manifest.tensors)
    json["tensors"].push_back(encode_stored_tensor(tensor));
  json["tree"] = tree_to_json(manifest.tree);
  // The first line, with the checksum, takes the place of the opening brace.
  std::string out = seal_manifest(json.dump().erase(0, 1) + "\n");

  // Never commit what no reader would accept. A value takes two bytes or more, so only a text
  // this large can hold too many.
  if (std::ssize(out) > kMaxManifestBytes) {
    fail("the manifest needs ", out.size(), " bytes and the limit is ", kMaxManifestBytes,
         "; save large values as tensors");
  }
  if (std::ssize(out) >= 2 * kTreeJsonLimits.max_values) parse_json(out, kTreeJsonLimits);
  return out;
}

uint64_t decode_manifest_id(std::string_view text) {
  refuse_newer_version(text);
  const size_t line_size = manifest_first_line(0).size();
  if (text.size() < line_size) fail("it is cut short at ", text.size(), " bytes");
  const std::string_view body = text.substr(line_size);
  const uint64_t found = checksum(body);
  if (!text.starts_with(manifest_first_line(found))) {
    fail("it is damaged: its contents have the checksum ", to_hex(found), " but its first line is ",
         quote(text.substr(0, line_size - 1)));
  }
  std::string start = manifest_body_start(1);
  if (!body.starts_with(start)) start = manifest_body_start(kFormatVersion);
  if (!body.starts_with(start)) {
    fail("its second line begins ", quote(body.substr(0, start.size())), "; expected ",
         quote(start));
  }
  const std::optional<uint64_t> id = from_hex(body.substr(start.size(), 16));
  if (!id) fail("its id is not 16 hexadecimal digits");
  return *id;
}

Manifest decode_manifest(std::string_view text) {
  Manifest manifest{.id = decode_manifest_id(text)};
  const Value root = parse_json(text, kTreeJsonLimits);
  const Dict& fields = root.as_dict();
  manifest.world_size =
      static_cast<int>(int_between(fields.at("world_size"), 0, INT32_MAX, "world_size"));
  const Value* writer = fields.find("writer");
  manifest.writer = writer != nullptr ? writer->as_string() : "";
  for (const auto& [name, number] : fields.at("metrics").as_dict()) {
    manifest.metrics[name.as_string()] = tree_from_json(number).as_float();
  }
  manifest.files = decode_file_records(fields.at("files").items());
  manifest.tensors = decode_stored_tensors(fields.at("tensors").items());
  manifest.tree = tree_from_json(fields.at("tree"));
  check_tree(manifest.tree, manifest.tensors.size());
  if (const Value* listed = fields.find("rank_copies")) {
    for (const Value& json : listed->items()) {
      manifest.rank_copies.push_back(decode_rank_copies(json.as_dict(), manifest));
    }
  }
  if (const Value* packing = fields.find("packing")) {
    if (*packing != Value("dcp") && *packing != Value("incremental"))
      fail_inconclusive("the packing ", to_string(*packing), " is unknown; upgrade shardkit");
    manifest.packing = *packing == Value("dcp") ? Packing::kDcp : Packing::kIncremental;
  }
  if (const Value* listed = fields.find("rank_values")) {
    for (const Value& json : listed->items())
      manifest.rank_values.push_back(decode_rank_value(tree_from_json(json), manifest.world_size));
  }
  if (const Value* retires = fields.find("retires_dcp")) manifest.retires_dcp = retires->as_bool();
  if (const Value* weights = fields.find("weights_beside")) {
    manifest.weights_beside = from_hex(weights->as_string());
  }
  return manifest;
}

}  // namespace shardkit::format
