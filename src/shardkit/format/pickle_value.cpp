#include "shardkit/format/pickle_value.h"

#include <algorithm>
#include <array>

#include "shardkit/base/fail.h"
#include "shardkit/format/pickle_bytes.h"
#include "shardkit/format/pickle_numpy.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_tags.h"

namespace shardkit::format {
namespace {

class PickleDecoder {
 public:
  PickleDecoder(std::vector<TorchTensor>& tensors, ExpansionBudget& budget)
      : tensors_(tensors), budget_(budget) {}

  /// Where a node lies. Whoever lists the tree will build a path for each entry, so that counts
  /// against the budget too.
  struct Place {
    int depth = 0;
    size_t path_bytes = 0;
  };

  Value decode(const PickleNode& node, Place place) {
    budget_.spend(sizeof(Value));
    switch (node.kind()) {
      case Kind::kNone:
        return {};
      case Kind::kBool:
        return node.boolean();
      case Kind::kInt:
        return node.integer();
      case Kind::kFloat:
        return node.real();
      case Kind::kBigInt:
        return decode_big_integer(text(node));
      case Kind::kString:
        return text(node);
      case Kind::kBytes:
        return bytes(node);
      case Kind::kByteArray:
        return tag(tags::kByteArray, bytes(node));
      case Kind::kTuple:
        return Value::tuple(items(node, place));
      case Kind::kList:
        return Value::list(items(node, place));
      case Kind::kSet:
        return Value::set(items(node, place));
      case Kind::kFrozenSet:
        return Value::frozen_set(items(node, place));
      case Kind::kDict:
        return entries(node, place);
      case Kind::kGlobal:
        return global(node.text());
      case Kind::kCall:
        return call(node, place);
      case Kind::kPersistent:
        break;
    }
    return unknown("torch.storage.TypedStorage");
  }

  [[nodiscard]] bool met_unknown_class() const { return met_unknown_class_; }

 private:
  using Kind = PickleNode::Kind;

  static Value tag(std::string_view name, Value inner) {
    return Value::tagged(std::string(name), std::move(inner));
  }

  Value unknown(std::string_view name) {
    met_unknown_class_ = true;
    budget_.spend(name.size() + 2 * sizeof(Value));
    return tag(tags::kUnknownClass, name);
  }

  std::string_view text(const PickleNode& node) {
    budget_.spend(node.text().size());
    return node.text();
  }

  Value bytes(const PickleNode& node) { return Value::bytes(decode_pickled_bytes(node, budget_)); }

  void descend(Place& place) {
    if (++place.depth > kMaxDepth) {
      fail_inconclusive("the pickle contains itself, or is nested deeper than the limit of ",
                        kMaxDepth);
    }
    budget_.spend(place.path_bytes);
  }

  List items(const PickleNode& node, Place place) {
    descend(place);
    List list;
    for (const PickleNode* item : node.items()) list.push_back(decode(*item, place));
    return list;
  }

  Dict entries(const PickleNode& node, Place place) {
    descend(place);
    const PickleNode::Items parts = node.items();
    if (parts.size() % 2 != 0) fail("the pickle has a key with no value");
    Dict dict;
    for (size_t i = 0; i < parts.size(); i += 2) {
      Value key = decode(*parts[i], place);
      Place below = place;
      below.path_bytes += key.is(Value::Kind::kString) ? key.as_string().size() : sizeof(Value);
      budget_.spend(below.path_bytes);
      dict.set(std::move(key), decode(*parts[i + 1], below));
    }
    return dict;
  }

  /// Python appends the items to an empty deque, and we pass them to its constructor.
  Value deque(const PickleNode& call, Place place) {
    const PickleNode::Items arguments = call.arguments().items();
    List all;
    if (!arguments.empty()) {
      const PickleNode& given = *arguments[0];
      all = items(given.is(Kind::kTuple) ? given : given.as(Kind::kList), place);
    }
    for (Value& item : items(call, place)) all.push_back(std::move(item));
    const bool bounded = arguments.size() > 1 && !arguments[1]->is(Kind::kNone);
    List parts;  // Not from braces, which would copy the items at each level of nesting.
    parts.push_back(Value::list(std::move(all)));
    parts.push_back(bounded ? Value(arguments[1]->integer()) : Value());
    return tag(tags::kDeque, Value::tuple(std::move(parts)));
  }

  Value global(std::string_view name) {
    const std::optional<DType> dtype = dtype_of_global(name);
    return dtype ? tag(tags::kDType, dtype_name(*dtype)) : unknown(name);
  }

  Value call(const PickleNode& node, Place place) {
    if (std::optional<TorchTensor> tensor = decode_torch_tensor(node)) {
      budget_.spend(place.path_bytes + sizeof *tensor + tensor->storage.size() +
                    2 * sizeof(int64_t) * tensor->shape.size());
      tensors_.push_back(std::move(*tensor));
      return Value::tensor(tensors_.size() - 1);
    }
    if (std::optional<Value> value = decode_numpy(node, budget_)) return std::move(*value);

    const std::string_view name = node.callee();
    const PickleNode& arguments = node.arguments();
    const size_t count = arguments.items().size();
    if ((name == "collections.OrderedDict" && count == 0) ||
        (name == "collections.defaultdict" && count <= 1)) {
      return entries(node, place);
    }
    if (name == "collections.Counter") {
      return tag(tags::kCounter, entries(arguments.at(0).as(Kind::kDict), place));
    }
    if (name == "collections.deque" && count <= 2) return deque(node, place);
    if (name == "builtins.set") return Value::set(items(arguments.at(0).as(Kind::kList), place));
    if (name == "builtins.frozenset") {
      return Value::frozen_set(items(arguments.at(0).as(Kind::kList), place));
    }
    if (name == "builtins.complex") {
      return std::complex<double>(arguments.at(0).real(), arguments.at(1).real());
    }
    if (name == "builtins.bytes" || name == "_codecs.encode") return bytes(node);
    if (name == "builtins.bytearray") {
      return tag(tags::kByteArray, count == 0 ? Value::bytes("") : bytes(arguments.at(0)));
    }
    if (name == "_io.BytesIO") return tag(tags::kBytesIo, bytes(node.state().at(0)));
    if (name == "torch.Size") {
      return tag(tags::kSize, Value::tuple(items(arguments.at(0).as(Kind::kTuple), place)));
    }
    if (name == "torch.device") {
      const std::string index = count > 1 ? concat(":", arguments.at(1).integer()) : "";
      return tag(tags::kDevice, concat(text(arguments.at(0).as(Kind::kString)), index));
    }
    // For a subclass of Tensor, the class says more than the function that rebuilds it.
    if (name == "torch._tensor._rebuild_from_type_v2") return unknown(text(arguments.at(1)));
    return unknown(name);
  }

  std::vector<TorchTensor>& tensors_;
  ExpansionBudget& budget_;
  bool met_unknown_class_ = false;
};

void refuse_unknown_below(const Value& node, const std::string& path) {
  const auto visit = [&](const Value& key, const Value& child) {
    if (child.kind() >= Value::Kind::kList) refuse_unknown_below(child, child_path(path, key));
  };
  if (node.has_items()) {
    int64_t position = 0;
    for (const Value& item : node.items()) visit(position++, item);
  } else if (node.is(Value::Kind::kDict)) {
    for (const auto& [key, value] : node.as_dict()) {
      refuse_unknown_below(key, path);
      visit(key, value);
    }
  } else if (node.is(Value::Kind::kTagged) && node.tag() != tags::kUnknownClass) {
    refuse_unknown_below(node.inner(), path);
  } else if (node.is(Value::Kind::kTagged)) {
    if (path.empty()) refuse_pickled_class(node.inner().as_string());
    fail_inconclusive(
        quote(path), " is pickled with ", quote(node.inner().as_string()),
        ", which shardkit does not know; pickles are read as data, and nothing was run. ",
        "`shardkit convert --exclude KEY` makes a copy without it");
  }
}

}  // namespace

Value decode_pickled_value(const Pickle& pickle, std::vector<TorchTensor>& tensors,
                           ExpansionBudget& budget) {
  budget.allow_for(pickle);
  PickleDecoder decoder(tensors, budget);
  Value value = decoder.decode(pickle.root(), {});
  if (!decoder.met_unknown_class()) {
    // The class may be in a part that we pass over, such as a tensor's hooks.
    for (const std::string& name : pickle.globals()) {
      if (!is_value_global(name)) refuse_pickled_class(name);
    }
  }
  return value;
}

bool is_value_global(std::string_view name) {
  constexpr auto kKnown = std::to_array<std::string_view>(
      {"collections.OrderedDict", "collections.defaultdict", "collections.Counter",
       "collections.deque", "builtins.set", "builtins.frozenset", "builtins.complex",
       "builtins.bytes", "builtins.bytearray", "_codecs.encode", "_io.BytesIO", "torch.Size",
       "torch.device",
       // The usual factories of a defaultdict; protocol 2 calls int "long".
       "builtins.dict", "builtins.list", "builtins.int", "builtins.long", "builtins.float"});
  return is_torch_tensor_global(name) || is_numpy_global(name) ||
         std::ranges::find(kKnown, name) != kKnown.end();
}

void refuse_unknown_classes(const Value& tree) {
  refuse_unknown_below(tree, "");
}

}  // namespace shardkit::format
