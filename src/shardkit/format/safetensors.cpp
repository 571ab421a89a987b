#include "shardkit/format/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "shardkit/base/checked.h"
#include "shardkit/format/json.h"
#include "shardkit/format/json_writing.h"

namespace shardkit::format {
namespace {

static_assert(std::endian::native == std::endian::little, "files hold little-endian numbers");

Json encode_safetensors_entry(DType dtype, layout::Shape shape, int64_t begin, int64_t end) {
  if (facts_of(dtype).safetensors_name.empty()) {
    dtype = dtype == DType::kComplex32 ? DType::kFloat16 : DType::kFloat64;
    shape.push_back(2);
  } else if (dtype == DType::kFloat4E2M1FnX2) {
    // The format counts 4-bit numbers where torch counts bytes.
    if (shape.empty()) shape.push_back(1);
    shape.back() = checked_mul(shape.back(), 2);
  }
  return {{"dtype", facts_of(dtype).safetensors_name},
          {"shape", shape},
          {"data_offsets", std::array{begin, end}}};
}

int64_t entry_bytes(const SafetensorsEntry& entry) {
  return checked_mul(layout::numel(entry.shape), dtype_size(entry.dtype));
}

SafetensorsEntry decode_safetensors_entry(const std::string& name, const Dict& fields) {
  const Value& dtype = fields.at("dtype");
  const auto known = dtype_from_name(dtype.as_string(), &DTypeFacts::safetensors_name);
  if (!known) fail_inconclusive("the dtype ", to_string(dtype), " is not supported");

  SafetensorsEntry entry{.name = name, .dtype = *known};
  for (const Value& size : fields.at("shape").items()) entry.shape.push_back(size.as_int());
  layout::check_dimensions(entry.shape.size());
  if (entry.dtype == DType::kFloat4E2M1FnX2) {
    if (entry.shape.empty() || entry.shape.back() % 2 != 0) {
      fail("the rows of F4 ", layout::to_string(entry.shape), " do not end on whole bytes");
    }
    entry.shape.back() /= 2;
  }

  const Value& offsets = fields.at("data_offsets");
  const int64_t bytes = entry_bytes(entry);
  if (offsets.items().size() == 2) {
    entry.offset = offsets.items()[0].as_int();
    if (checked_add(entry.offset, bytes) == offsets.items()[1].as_int()) return entry;
  }
  fail("its shape needs ", bytes, " bytes but its data_offsets are ", to_string(offsets));
}

}  // namespace

std::string encode_safetensors_header(const SafetensorsHeader& header) {
  // The names differ, so they are appended without a search.
  Json::object_t members;
  members.reserve(header.entries.size() + 1);
  if (!header.metadata.empty()) members.emplace_back("__metadata__", header.metadata);
  int64_t end = 0;
  for (const SafetensorsEntry& entry : header.entries) {
    if (entry.name == "__metadata__") fail("safetensors reserves the name ", quote(entry.name));
    if (!is_utf8(entry.name))
      fail("the name ", quote(entry.name), " is not UTF-8, which safetensors needs");
    const int64_t begin = std::exchange(end, checked_add(end, entry_bytes(entry)));
    members.emplace_back(entry.name,
                         encode_safetensors_entry(entry.dtype, entry.shape, begin, end));
  }
  std::string out = std::string(kSafetensorsPrefix, '\0') + Json(std::move(members)).dump();
  out.resize(ceil_div(std::ssize(out), 8) * 8, ' ');

  const int64_t length = std::ssize(out) - kSafetensorsPrefix;
  if (length > kMaxSafetensorsHeader) {
    fail("the safetensors header of ", header.entries.size(), " tensors needs ", length,
         " bytes; the limit is ", kMaxSafetensorsHeader);
  }
  std::memcpy(out.data(), &length, sizeof length);
  return out;
}

int64_t max_safetensors_entry_bytes(std::string_view name, size_t dimensions) {
  // An entry is its name, some 80 bytes, and its shape.
  const std::string quoted = Json(name).dump(-1, ' ', false, Json::error_handler_t::replace);
  return static_cast<int64_t>(quoted.size() + 128 + (20 * dimensions));
}

int64_t decode_safetensors_length(std::string_view prefix, int64_t file_size) {
  uint64_t length = 0;
  if (prefix.size() < sizeof length) fail("it has ", file_size, " bytes, too few for safetensors");
  std::memcpy(&length, prefix.data(), sizeof length);
  if (length > kMaxSafetensorsHeader) {
    fail("its header claims ", length, " bytes; the limit is ", kMaxSafetensorsHeader);
  }
  if (static_cast<int64_t>(length) > file_size - kSafetensorsPrefix) {
    fail("its header claims ", length, " bytes but the file has ", file_size);
  }
  return static_cast<int64_t>(length);
}

SafetensorsHeader decode_safetensors_header(std::string_view json, int64_t data_size) {
  const Value root = parse_json(json);
  SafetensorsHeader header;
  for (const Dict::Entry& member : root.as_dict()) {
    const Value& name = member.key;
    const Value& fields = member.value;
    blaming(
        [&] { return "the header's entry " + to_string(name, 200); },
        [&] {
          if (name.as_string() != "__metadata__") {
            header.entries.push_back(decode_safetensors_entry(name.as_string(), fields.as_dict()));
          } else if (!fields.is(Value::Kind::kNone)) {
            for (const auto& [key, text] : fields.as_dict()) {
              header.metadata[key.as_string()] = text.as_string();
            }
          }
        });
  }
  // An empty tensor shares its offset with the next one, and must come first.
  std::ranges::stable_sort(header.entries, {}, [](const SafetensorsEntry& entry) {
    return std::pair(entry.offset, entry_bytes(entry) != 0);
  });
  int64_t end = 0;
  for (const SafetensorsEntry& entry : header.entries) {
    if (entry.offset != end) {
      fail(quote(entry.name), " starts at byte ", entry.offset, " of the data; expected ", end);
    }
    end += entry_bytes(entry);
    if (end > data_size) {
      fail("it is cut short: ", quote(entry.name), " ends at byte ", end,
           " of the data, but there are ", data_size);
    }
  }
  if (end != data_size) fail("its tensors take ", end, " bytes but its data has ", data_size);
  return header;
}

}  // namespace shardkit::format
