#include "shardkit/format/pickle_bytes.h"

#include <algorithm>

#include "shardkit/base/fail.h"

namespace shardkit::format {
namespace {

constexpr std::string_view kNibbles = "0123456789abcdef";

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
  std::string bytes;
  bytes.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<uint8_t>(text[i]);
    if (lead >= 0x80 && ((lead != 0xc2 && lead != 0xc3) || ++i == text.size())) {
      fail("the pickle's bytes are not Latin-1");
    }
    bytes += static_cast<char>(lead < 0x80 ? lead : (lead << 6) | (text[i] & 0x3f));
  }
  return bytes;
}

std::string latin1_to_utf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  for (const char c : bytes) {
    const auto byte = static_cast<uint8_t>(c);
    if (byte >= 0x80) text += static_cast<char>(0xc0 | (byte >> 6));
    text += static_cast<char>(byte >= 0x80 ? 0x80 | (byte & 0x3f) : byte);
  }
  return text;
}

Value decode_big_integer(std::string_view bytes) {
  const bool negative = static_cast<uint8_t>(bytes.back()) >= 0x80;
  std::string magnitude(bytes);
  if (negative) negate_twos_complement(magnitude);
  std::ranges::reverse(magnitude);
  std::string digits = negative ? "-" : "";
  for (const char c : magnitude) {
    digits += {kNibbles[static_cast<uint8_t>(c) / 16], kNibbles[static_cast<uint8_t>(c) % 16]};
  }
  return Value::integer_from_hex(digits);
}

std::string encode_big_integer(const Value& integer) {
  const bool negative = integer.as_hex().starts_with('-');
  const std::string_view digits = std::string_view(integer.as_hex()).substr(negative ? 1 : 0);
  std::string bytes((digits.size() / 2) + 1,
                    '\0');  // At least the top nibble is left for the sign.
  for (size_t i = 0; i < digits.size(); ++i) {
    const size_t nibble = kNibbles.find(digits[digits.size() - 1 - i]);
    bytes[i / 2] = static_cast<char>(bytes[i / 2] | (nibble << (4 * (i % 2))));
  }
  if (negative) negate_twos_complement(bytes);
  return bytes;
}

}  // namespace shardkit::format
