#include "shardkit/format/pickle_value.h"

#include "shardkit/base/fail.h"
#include "shardkit/format/pickle_bytes.h"
#include "shardkit/format/pickle_numpy.h"
#include "shardkit/format/unreadable.h"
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
    bool in_key = false;  ///< Or in a set.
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
        return Value::set(members(node, place));
      case Kind::kFrozenSet:
        return Value::frozen_set(members(node, place));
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

 private:
  using Kind = PickleNode::Kind;

  static Value tag(std::string_view name, Value inner) {
    return Value::tagged(std::string(name), std::move(inner));
  }

  Value placeholder(std::string_view kind, std::string_view text) {
    budget_.spend(text.size() + 2 * sizeof(Value));
    return tag(kind, text);
  }

  Value unknown(std::string_view name) { return placeholder(tags::kUnknownClass, name); }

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

  List members(const PickleNode& set, Place place) {
    place.in_key = true;
    return items(set, place);
  }

  void add_entry(Dict& dict, const PickleNode& key_node, const PickleNode& value, Place place) {
    Value key = decode(key_node, {place.depth, place.path_bytes, /*in_key=*/true});
    // Two objects of one class have equal placeholders, and neither entry may replace the other.
    if (dict.find(key) != nullptr && !find_unreadable(key).empty()) {
      key = Value::tuple({std::move(key), std::ssize(dict)});
    }
    place.path_bytes += key.is(Value::Kind::kString) ? key.as_string().size() : sizeof(Value);
    budget_.spend(place.path_bytes);
    dict.set(std::move(key), decode(value, place));
  }

  Dict entries(const PickleNode& node, Place place) {
    descend(place);
    const PickleNode::Items parts = node.items();
    if (parts.size() % 2 != 0) fail("the pickle has a key with no value");
    Dict dict;
    // Python 2 passes an OrderedDict its entries as a list of pairs.
    if (node.is_call_of("collections.OrderedDict") && !node.arguments().items().empty()) {
      for (const PickleNode* pair : node.arguments().at(0).as(Kind::kList).items()) {
        add_entry(dict, pair->at(0), pair->at(1), place);
      }
    }
    for (size_t i = 0; i < parts.size(); i += 2) add_entry(dict, *parts[i], *parts[i + 1], place);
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

  std::optional<Value> tensor(const PickleNode& node, Place place) {
    std::optional<TorchTensor> found;
    try {
      found = decode_torch_tensor(node);
    } catch (const InconclusiveError& error) {
      return placeholder(tags::kUnsupported, error.what());
    }
    if (!found) return std::nullopt;
    if (place.in_key) {
      return placeholder(tags::kUnsupported, "a tensor is a key, or in a set; save it as a value");
    }
    budget_.spend(place.path_bytes + sizeof *found + found->storage.size() +
                  2 * sizeof(int64_t) * found->shape.size());
    tensors_.push_back(std::move(*found));
    return Value::tensor(tensors_.size() - 1);
  }

  Value call(const PickleNode& node, Place place) {
    if (std::optional<Value> value = tensor(node, place)) return std::move(*value);
    if (std::optional<Value> value = decode_numpy(node, budget_)) return std::move(*value);

    const std::string_view name = node.callee();
    const PickleNode& arguments = node.arguments();
    const size_t count = arguments.items().size();
    if ((name == "collections.OrderedDict" || name == "collections.defaultdict") && count <= 1) {
      return entries(node, place);
    }
    if (name == "collections.Counter") {
      return tag(tags::kCounter, entries(arguments.at(0).as(Kind::kDict), place));
    }
    if (name == "collections.deque" && count <= 2) return deque(node, place);
    if (name == "builtins.set") return Value::set(members(arguments.at(0).as(Kind::kList), place));
    if (name == "builtins.frozenset") {
      return Value::frozen_set(members(arguments.at(0).as(Kind::kList), place));
    }
    if (name == "builtins.complex") {
      return std::complex<double>(arguments.at(0).real(), arguments.at(1).real());
    }
    if (name == "builtins.bytes" || name == "_codecs.encode") return bytes(node);
    if (name == "builtins.bytearray" && count <= 1) {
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
    if (name == "copyreg._reconstructor" || name == "copy_reg._reconstructor") {
      if (count > 0 && arguments.at(0).is(Kind::kGlobal)) return unknown(arguments.at(0).text());
    }
    return unknown(name);
  }

  std::vector<TorchTensor>& tensors_;
  ExpansionBudget& budget_;
};

}  // namespace

Value decode_pickled_value(const Pickle& pickle, std::vector<TorchTensor>& tensors,
                           ExpansionBudget& budget) {
  budget.allow_for(pickle);
  return PickleDecoder(tensors, budget).decode(pickle.root(), {});
}

}  // namespace shardkit::format
