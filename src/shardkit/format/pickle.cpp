#include "shardkit/format/pickle.h"

#include <array>

#include "shardkit/base/fail.h"

namespace shardkit::format {
namespace {

std::string_view name_pickle_kind(PickleNode::Kind kind) {
  constexpr std::array<std::string_view, 16> kNames = {
      "None",        "a bool",   "an integer", "an integer beyond 64 bits",
      "a float",     "a string", "bytes",      "a bytearray",
      "a tuple",     "a list",   "a dict",     "a set",
      "a frozenset", "a class",  "an object",  "a persistent reference"};
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace

const PickleNode& PickleNode::as(Kind kind) const {
  if (kind_ != kind) refuse(name_pickle_kind(kind));
  return *this;
}

const PickleNode& PickleNode::as_call_of(std::string_view name) const {
  if (!is_call_of(name)) refuse(name);
  return *this;
}

std::string_view PickleNode::text() const {
  const auto* text = std::get_if<std::string_view>(&content_);
  if (text == nullptr) refuse("a string");
  return *text;
}

PickleNode::Items PickleNode::items() const {
  const auto* children = std::get_if<Children>(&content_);
  if (children == nullptr) refuse("a container");
  return Items(*children).subspan(is(Kind::kCall) ? kCallParts : 0);
}

const PickleNode& PickleNode::at(size_t index) const {
  const Items all = items();
  if (index >= all.size()) {
    fail("expected at least ", index + 1, " items in the pickle but found ", all.size());
  }
  return *all[index];
}

layout::Shape PickleNode::shape() const {
  const Items sizes =
      (is_call_of("torch.Size") ? arguments().at(0) : *this).as(Kind::kTuple).items();
  layout::check_dimensions(sizes.size());
  layout::Shape shape;
  shape.reserve(sizes.size());
  for (const PickleNode* size : sizes) shape.push_back(size->integer());
  return shape;
}

const PickleNode& PickleNode::attribute(std::string_view name) const {
  // Many objects can share one state, so a search of any length would be quadratic work.
  constexpr size_t kMaxAttributes = 64;
  static const PickleNode none;
  const Items fields = state().as(Kind::kDict).items();
  if (fields.size() > 2 * kMaxAttributes) {
    fail(describe(), " has more than ", kMaxAttributes, " attributes");
  }
  for (size_t i = 0; i < fields.size(); i += 2) {
    if (fields[i]->string() == name) return *fields[i + 1];
  }
  return none;
}

std::string PickleNode::describe() const {
  if (is(Kind::kCall)) return concat("an object of class ", quote(callee()));
  if (is(Kind::kGlobal)) return quote(text());
  return std::string(name_pickle_kind(kind_));
}

void PickleNode::refuse(std::string_view expected) const {
  fail("expected ", expected, " in the pickle but found ", describe());
}

void ExpansionBudget::spend(uint64_t bytes) {
  if (bytes > left_) {
    fail_inconclusive("the pickle's shared references expand past the limit of ", kFreeBytes >> 20,
                      " MiB plus ", kBytesPerPickleByte, " times its size");
  }
  left_ -= bytes;
}

void refuse_pickled_class(std::string_view name) {
  fail_inconclusive(
      "the pickle names ", quote(name),
      ", which shardkit does not know; pickles are read as data, and nothing in it was run");
}

}  // namespace shardkit::format
