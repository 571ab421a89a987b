#include "shardkit/format/value_json.h"

#include <bit>
#include <cmath>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"

namespace shardkit::format {
namespace {

constexpr std::string_view kBase64Digits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

void append_base64(std::string& out, std::string_view bytes) {
  out += '"';
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const std::string_view group = bytes.substr(at, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i) {
      bits |= uint32_t{static_cast<unsigned char>(group[i])} << (16 - (8 * i));
    }
    for (size_t i = 0; i < 4; ++i) {
      out += i <= group.size() ? kBase64Digits[(bits >> (18 - (6 * i))) % 64] : '=';
    }
  }
  out += '"';
}

std::string from_base64(std::string_view text) {
  if (text.size() % 4 != 0) fail("base64 text has the length ", text.size());
  for (int i = 0; i < 2 && text.ends_with('='); ++i) text.remove_suffix(1);
  std::string bytes;
  uint32_t bits = 0;
  int held = 0;
  for (const char c : text) {
    const size_t digit = kBase64Digits.find(c);
    if (digit == std::string_view::npos) fail("base64 text holds ", quote({&c, 1}));
    bits = (bits << 6) | static_cast<uint32_t>(digit);
    held += 6;
    if (held >= 8) {
      held -= 8;
      bytes += static_cast<char>(bits >> held);
    }
  }
  return bytes;
}

void append_float_json(std::string& out, double number) {
  if (std::isfinite(number)) {
    out += to_string(Value(number));
  } else {
    out.append(R"({"float":")").append(to_hex(std::bit_cast<uint64_t>(number))).append("\"}");
  }
}

void append_items_json(std::string& out, const List& items) {
  out += '[';
  for (const Value& item : items) {
    if (&item != items.data()) out += ',';
    append_tree_json(out, item);
  }
  out += ']';
}

void append_entries_json(std::string& out, const Dict& entries) {
  out += '[';
  for (const Dict::Entry& entry : entries) {
    if (&entry != entries.begin()) out += ',';
    append_tree_json(out, entry.key);
    out += ',';
    append_tree_json(out, entry.value);
  }
  out += ']';
}

/// The one member of the object that stands for a value that JSON lacks.
void append_typed_member(std::string& out, const Value& value) {
  using enum Value::Kind;
  switch (value.kind()) {
    case kBigInt:
      append_json_string(out += R"("int":)", value.as_hex());
      break;
    case kComplex:
      append_items_json(out += R"("complex":)",
                        {value.as_complex().real(), value.as_complex().imag()});
      break;
    case kString:
      append_base64(out += R"("str":)", value.as_string());
      break;
    case kBytes:
      append_base64(out += R"("bytes":)", value.as_bytes());
      break;
    case kTuple:
      append_items_json(out += R"("tuple":)", value.items());
      break;
    case kSet:
      append_items_json(out += R"("set":)", value.items());
      break;
    case kFrozenSet:
      append_items_json(out += R"("frozenset":)", value.items());
      break;
    case kDict:
      append_entries_json(out += R"("dict":)", value.as_dict());
      break;
    case kPerRank:
      append_entries_json(out += R"("per_rank":)", value.by_rank());
      break;
    case kTensor:
      append_json_int(out += R"("tensor":)", static_cast<int64_t>(value.tensor_index()));
      break;
    default:
      append_tree_json(out += R"("tagged":[)", value.tag());
      append_tree_json(out += ',', value.inner());
      out += ']';
  }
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
  if (type == "str") return from_base64(body.as_string());
  if (type == "bytes") return Value::bytes(from_base64(body.as_string()));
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

void append_tree_json(std::string& out, const Value& tree) {
  using enum Value::Kind;
  if (tree.is(kNone)) {
    out += "null";
  } else if (tree.is(kBool)) {
    out += tree.as_bool() ? "true" : "false";
  } else if (tree.is(kInt)) {
    append_json_int(out, tree.as_int());
  } else if (tree.is(kFloat)) {
    append_float_json(out, tree.as_float());
  } else if (tree.is(kString) && is_utf8(tree.as_string())) {
    append_json_string(out, tree.as_string());
  } else if (tree.is(kList)) {
    append_items_json(out, tree.items());
  } else {
    append_typed_member(out += '{', tree);
    out += '}';
  }
}

Value tree_from_json(const Value& json) {
  if (json.is(Value::Kind::kList)) return Value::list(items_from_json(json));
  if (!json.is(Value::Kind::kDict)) return json;
  if (json.as_dict().size() != 1) fail("expected one type and value but found ", to_string(json));
  const Dict::Entry& member = *json.as_dict().begin();
  return typed_from_json(member.key.as_string(), member.value);
}

}  // namespace shardkit::format
