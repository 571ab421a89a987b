#include "shardkit/format/hugging_face.h"

#include <nlohmann/json.hpp>

#include "shardkit/format/file_name.h"
#include "shardkit/format/json.h"

namespace shardkit::format {
namespace {

Value parse_weight_index(std::string_view json) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (json.starts_with(kByteOrderMark)) json.remove_prefix(kByteOrderMark.size());
  return parse_json(json);
}

}  // namespace

int64_t decode_total_bytes(std::string_view json) {
  const Value index = parse_weight_index(json);
  const Value* about = index.as_dict().find("metadata");
  const Value* total =
      about && about->is(Value::Kind::kDict) ? about->as_dict().find("total_size") : nullptr;
  return total && total->is(Value::Kind::kInt) ? total->as_int() : 0;
}

WeightMap decode_weight_index(std::string_view json) {
  const Value index = parse_weight_index(json);
  WeightMap files;
  for (const auto& [name, file] : index.as_dict().at("weight_map").as_dict()) {
    check_stays_in_folder(file.as_string());
    files[name.as_string()] = file.as_string();
  }
  return files;
}

std::string encode_weight_index(const WeightMap& files, int64_t total_bytes) {
  const nlohmann::json index = {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", files}};
  return index.dump(2) + "\n";
}

std::map<std::string, layout::Shape> decode_sharding_info(std::string_view json) {
  const Value info = parse_json(json);
  std::map<std::string, layout::Shape> shards;
  for (const auto& [name, about] : info.as_dict()) {
    layout::Shape& offsets = shards[name.as_string()];
    for (const Value& offset : about.as_dict().at("saved_offsets").items()) {
      offsets.push_back(offset.as_int());
    }
  }
  return shards;
}

}  // namespace shardkit::format
