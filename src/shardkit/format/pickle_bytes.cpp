#include "shardkit/format/pickle_bytes.h"

#include <absl/strings/escaping.h>
#include <utf8/checked.h>

#include <algorithm>
#include <iterator>

#include "shardkit/base/fail.h"
#include "shardkit/format/json.h"

namespace shardkit::format {
namespace {

void negate_twos_complement(std::string& little_endian) {
  unsigned carry = 1;
  for (char& byte : little_endian) {
    carry += static_cast<uint8_t>(~byte);
    byte = static_cast<char>(carry);
    carry >>= 8;
  }
}

}  // namespace

std::string decode_pickled_bytes(const PickleNode& node, ExpansionBudget& budget) {
  if (node.is_call_of("builtins.bytes") && node.arguments().items().empty()) return {};
  if (!node.is_call_of("_codecs.encode")) {
    // Python 2's bytes are strings to us whenever they happen to be UTF-8.
    const bool other = node.is(PickleNode::Kind::kByteArray) || node.is(PickleNode::Kind::kString);
    const std::string_view bytes = (other ? node : node.as(PickleNode::Kind::kBytes)).text();
    budget.spend(bytes.size());
    return std::string(bytes);
  }
  const std::string_view text = node.arguments().at(0).string();
  if (node.arguments().at(1).string() != "latin1") refuse_pickled_class(node.callee());
  budget.spend(text.size());
  const auto is_beyond_latin1 = [](char c) { return static_cast<uint8_t>(c) > 0xc3; };
  if (!is_utf8(text) || std::ranges::any_of(text, is_beyond_latin1))
    fail("the pickle's bytes are not Latin-1");
  std::string bytes;
  utf8::utf8to32(text.begin(), text.end(), std::back_inserter(bytes));
  return bytes;
}

std::string latin1_to_utf8(std::string_view bytes) {
  const auto* first = reinterpret_cast<const uint8_t*>(bytes.data());
  std::string text;
  utf8::utf32to8(first, first + bytes.size(), std::back_inserter(text));
  return text;
}

Value decode_big_integer(std::string_view bytes) {
  const bool negative = static_cast<uint8_t>(bytes.back()) >= 0x80;
  std::string magnitude(bytes);
  if (negative) negate_twos_complement(magnitude);
  std::ranges::reverse(magnitude);
  return Value::integer_from_hex((negative ? "-" : "") + absl::BytesToHexString(magnitude));
}

std::string encode_big_integer(const Value& integer) {
  const bool negative = integer.as_hex().starts_with('-');
  const std::string digits = integer.as_hex().substr(negative ? 1 : 0);
  // At least the top nibble is left for the sign.
  std::string bytes = absl::HexStringToBytes((digits.size() % 2 == 0 ? "00" : "0") + digits);
  std::ranges::reverse(bytes);
  if (negative) negate_twos_complement(bytes);
  return bytes;
}

}  // namespace shardkit::format
