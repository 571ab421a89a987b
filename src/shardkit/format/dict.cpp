#include <bit>

#include "shardkit/base/fail.h"
#include "shardkit/format/value.h"

namespace shardkit::format {
namespace {

/// Up to this size, comparing every key is quicker than hashing one.
constexpr size_t kUnindexedEntries = 8;

}  // namespace

Dict::Dict() = default;
Dict::Dict(const Dict& other) = default;
Dict::Dict(Dict&& other) noexcept = default;
Dict& Dict::operator=(const Dict& other) = default;
Dict& Dict::operator=(Dict&& other) noexcept = default;
Dict::~Dict() = default;

size_t Dict::size() const {
  return entries_.size();
}

const Dict::Entry* Dict::begin() const {
  return entries_.data();
}

const Dict::Entry* Dict::end() const {
  return entries_.data() + entries_.size();
}

const Value* Dict::find(const Value& key) const {
  const size_t position = position_of(key);
  return position == size() ? nullptr : &entries_[position].value;
}

const Value& Dict::at(const Value& key) const {
  const Value* value = find(key);
  if (value == nullptr) fail("the entry ", to_string(key), " is missing");
  return *value;
}

Value& Dict::value_at(size_t position) {
  return entries_.at(position).value;
}

Value& Dict::set(Value key, Value value) {
  if (Value* present = find(key)) return *present = std::move(value);
  entries_.push_back({std::move(key), std::move(value)});
  if (size() * 2 > slots_.size()) {
    rebuild_index();
  } else {
    index_entry(size() - 1);
  }
  return entries_.back().value;
}

bool Dict::erase(const Value& key) {
  const size_t position = position_of(key);
  if (position == size()) return false;
  entries_.erase(entries_.begin() + static_cast<ptrdiff_t>(position));
  rebuild_index();
  return true;
}

size_t Dict::position_of(const Value& key) const {
  if (slots_.empty()) {
    size_t position = 0;
    while (position < size() && entries_[position].key != key) ++position;
    return position;
  }
  const size_t mask = slots_.size() - 1;
  for (size_t slot = key.hash() & mask; slots_[slot] != 0; slot = (slot + 1) & mask) {
    if (entries_[slots_[slot] - 1].key == key) return slots_[slot] - 1;
  }
  return size();
}

void Dict::index_entry(size_t position) {
  const size_t mask = slots_.size() - 1;
  size_t slot = entries_[position].key.hash() & mask;
  while (slots_[slot] != 0) slot = (slot + 1) & mask;
  slots_[slot] = static_cast<uint32_t>(position + 1);
}

void Dict::rebuild_index() {
  slots_.clear();
  if (size() <= kUnindexedEntries) return;
  slots_.resize(std::bit_ceil(size() * 4));
  for (size_t position = 0; position < size(); ++position) index_entry(position);
}

}  // namespace shardkit::format
