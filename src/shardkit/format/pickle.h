#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardkit/layout/geometry.h"

namespace shardkit::format {

inline constexpr uint64_t kMaxPickleBytes = uint64_t{1} << 30;
inline constexpr size_t kMaxPickleInstructions = size_t{1} << 27;

/// One object of a pickle. A call is recorded and never made, so a class is only ever a name.
///
/// Nodes may be shared and may form cycles: whoever walks them must bound the depth and the work.
/// An accessor throws if the node is of another kind.
class PickleNode {
 public:
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kBigInt,  ///< Beyond 64 bits; `text` is little-endian two's complement.
    kFloat,
    kString,
    kBytes,
    kByteArray,
    kTuple,
    kList,
    kDict,  ///< `items` are keys and values in turn.
    kSet,
    kFrozenSet,
    kGlobal,      ///< `text` is "module.name".
    kCall,        ///< See `callee`. `items` are what was appended or assigned to the result.
    kPersistent,  ///< The one item names something outside the pickle.
  };
  using Items = std::span<const PickleNode* const>;

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_call_of(std::string_view name) const {
    return is(Kind::kCall) && callee() == name;
  }

  /// This node, if it is of that kind.
  [[nodiscard]] const PickleNode& as(Kind kind) const;
  [[nodiscard]] const PickleNode& as_call_of(std::string_view name) const;

  [[nodiscard]] bool boolean() const { return std::get<int64_t>(as(Kind::kBool).content_) != 0; }
  [[nodiscard]] int64_t integer() const { return std::get<int64_t>(as(Kind::kInt).content_); }
  [[nodiscard]] double real() const { return std::get<double>(as(Kind::kFloat).content_); }
  [[nodiscard]] std::string_view text() const;
  [[nodiscard]] std::string_view string() const { return as(Kind::kString).text(); }
  [[nodiscard]] Items items() const;
  [[nodiscard]] const PickleNode& at(size_t index) const;

  /// The numbers in a tuple or a torch.Size; no more than a tensor has dimensions.
  [[nodiscard]] layout::Shape shape() const;

  /// Of a call: the function or class as "module.name", the tuple that it is given, and what
  /// `__setstate__` would receive (None if nothing).
  [[nodiscard]] std::string_view callee() const { return call_parts()[0]->text(); }
  [[nodiscard]] const PickleNode& arguments() const { return *call_parts()[1]; }
  [[nodiscard]] const PickleNode& state() const { return *call_parts()[2]; }

  /// Of a call whose state is a dict: the attribute of that name, or None.
  [[nodiscard]] const PickleNode& attribute(std::string_view name) const;

  /// "a list", "an object of class "argparse.Namespace"", for errors.
  [[nodiscard]] std::string describe() const;

 private:
  friend class PickleMachine;
  using Children = std::vector<const PickleNode*>;
  /// A call's children begin with its callee, arguments and state.
  static constexpr size_t kCallParts = 3;

  [[noreturn]] void refuse(std::string_view expected) const;
  [[nodiscard]] Items call_parts() const { return std::get<Children>(as(Kind::kCall).content_); }

  Kind kind_ = Kind::kNone;
  std::variant<int64_t, double, std::string_view, Children> content_;
};

/// A decoded pickle of protocol 2 to 5, from Python 2 or 3. It owns its bytes and its nodes.
class Pickle {
 public:
  explicit Pickle(std::string bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  /// The pickle with which `bytes` begin; null if they end before it does.
  static std::unique_ptr<Pickle> from_front(std::string bytes);

  [[nodiscard]] const PickleNode& root() const { return *root_; }
  [[nodiscard]] size_t size() const { return size_; }

  /// All that it refers to outside itself, wherever in the pickle that is.
  [[nodiscard]] PickleNode::Items persistent_ids() const { return persistent_ids_; }

 private:
  friend class PickleMachine;

  Pickle() = default;
  /// False if the bytes end first, which is an error unless `more_may_follow`.
  bool decode(bool more_may_follow);

  std::string bytes_;
  size_t size_ = 0;
  std::deque<PickleNode> nodes_;
  std::deque<std::string> globals_;
  std::vector<const PickleNode*> persistent_ids_;
  const PickleNode* root_ = nullptr;
};

/// Bounds what is built from pickles. Through its memo, a few bytes can stand for a tree of any
/// size.
class ExpansionBudget {
 public:
  static constexpr uint64_t kFreeBytes = uint64_t{64} << 20;
  static constexpr uint64_t kBytesPerPickleByte = 128;

  void allow_for(const Pickle& pickle) { left_ += kBytesPerPickleByte * pickle.size(); }
  void spend(uint64_t bytes);

 private:
  uint64_t left_ = kFreeBytes;
};

/// Throws the error for a function or class that we have no meaning for.
[[noreturn]] void refuse_pickled_class(std::string_view name);

}  // namespace shardkit::format
