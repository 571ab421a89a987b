// Decodes a pickle's instructions into PickleNodes.

#include <bit>
#include <charconv>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/json.h"
#include "shardkit/format/little_endian.h"
#include "shardkit/format/pickle.h"
#include "shardkit/format/pickle_opcodes.h"

namespace shardkit::format {

/// Python's unpickler, less the part that imports and calls. It does not recurse, and each
/// instruction adds a bounded amount of memory.
class PickleMachine {
 public:
  explicit PickleMachine(Pickle& pickle)
      : pickle_(pickle), in_(pickle.bytes_, "the pickle"), twins_(1 + pickle.bytes_.size() / 256) {}

  const PickleNode* run() {
    size_t instructions = 0;
    for (PickleOp op = next(); op != PickleOp::kStop; op = next()) {
      if (!push_scalar(op) && !build_container(op) && !record_call(op) && !manage_stack(op)) {
        fail("the pickle has the unsupported instruction ", static_cast<int>(op), " at byte ",
             position() - 1, "; expected protocol 2 to 5");
      }
      if (++instructions > kMaxPickleInstructions) {
        fail("the pickle has more than ", kMaxPickleInstructions, " instructions");
      }
    }
    const PickleNode* root = pop();
    if (!stack_.empty() || !marks_.empty()) fail("the pickle stops before its end");
    return root;
  }

  [[nodiscard]] size_t position() const { return pickle_.bytes_.size() - in_.rest().size(); }
  [[nodiscard]] bool ran_out() const { return ran_out_; }

 private:
  using Kind = PickleNode::Kind;
  using Children = PickleNode::Children;
  static constexpr size_t kMaxNameBytes = 256;
  static constexpr size_t kMaxGlobals = 1 << 16;

  bool push_scalar(PickleOp op) {
    using enum PickleOp;
    switch (op) {
      case kNone:
        return push(Kind::kNone, int64_t{0});
      case kNewFalse:
        return push(Kind::kBool, int64_t{0});
      case kNewTrue:
        return push(Kind::kBool, int64_t{1});
      case kBinInt1:
        return push(Kind::kInt, static_cast<int64_t>(number(1)));
      case kBinInt2:
        return push(Kind::kInt, static_cast<int64_t>(number(2)));
      case kBinInt:
        return push_long(bytes(4));
      case kLong1:
        return push_long(counted(1));
      case kLong4:
        return push_long(counted(4));
      case kInt:
        return push_decimal(line());
      case kBinFloat:
        return push(Kind::kFloat, std::bit_cast<double>(__builtin_bswap64(number(8))));
      case kShortBinUnicode:
        return push(Kind::kString, counted(1));
      case kBinUnicode:
        return push(Kind::kString, counted(4));
      case kBinUnicode8:
        return push(Kind::kString, counted(8));
      case kShortBinString:
        return push_python2_string(counted(1));
      case kBinString:
        return push_python2_string(counted(4));
      case kShortBinBytes:
        return push(Kind::kBytes, counted(1));
      case kBinBytes:
        return push(Kind::kBytes, counted(4));
      case kBinBytes8:
        return push(Kind::kBytes, counted(8));
      case kByteArray8:
        return push(Kind::kByteArray, counted(8));
      default:
        return false;
    }
  }

  bool build_container(PickleOp op) {
    using enum PickleOp;
    switch (op) {
      case kEmptyTuple:
        return push(Kind::kTuple, Children());
      case kEmptyList:
        return push(Kind::kList, Children());
      case kEmptyDict:
        return push(Kind::kDict, Children());
      case kEmptySet:
        return push(Kind::kSet, Children());
      case kTuple1:
        return push(Kind::kTuple, take(1));
      case kTuple2:
        return push(Kind::kTuple, take(2));
      case kTuple3:
        return push(Kind::kTuple, take(3));
      case kTuple:
        return push(Kind::kTuple, take_to_mark());
      case kFrozenSet:
        return push(Kind::kFrozenSet, take_to_mark());
      case kAppend:
        return extend(Kind::kList, take(1));
      case kAppends:
        return extend(Kind::kList, take_to_mark());
      case kSetItem:
        return extend(Kind::kDict, take(2));
      case kSetItems:
        return extend(Kind::kDict, take_to_mark());
      case kAddItems:
        return extend(Kind::kSet, take_to_mark());
      default:
        return false;
    }
  }

  bool record_call(PickleOp op) {
    using enum PickleOp;
    switch (op) {
      case kGlobal: {
        const std::string_view module = line();
        return push_global(module, line());
      }
      case kStackGlobal: {
        const Children parts = take(2);
        return push_global(parts[0]->string(), parts[1]->string());
      }
      case kReduce:
      case kNewObj: {
        const Children parts = take(2);
        return push_call(*parts[0], parts[1]->as(Kind::kTuple));
      }
      case kNewObjEx: {
        // No class that we know takes keywords. As one tuple, they pass for no other arguments.
        push(Kind::kTuple, take(2));
        const Children parts = take(2);
        return push_call(*parts[0], *parts[1]);
      }
      case kObj: {
        Children parts = take_to_mark();
        if (parts.empty()) fail("the pickle uses an object that it has not made");
        push(Kind::kTuple, Children(parts.begin() + 1, parts.end()));
        return push_call(*parts[0], *pop());
      }
      case kBuild: {
        const PickleNode* state = pop();
        if (!top().is(Kind::kCall)) top().refuse("an object");
        std::get<Children>(top().content_)[2] = state;
        return true;
      }
      case kBinPersId:
        return push_persistent(*pop());
      default:
        return false;
    }
  }

  bool manage_stack(PickleOp op) {
    using enum PickleOp;
    switch (op) {
      case kProto:
      case kFrame:
        number(op == kProto ? 1 : 8);
        return true;
      case kMark:
        marks_.push_back(stack_.size());
        return true;
      case kPop:
        pop();
        return true;
      case kPopMark:
        take_to_mark();
        return true;
      case kMemoize:
        return remember(memo_.size());
      case kBinPut:
        return remember(number(1));
      case kLongBinPut:
        return remember(number(4));
      case kBinGet:
        return recall(number(1));
      case kLongBinGet:
        return recall(number(4));
      default:
        return false;
    }
  }

  PickleOp next() { return static_cast<PickleOp>(number(1)); }
  std::string_view counted(size_t width) { return bytes(number(width)); }
  uint64_t number(size_t width) { return FieldReader(bytes(width), "").number(width); }

  std::string_view bytes(uint64_t size) {
    ran_out_ = size > in_.rest().size();
    return in_.bytes(size);
  }

  std::string_view line() {
    const std::string_view text = bytes(in_.rest().find('\n'));
    bytes(1);
    return text;
  }

  template <typename Content>
  bool push(Kind kind, Content content) {
    PickleNode node;
    node.kind_ = kind;
    node.content_ = std::move(content);
    PickleNode** twin = slot_for_twin(node);
    if (twin != nullptr && *twin != nullptr && (*twin)->kind_ == kind &&
        (*twin)->content_ == node.content_) {
      stack_.push_back(*twin);
      return true;
    }
    stack_.push_back(&pickle_.nodes_.emplace_back(std::move(node)));
    if (twin != nullptr) *twin = stack_.back();
    return true;
  }

  /// Where a recent equal of an immutable node would be. Most of a large DCP index is the same few
  /// offsets and sizes, so sharing those nodes saves much of its memory.
  PickleNode** slot_for_twin(const PickleNode& node) {
    constexpr uint64_t kMixer = 0x9e3779b97f4a7c15;
    uint64_t hash = kMixer * static_cast<uint64_t>(node.kind());
    if (node.is(Kind::kInt)) {
      hash = (hash + node.integer()) * kMixer;
    } else if (node.is(Kind::kTuple) || node.is_call_of("torch.Size")) {
      for (const PickleNode* child : std::get<Children>(node.content_)) {
        hash = (hash + reinterpret_cast<uintptr_t>(child)) * kMixer;
      }
    } else {
      return nullptr;
    }
    return &twins_[(hash >> 32) % twins_.size()];
  }

  bool push_long(std::string_view field) {
    if (field.size() > 8) return push(Kind::kBigInt, field);
    if (field.empty()) return push(Kind::kInt, int64_t{0});
    const size_t unused = 64 - 8 * field.size();
    const uint64_t bits = FieldReader(field, "").number(field.size());
    return push(Kind::kInt, static_cast<int64_t>(bits << unused) >> unused);
  }

  /// Python 2 writes an integer of 33 to 64 bits so.
  bool push_decimal(std::string_view digits) {
    int64_t value = 0;
    const char* last = digits.data() + digits.size();
    const auto [end, error] = std::from_chars(digits.data(), last, value);
    if (error != std::errc() || end != last) fail("the pickle has a malformed integer");
    return push(Kind::kInt, value);
  }

  /// Python 2 has one type for text and bytes. torch.load takes it for UTF-8.
  bool push_python2_string(std::string_view text) {
    return push(is_utf8(text) ? Kind::kString : Kind::kBytes, text);
  }

  bool push_call(const PickleNode& callee, const PickleNode& arguments) {
    static const PickleNode no_state;
    if (callee.is(Kind::kCall)) {
      // Such as a bound method. Under its maker's own name it could pass for a class that we know.
      push_global(callee.callee().substr(0, kMaxNameBytes / 2), "<result>");
      return push(Kind::kCall, Children{pop(), &arguments, &no_state});
    }
    // Protocols 2 and 3 name a nested class, or a member of an enum, in this way.
    const PickleNode::Items given = arguments.items();
    if (callee.as(Kind::kGlobal).text() == "builtins.getattr" && given.size() == 2 &&
        given[0]->is(Kind::kGlobal) && given[1]->is(Kind::kString)) {
      return push_global(given[0]->text(), given[1]->text());
    }
    return push(Kind::kCall, Children{&callee, &arguments, &no_state});
  }

  bool push_persistent(const PickleNode& id) {
    // torch.save's older format refers to a module's class as ("module", class, file, source).
    if (id.is(Kind::kTuple) && id.items().size() == 4 && id.at(1).is(Kind::kGlobal)) {
      return push(Kind::kGlobal, id.at(1).text());
    }
    pickle_.persistent_ids_.push_back(&id);
    return push(Kind::kPersistent, Children{&id});
  }

  bool push_global(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > kMaxNameBytes || pickle_.globals_.size() == kMaxGlobals) {
      fail("the pickle names more than ", kMaxGlobals, " classes, or one with a name of more than ",
           kMaxNameBytes, " bytes");
    }
    if (module == "__builtin__") module = "builtins";  // Protocol 2 keeps Python 2's spelling.
    return push(Kind::kGlobal,
                std::string_view(pickle_.globals_.emplace_back(concat(module, ".", name))));
  }

  bool extend(Kind kind, const Children& more) {
    PickleNode& target = top();
    if (!target.is(kind) && !target.is(Kind::kCall)) target.refuse("a container to add to");
    if (kind == Kind::kDict && more.size() % 2 != 0) fail("the pickle has a key with no value");
    auto& children = std::get<Children>(target.content_);
    children.insert(children.end(), more.begin(), more.end());
    return true;
  }

  void require(size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) {
      fail("the pickle uses an object that it has not made");
    }
  }

  PickleNode& top() {
    require(1);
    return *stack_.back();
  }

  const PickleNode* pop() {
    const PickleNode* node = &top();
    stack_.pop_back();
    return node;
  }

  Children take(size_t count) {
    require(count);
    Children taken(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return taken;
  }

  Children take_to_mark() {
    if (marks_.empty()) fail("the pickle closes a container that it has not opened");
    Children taken = take(stack_.size() - marks_.back());
    marks_.pop_back();
    return taken;
  }

  bool remember(uint64_t slot) {
    // Writers number their slots in turn, from 0 or 1; a jump would only make us allocate.
    if (slot > memo_.size() + 1) fail("the pickle's memo jumps to slot ", slot);
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = &top();
    return true;
  }

  bool recall(uint64_t slot) {
    if (slot >= memo_.size() || memo_[slot] == nullptr) {
      fail("the pickle refers to memo slot ", slot, ", which it has not filled");
    }
    stack_.push_back(memo_[slot]);
    return true;
  }

  Pickle& pickle_;
  FieldReader in_;
  bool ran_out_ = false;
  std::vector<PickleNode*> stack_;
  std::vector<size_t> marks_;
  std::deque<PickleNode*> memo_;
  std::vector<PickleNode*> twins_;
};

Pickle::Pickle(std::string bytes) : bytes_(std::move(bytes)) {
  decode(/*more_may_follow=*/false);
  if (size_ != bytes_.size()) fail("the pickle stops before its end");
}

std::unique_ptr<Pickle> Pickle::from_front(std::string bytes) {
  std::unique_ptr<Pickle> pickle(new Pickle());
  pickle->bytes_ = std::move(bytes);
  return pickle->decode(/*more_may_follow=*/true) ? std::move(pickle) : nullptr;
}

bool Pickle::decode(bool more_may_follow) {
  if (bytes_.size() > kMaxPickleBytes) {
    fail_inconclusive("the pickle has ", bytes_.size(), " bytes, but the limit is ",
                      kMaxPickleBytes);
  }
  PickleMachine machine(*this);
  try {
    root_ = machine.run();
  } catch (const Error& error) {
    if (more_may_follow && machine.ran_out()) return false;
    if (globals_.empty()) throw;
    fail(error.what(), " (it last named ", quote(globals_.back()), "; nothing in it was run)");
  }
  size_ = machine.position();
  return true;
}

}  // namespace shardkit::format
