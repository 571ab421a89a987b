// Values as people read them, in messages and in the tool.
#include <array>
#include <charconv>
#include <cmath>

#include "shardkit/base/fail.h"
#include "shardkit/format/value.h"

namespace shardkit::format {
namespace {

/// As Python's repr.
std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  const auto notation = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::array<char, 32> buffer{};
  std::string text(buffer.data(),
                   std::to_chars(buffer.begin(), buffer.end(), number, notation).ptr);
  return fixed && text.find('.') == std::string::npos ? text + ".0" : text;
}

/// Stops early, so that the cost depends on the limit and not on the value.
class ValuePrinter {
 public:
  explicit ValuePrinter(size_t limit) : limit_(limit) {}

  void print(const Value& value) {
    using enum Value::Kind;
    if (out_.size() > limit_) return;
    switch (value.kind()) {
      case kList:
        return print_items("[", value.items(), "]");
      case kTuple:
        return print_items("(", value.items(), value.items().size() == 1 ? ",)" : ")");
      case kSet:
        return print_items("set(", value.items(), ")");
      case kFrozenSet:
        return print_items("frozenset(", value.items(), ")");
      case kDict:
        return print_entries("{", value.as_dict(), "}");
      case kPerRank:
        return print_entries("PerRank(", value.by_rank(), ")");
      case kTagged: {
        const std::string tag = quote(value.tag());
        out_.append(tag, 1, tag.size() - 2).append("(");
        print(value.inner());
        out_ += ')';
        return;
      }
      default:
        out_ += leaf_text(value);
    }
  }

  std::string take() {
    if (out_.size() <= limit_) return std::move(out_);
    size_t end = limit_;
    while (end > 0 && (static_cast<unsigned char>(out_[end]) & 0xc0) == 0x80) --end;
    return out_.substr(0, end) + "...";
  }

 private:
  [[nodiscard]] std::string leaf_text(const Value& value) const {
    using enum Value::Kind;
    switch (value.kind()) {
      case kBool:
        return value.as_bool() ? "True" : "False";
      case kInt:
        return std::to_string(value.as_int());
      case kBigInt: {
        std::string digits = value.as_hex();
        return digits.insert(digits.starts_with('-') ? 1 : 0, "0x");
      }
      case kFloat:
        return float_text(value.as_float());
      case kComplex:
        return concat("complex(", float_text(value.as_complex().real()), ", ",
                      float_text(value.as_complex().imag()), ")");
      case kString:
        return quote(std::string_view(value.as_string()).substr(0, limit_));
      case kBytes:
        return concat("<", value.as_bytes().size(), " bytes>");
      case kTensor:
        return "<tensor>";
      default:
        return "None";
    }
  }

  void print_items(std::string_view open, const List& items, std::string_view close) {
    out_ += open;
    for (size_t i = 0; i < items.size() && out_.size() <= limit_; ++i) {
      if (i > 0) out_ += ", ";
      print(items[i]);
    }
    out_ += close;
  }

  void print_entries(std::string_view open, const Dict& entries, std::string_view close) {
    out_ += open;
    for (const Dict::Entry& entry : entries) {
      if (out_.size() > limit_) break;
      if (&entry != entries.begin()) out_ += ", ";
      print(entry.key);
      out_ += ": ";
      print(entry.value);
    }
    out_ += close;
  }

  size_t limit_;
  std::string out_;
};

}  // namespace

std::string_view kind_name(Value::Kind kind) {
  constexpr std::array<std::string_view, 16> kNames{
      "None", "bool",  "int", "big int",   "float", "complex", "str",     "bytes",
      "list", "tuple", "set", "frozenset", "dict",  "tensor",  "PerRank", "tagged value"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string to_string(const Value& value, size_t max_length) {
  ValuePrinter printer(max_length);
  printer.print(value);
  return printer.take();
}

}  // namespace shardkit::format
