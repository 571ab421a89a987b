#include "shardkit/format/value.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"

namespace shardkit::format {
namespace {

uint64_t hash_pair(uint64_t first, uint64_t second) {
  const std::array<uint64_t, 2> pair{first, second};
  return checksum(pair.data(), sizeof pair);
}

std::array<uint64_t, 2> bits_of(std::complex<double> number) {
  return {std::bit_cast<uint64_t>(number.real()), std::bit_cast<uint64_t>(number.imag())};
}

Dict count_members(const List& items) {
  Dict counts;
  for (const Value& item : items) {
    const Value* count = counts.find(item);
    counts.set(item, count == nullptr ? 1 : count->as_int() + 1);
  }
  return counts;
}

bool same_entries(const Dict& a, const Dict& b) {
  return a.size() == b.size() && std::ranges::all_of(a, [&](const Dict::Entry& entry) {
           const Value* other = b.find(entry.key);
           return other != nullptr && *other == entry.value;
         });
}

}  // namespace

Value::Value(Kind kind, Data data) : kind_(kind), data_(std::move(data)) {}

Value::Value(Dict entries) : kind_(Kind::kDict), data_(std::move(entries)) {}

Value Value::integer_from_hex(std::string_view digits) {
  const bool negative = digits.starts_with('-');
  std::string_view magnitude = digits.substr(negative ? 1 : 0);
  if (magnitude.empty() || magnitude.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail(quote(digits.substr(0, 40)), " is not a lower-case hexadecimal integer");
  }
  int64_t small = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), small, 16).ec == std::errc()) {
    return small;
  }
  magnitude.remove_prefix(magnitude.find_first_not_of('0'));
  return {Kind::kBigInt, std::string(negative ? "-" : "").append(magnitude)};
}

Value Value::per_rank(int rank, Value value) {
  Dict by_rank;
  by_rank.set(rank, std::move(value));
  return per_rank(std::move(by_rank));
}

Value Value::per_rank(Dict by_rank) {
  for (const Dict::Entry& entry : by_rank) {
    if (!entry.key.is(Kind::kInt) || entry.key.as_int() < 0 || entry.key.as_int() > INT32_MAX) {
      fail(to_string(entry.key), " is not a rank");
    }
  }
  return {Kind::kPerRank, std::move(by_rank)};
}

Value Value::tagged(std::string tag, Value inner) {
  List parts(2);
  parts[0] = std::move(tag);
  parts[1] = std::move(inner);
  return {Kind::kTagged, std::move(parts)};
}

void Value::refuse(Kind expected) const {
  fail("expected ", kind_name(expected), " but found ", to_string(*this));
}

bool Value::operator==(const Value& other) const {
  if (kind_ != other.kind_) return false;
  if (const auto* text = std::get_if<std::string>(&data_)) {
    return *text == std::get<std::string>(other.data_);
  }
  if (const auto* number = std::get_if<int64_t>(&data_)) {
    return *number == std::get<int64_t>(other.data_);
  }
  if (const auto* number = std::get_if<std::complex<double>>(&data_)) {
    return bits_of(*number) == bits_of(std::get<std::complex<double>>(other.data_));
  }
  if (const auto* entries = std::get_if<Dict>(&data_)) {
    return same_entries(*entries, std::get<Dict>(other.data_));
  }
  // Python orders a set by hashes that differ from one process to the next.
  if (is(Kind::kSet) || is(Kind::kFrozenSet)) {
    return same_entries(count_members(items()), count_members(other.items()));
  }
  return std::get<List>(data_) == std::get<List>(other.data_);
}

uint64_t Value::hash() const {
  if (const auto* text = std::get_if<std::string>(&data_)) return checksum(*text);
  auto hash = static_cast<uint64_t>(kind_);
  if (const auto* number = std::get_if<int64_t>(&data_)) return hash_pair(hash, *number);
  if (const auto* number = std::get_if<std::complex<double>>(&data_)) {
    return hash_pair(bits_of(*number)[0], bits_of(*number)[1]);
  }
  if (const auto* entries = std::get_if<Dict>(&data_)) {
    for (const auto& [key, value] : *entries) hash += hash_pair(key.hash(), value.hash());
    return hash;
  }
  const bool ordered = !is(Kind::kSet) && !is(Kind::kFrozenSet);
  for (const Value& item : std::get<List>(data_)) {
    hash = ordered ? hash_pair(hash, item.hash()) : hash + hash_pair(0, item.hash());
  }
  return hash;
}

}  // namespace shardkit::format
