#include "shardkit/format/value_json.h"

#include <absl/strings/escaping.h>

#include <bit>
#include <cmath>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/format/json_writing.h"

namespace shardkit::format {
namespace {

Json items_to_json(const List& items) {
  Json json = Json::array();
  for (const Value& item : items) json.push_back(tree_to_json(item));
  return json;
}

Json entries_to_json(const Dict& entries) {
  Json json = Json::array();
  for (const auto& [key, value] : entries) {
    json.push_back(tree_to_json(key));
    json.push_back(tree_to_json(value));
  }
  return json;
}

/// The object that stands for a value that JSON lacks.
Json typed_to_json(std::string_view type, Json body) {
  Json json;
  json.emplace(type, std::move(body));
  return json;
}

List items_from_json(const Value& json) {
  List items;
  items.reserve(json.items().size());
  for (const Value& item : json.items()) items.push_back(tree_from_json(item));
  return items;
}

Dict entries_from_json(const Value& json) {
  const List& items = json.items();
  if (items.size() % 2 != 0) fail("a mapping has a key without a value");
  Dict entries;
  for (size_t i = 0; i < items.size(); i += 2) {
    entries.set(tree_from_json(items[i]), tree_from_json(items[i + 1]));
    if (entries.size() != (i / 2) + 1) fail("the key ", to_string(items[i]), " is repeated");
  }
  return entries;
}

List pair_from_json(const Value& json) {
  if (json.items().size() != 2) fail("expected a pair but found ", to_string(json));
  return items_from_json(json);
}

Value typed_from_json(std::string_view type, const Value& body) {
  if (type == "tensor" && body.as_int() >= 0) return Value::tensor(body.as_int());
  if (type == "dict") return entries_from_json(body);
  if (type == "tuple") return Value::tuple(items_from_json(body));
  if (type == "set") return Value::set(items_from_json(body));
  if (type == "frozenset") return Value::frozen_set(items_from_json(body));
  if (type == "per_rank") return Value::per_rank(entries_from_json(body));
  if (type == "int") return Value::integer_from_hex(body.as_string());
  if (std::string bytes;
      (type == "str" || type == "bytes") && absl::Base64Unescape(body.as_string(), &bytes)) {
    return type == "str" ? Value(std::move(bytes)) : Value::bytes(std::move(bytes));
  }
  if (type == "float") {
    if (const auto bits = from_hex(body.as_string())) return std::bit_cast<double>(*bits);
  }
  if (type == "complex") {
    const List parts = pair_from_json(body);
    return std::complex<double>(parts[0].as_float(), parts[1].as_float());
  }
  if (type == "tagged") {
    List parts = pair_from_json(body);
    return Value::tagged(parts[0].as_string(), std::move(parts[1]));
  }
  fail(to_string(body), " is not a value of the type ", quote(type.substr(0, 40)));
}

}  // namespace

Json tree_to_json(const Value& tree) {
  using enum Value::Kind;
  switch (tree.kind()) {
    case kNone:
      break;
    case kBool:
      return tree.as_bool();
    case kInt:
      return tree.as_int();
    case kBigInt:
      return typed_to_json("int", tree.as_hex());
    case kFloat:
      if (std::isfinite(tree.as_float())) return tree.as_float();
      return typed_to_json("float", to_hex(std::bit_cast<uint64_t>(tree.as_float())));
    case kComplex:
      return typed_to_json("complex",
                           items_to_json({tree.as_complex().real(), tree.as_complex().imag()}));
    case kString:
      if (is_utf8(tree.as_string())) return tree.as_string();
      return typed_to_json("str", absl::Base64Escape(tree.as_string()));
    case kBytes:
      return typed_to_json("bytes", absl::Base64Escape(tree.as_bytes()));
    case kList:
      return items_to_json(tree.items());
    case kTuple:
    case kSet:
    case kFrozenSet:
      return typed_to_json(kind_name(tree.kind()), items_to_json(tree.items()));
    case kDict:
      return typed_to_json("dict", entries_to_json(tree.as_dict()));
    case kTensor:
      return typed_to_json("tensor", tree.tensor_index());
    case kPerRank:
      return typed_to_json("per_rank", entries_to_json(tree.by_rank()));
    case kTagged:
      return typed_to_json("tagged",
                           Json::array({tree_to_json(tree.tag()), tree_to_json(tree.inner())}));
  }
  return nullptr;
}

std::string encode_tree(const Value& tree) {
  return tree_to_json(tree).dump();
}

Value decode_tree(std::string_view json) {
  return tree_from_json(parse_json(json, kTreeJsonLimits));
}

Value tree_from_json(const Value& json) {
  if (json.is(Value::Kind::kList)) return Value::list(items_from_json(json));
  if (!json.is(Value::Kind::kDict)) return json;
  if (json.as_dict().size() != 1) fail("expected one type and value but found ", to_string(json));
  const Dict::Entry& member = *json.as_dict().begin();
  return typed_from_json(member.key.as_string(), member.value);
}

}  // namespace shardkit::format
