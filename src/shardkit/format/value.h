#pragma once

#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace shardkit::format {

class Value;
using List = std::vector<Value>;

/// The deepest nesting of containers that a checkpoint may hold.
inline constexpr int kMaxDepth = 100;

/// A mapping that keeps the order of insertion and finds a key in constant time. Keys of different
/// kinds differ: 1, 1.0 and true are three keys.
class Dict {
 public:
  struct Entry;

  // Not inline, since clang would instantiate them while Entry is still incomplete.
  Dict();
  Dict(const Dict& other);
  Dict(Dict&& other) noexcept;
  Dict& operator=(const Dict& other);
  Dict& operator=(Dict&& other) noexcept;
  ~Dict();

  [[nodiscard]] size_t size() const;
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] const Entry* begin() const;
  [[nodiscard]] const Entry* end() const;

  /// Null if the key is absent. Pointers and references last until the next insertion or erasure.
  [[nodiscard]] const Value* find(const Value& key) const;
  Value* find(const Value& key) { return const_cast<Value*>(std::as_const(*this).find(key)); }
  /// Throws if the key is absent.
  [[nodiscard]] const Value& at(const Value& key) const;
  /// The value of the entry at a position in the order of insertion.
  Value& value_at(size_t position);

  /// Adds an entry, or replaces the value of the one with this key.
  Value& set(Value key, Value value);
  /// Takes time in proportion to the size. False if the key was absent.
  bool erase(const Value& key);

 private:
  [[nodiscard]] size_t position_of(const Value& key) const;
  void index_entry(size_t position);
  void rebuild_index();

  std::vector<Entry> entries_;
  std::vector<uint32_t> slots_;  ///< Open addressing; position + 1. Small mappings have none.
};

/// A tree of saved state. It is data only, and a copy is deep. Asking for the wrong kind throws.
class Value {
 public:
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kBigInt,  ///< An integer that does not fit in int64_t.
    kFloat,
    kComplex,
    kString,  ///< Any bytes survive, so lone surrogates may be passed as WTF-8.
    kBytes,
    kList,
    kTuple,
    kSet,
    kFrozenSet,
    kDict,
    kTensor,   ///< A position in the list of tensors that goes with the tree.
    kPerRank,  ///< What each rank saved for itself.
    kTagged,   ///< A value whose meaning is known to the front that wrote it.
  };

  // Implicit, so that keys and small trees can be written in place.
  // NOLINTBEGIN(google-explicit-constructor)
  Value() = default;
  template <std::same_as<bool> T>
  Value(T flag) : kind_(Kind::kBool), data_(int64_t{flag}) {}
  template <std::signed_integral T>
  Value(T number) : kind_(Kind::kInt), data_(int64_t{number}) {}
  Value(double number) : kind_(Kind::kFloat), data_(std::complex<double>(number)) {}
  Value(std::complex<double> number) : kind_(Kind::kComplex), data_(number) {}
  Value(std::string text) : kind_(Kind::kString), data_(std::move(text)) {}
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Dict entries);
  // NOLINTEND(google-explicit-constructor)

  /// An unsigned number would turn into a float; cast it, or use `integer_from_hex`.
  template <std::unsigned_integral T>
    requires(!std::same_as<T, bool>)
  Value(T) = delete;

  /// An integer of any size from "1f" or "-1f". It is a kInt if it fits.
  static Value integer_from_hex(std::string_view digits);
  static Value bytes(std::string data) { return {Kind::kBytes, std::move(data)}; }
  static Value list(List items) { return {Kind::kList, std::move(items)}; }
  static Value tuple(List items) { return {Kind::kTuple, std::move(items)}; }
  static Value set(List items) { return {Kind::kSet, std::move(items)}; }
  static Value frozen_set(List items) { return {Kind::kFrozenSet, std::move(items)}; }
  static Value tensor(size_t index) { return {Kind::kTensor, static_cast<int64_t>(index)}; }
  /// What `rank`, the caller's own, puts in its snapshot. Tensors inside it are its alone.
  static Value per_rank(int rank, Value value);
  /// What a checkpoint holds: a mapping from each rank that had the value to what it saved.
  static Value per_rank(Dict by_rank);
  static Value tagged(std::string tag, Value inner);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_sequence() const { return is(Kind::kList) || is(Kind::kTuple); }
  /// A list, tuple, set or frozenset.
  [[nodiscard]] bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kFrozenSet; }

  [[nodiscard]] bool as_bool() const { return get<int64_t>(Kind::kBool) != 0; }
  [[nodiscard]] int64_t as_int() const { return get<int64_t>(Kind::kInt); }
  /// A kBigInt, as `integer_from_hex` takes it.
  [[nodiscard]] const std::string& as_hex() const { return get<std::string>(Kind::kBigInt); }
  [[nodiscard]] double as_float() const { return get<Complex>(Kind::kFloat).real(); }
  [[nodiscard]] std::complex<double> as_complex() const { return get<Complex>(Kind::kComplex); }
  [[nodiscard]] const std::string& as_string() const { return get<std::string>(Kind::kString); }
  [[nodiscard]] const std::string& as_bytes() const { return get<std::string>(Kind::kBytes); }
  [[nodiscard]] const List& items() const { return get<List>(has_items() ? kind_ : Kind::kList); }
  List& items() { return get<List>(has_items() ? kind_ : Kind::kList); }
  [[nodiscard]] const Dict& as_dict() const { return get<Dict>(Kind::kDict); }
  Dict& as_dict() { return get<Dict>(Kind::kDict); }
  [[nodiscard]] size_t tensor_index() const { return get<int64_t>(Kind::kTensor); }
  [[nodiscard]] const Dict& by_rank() const { return get<Dict>(Kind::kPerRank); }
  Dict& by_rank() { return get<Dict>(Kind::kPerRank); }
  [[nodiscard]] const std::string& tag() const { return get<List>(Kind::kTagged)[0].as_string(); }
  [[nodiscard]] const Value& inner() const { return get<List>(Kind::kTagged)[1]; }
  Value& inner() { return get<List>(Kind::kTagged)[1]; }

  /// Kinds must match, floats compare by their bits, and sets and mappings ignore order.
  bool operator==(const Value& other) const;
  [[nodiscard]] uint64_t hash() const;

 private:
  using Complex = std::complex<double>;
  /// A bool and a tensor are held as integers, a float as a complex number, and a tagged value as
  /// the list {tag, inner}.
  using Data = std::variant<int64_t, Complex, std::string, List, Dict>;

  Value(Kind kind, Data data);
  [[noreturn]] void refuse(Kind expected) const;

  template <typename T>
  [[nodiscard]] const T& get(Kind kind) const {
    if (kind_ != kind) refuse(kind);
    return std::get<T>(data_);
  }
  template <typename T>
  T& get(Kind kind) {
    return const_cast<T&>(std::as_const(*this).get<T>(kind));
  }

  Kind kind_ = Kind::kNone;
  Data data_;
};

struct Dict::Entry {
  Value key;
  Value value;
};

/// Python's name for a kind: "int", "dict", "PerRank".
std::string_view kind_name(Value::Kind kind);

/// The value much as Python prints it, cut off after about `max_length` characters.
std::string to_string(const Value& value, size_t max_length = 80);

}  // namespace shardkit::format
