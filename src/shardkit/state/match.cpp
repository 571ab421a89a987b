#include "shardkit/state/match.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "shardkit/format/tree.h"
#include "shardkit/format/unreadable.h"
#include "shardkit/state/flatten.h"
#include "shardkit/state/request.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::state {
namespace {

using Kind = Value::Kind;
using format::child_path;

/// What the marks above a node say.
struct Rules {
  bool as_saved = false;
  std::optional<size_t> parameter;
  bool elementwise = false;
};

bool is_sequence(const Value& value) {
  return value.is(Kind::kList) || value.is(Kind::kTuple);
}

bool has_tag(const Value& value, std::string_view tag) {
  return value.is(Kind::kTagged) && value.tag() == tag;
}

Rules rules_of_parameter(const Value& mark) {
  const format::List& fields = mark.inner().items();
  return {true, fields[0].tensor_index(), fields[1].as_bool()};
}

/// DCP stores the leaves of a tree, so mappings with nothing in them, and lists of such, vanish.
bool vanishes_in_dcp(const Value& value) {
  if (value.is(Kind::kList))
    return !value.items().empty() && std::ranges::all_of(value.items(), vanishes_in_dcp);
  return value.is(Kind::kDict) &&
         std::ranges::all_of(value.as_dict(), vanishes_in_dcp, &Dict::Entry::value);
}

bool belongs_to_a_parameter(const Value& flat_key) {
  return flat_key.is(Kind::kString) && (flat_key.as_string().starts_with("state.") ||
                                        flat_key.as_string().starts_with("param_groups."));
}

/// The marks of an optimizer's parameters, under the keys that `optimizer.state_dict()` has.
Dict by_position(const Dict& marks) {
  Dict numbered;
  for (const Dict::Entry& entry : marks) numbered.set(std::ssize(numbered), entry.value);
  return numbered;
}

bool is_keyed_by_position(const Value& states) {
  return states.is(Kind::kDict) && !states.as_dict().empty() &&
         states.as_dict().begin()->key.is(Kind::kInt);
}

/// Equal for the names of a tied weight, even where a shard is empty.
using MemoryKey = std::tuple<const void*, int64_t, layout::Shape>;
MemoryKey memory_key(const Leaf& leaf) {
  return {leaf.local.storage().unsafeGetStorageImpl(), leaf.local.storage_offset(), leaf.shape};
}

class Matcher {
 public:
  Matcher(const StateDict& wanted, const store::Source& source, int rank, int world_size)
      : source_(source),
        from_dcp_(source.format_name() == "dcp"),
        rank_(rank),
        world_size_(world_size) {
    match_.loaded.tensors = wanted.tensors;
  }

  Match run(const Value& request) && {
    match_.loaded.tree = visit(request, &source_.tree(), "", {});
    report_unreadable(format::find_unreadable(match_.loaded.tree));
    for (const auto& [path, leaf] : absent_tensors_) {
      // Published weights hold a tied tensor under one of its names.
      if (!filled_.contains(memory_key(tensors()[leaf]))) report_absent(path);
    }
    for (const auto& [change, names] : narrowed_) {
      match_.findings.warnings.push_back(concat("precision is lost from ", change, " in ", names));
    }
    return std::move(match_);
  }

 private:
  std::vector<Leaf>& tensors() { return match_.loaded.tensors; }

  template <typename... Parts>
  void report(const std::string& path, const Parts&... parts) {
    match_.findings.problems.push_back(concat(quote(path), parts...));
  }

  void report_unreadable(const std::vector<format::Unreadable>& found) {
    for (const format::Unreadable& entry : found) {
      match_.findings.problems.push_back(
          concat(quote(source_.path()), ": ", entry.reason,
                 "; pickles are read as data and never run, so ask only for other keys"));
    }
  }

  void report_absent(const std::string& path) {
    // What is asked for may lie inside an object that cannot be read.
    if (!unreadable_) unreadable_ = format::find_unreadable(source_.tree());
    for (const format::Unreadable& entry : *unreadable_) {
      if (path.starts_with(entry.path + ".")) report_unreadable({entry});
    }
    report(path, " is not in ", quote(source_.path()));
  }

  Value report_kind(const Value& wanted, const Value& saved, const std::string& path) {
    report(path, " is a ", format::kind_name(saved.kind()), " in ", quote(source_.path()),
           " but a ", format::kind_name(wanted.kind()), " here",
           saved.is(Kind::kPerRank) ? "; wrap it in PerRank" : "");
    return wanted;
  }

  void index_paths(const Value& node, const std::string& path) {
    by_path_.try_emplace(path, &node);
    if (node.is(Kind::kDict)) {
      for (const auto& [key, value] : node.as_dict()) index_paths(value, child_path(path, key));
    } else if (is_sequence(node)) {
      int64_t position = 0;
      for (const Value& item : node.items()) index_paths(item, child_path(path, position++));
    }
  }

  /// Other formats know an entry by its dotted path, however it was nested.
  const Value* find_by_path(const std::string& path) {
    if (by_path_.empty()) index_paths(source_.tree(), "");
    const auto found = by_path_.find(path);
    return found == by_path_.end() ? nullptr : found->second;
  }

  Value visit(const Value& wanted, const Value* saved, const std::string& path, Rules rules) {
    if (has_tag(wanted, request::kNothing)) return Dict();
    if (saved == nullptr) saved = find_by_path(path);
    if (has_tag(wanted, request::kAsSaved)) {
      rules.as_saved = true;
      return visit(wanted.inner(), saved, path, rules);
    }
    if (has_tag(wanted, request::kExact)) return visit(wanted.inner(), saved, path, {});
    if (has_tag(wanted, request::kOptimizer))
      return visit_optimizer(wanted.inner().as_dict(), saved, path);
    if (has_tag(wanted, request::kOfParameter)) {
      return visit(wanted.inner().items()[2], saved, path, rules_of_parameter(wanted));
    }
    if (has_tag(wanted, request::kByPrefix)) return visit_flat(wanted.inner(), saved, path, rules);
    if (saved == nullptr) return visit_absent(wanted, path, rules);
    if (wanted.is(Kind::kPerRank) || (saved->is(Kind::kPerRank) && takes_anything(wanted, rules))) {
      return visit_per_rank(wanted, *saved, path, rules);
    }
    if (saved->is(Kind::kTagged)) {
      const bool same = has_tag(wanted, saved->tag());
      return Value::tagged(saved->tag(),
                           visit(same ? wanted.inner() : Value(), &saved->inner(), path, rules));
    }
    if (wanted.is(Kind::kTagged) && wanted.inner().is(Kind::kDict) && saved->is(Kind::kDict)) {
      return Value::tagged(wanted.tag(), visit(wanted.inner(), saved, path, rules));
    }
    if (saved->is(Kind::kTensor) && wanted.is(Kind::kTensor)) {
      return fill(wanted.tensor_index(), saved->tensor_index(), path, rules);
    }
    if (saved->is(Kind::kDict) && wanted.is(Kind::kDict)) {
      const bool open = rules.as_saved || wanted.as_dict().empty();
      return open ? saved_entries(wanted.as_dict(), saved->as_dict(), path, rules)
                  : wanted_entries(wanted.as_dict(), &saved->as_dict(), path, rules);
    }
    if (is_sequence(*saved) && is_sequence(wanted)) {
      return visit_items(wanted.items(), *saved, path, rules);
    }
    if (!takes_anything(wanted, rules)) return report_kind(wanted, *saved, path);
    if (saved->is(Kind::kTensor)) return allocate(saved->tensor_index(), path, rules, at::kCPU);
    if (saved->is(Kind::kDict)) return saved_entries({}, saved->as_dict(), path, rules);
    return is_sequence(*saved) ? visit_items({}, *saved, path, rules) : *saved;
  }

  bool is_fixed(const Leaf& leaf, const Rules& rules) const {
    return !rules.as_saved || leaf.role != Role::kValue || (leaf.sharded && !rules.parameter);
  }

  /// Whether `wanted` has no tensor that must be filled where it is.
  bool takes_anything(const Value& wanted, const Rules& rules) {
    if (wanted.kind() < Kind::kList || has_tag(wanted, request::kOfParameter)) return true;
    bool any_fixed = false;
    format::for_each_tensor(wanted, [&](const std::string& /*path*/, const Value& leaf) {
      any_fixed = any_fixed || is_fixed(tensors()[leaf.tensor_index()], rules);
    });
    return !any_fixed;
  }

  Value visit_absent(const Value& wanted, const std::string& path, const Rules& rules) {
    if (wanted.is(Kind::kTensor)) {
      absent_tensors_.emplace_back(path, wanted.tensor_index());
    } else if (from_dcp_ && vanishes_in_dcp(wanted)) {
      match_.findings.warnings.push_back(concat(quote(path), " is not in ", quote(source_.path()),
                                                ", and is taken to have been empty"));
    } else if (wanted.is(Kind::kDict) && !wanted.as_dict().empty() &&
               !(rules.as_saved && takes_anything(wanted, rules))) {
      return wanted_entries(wanted.as_dict(), nullptr, path, rules);
    } else {
      report_absent(path);
    }
    return wanted;
  }

  Value wanted_entries(const Dict& wanted, const Dict* saved, const std::string& path,
                       const Rules& rules) {
    Dict entries;
    for (const auto& [key, value] : wanted) {
      entries.set(key,
                  visit(value, saved ? saved->find(key) : nullptr, child_path(path, key), rules));
    }
    return entries;
  }

  Value saved_entries(const Dict& wanted, const Dict& saved, const std::string& path,
                      const Rules& rules) {
    // DCP turns keys into strings and drops empty mappings; the request can put both right.
    Dict original_keys;
    for (const auto& [key, value] : wanted) {
      if (from_dcp_ && !key.is(Kind::kString)) original_keys.set(child_path("", key), key);
    }
    Dict entries;
    for (const auto& [saved_key, value] : saved) {
      const Value* original = original_keys.find(saved_key);
      const Value& key = original ? *original : saved_key;
      const Value* fresh = wanted.find(key);
      entries.set(key, visit(fresh ? *fresh : nothing_, &value, child_path(path, key), rules));
    }
    for (const auto& [key, value] : wanted) {
      if (entries.find(key) != nullptr) continue;
      if (from_dcp_ && vanishes_in_dcp(value)) {
        entries.set(key, value);
      } else if (!takes_anything(value, rules)) {
        entries.set(key, visit(value, nullptr, child_path(path, key), rules));
      }
    }
    return entries;
  }

  Value visit_optimizer(const Dict& wanted, const Value* saved, const std::string& path) {
    const bool is_mapping = saved != nullptr && saved->is(Kind::kDict);
    const Value* groups = is_mapping ? saved->as_dict().find("param_groups") : nullptr;
    if (groups == nullptr) {
      report_absent(child_path(path, "param_groups"));
      return {};
    }
    Dict entries;
    entries.set("state", Dict());
    for (const auto& [key, value] : saved->as_dict()) {
      const Value* fresh = wanted.find(key);
      Value numbered;
      if (fresh != nullptr && key == Value("state") && is_keyed_by_position(value)) {
        numbered = by_position(fresh->as_dict());
        fresh = &numbered;
      }
      entries.set(
          key, visit(fresh ? *fresh : nothing_, &value, child_path(path, key), {.as_saved = true}));
    }
    return entries;
  }

  Value visit_items(const format::List& wanted, const Value& saved, const std::string& path,
                    const Rules& rules) {
    format::List items;
    for (const Value& item : saved.items()) {
      const int64_t at = std::ssize(items);
      if (from_dcp_ && item.is(Kind::kNone) && at < std::ssize(wanted) &&
          vanishes_in_dcp(wanted[at])) {
        items.push_back(wanted[at]);
      } else if (item.kind() < Kind::kList &&
                 (at >= std::ssize(wanted) || wanted[at].kind() < Kind::kList)) {
        items.push_back(item);
      } else {
        items.push_back(visit(at < std::ssize(wanted) ? wanted[at] : nothing_, &item,
                              child_path(path, at), rules));
      }
    }
    for (int64_t at = std::ssize(items); at < std::ssize(wanted); ++at) {
      if (!takes_anything(wanted[at], rules)) report_absent(child_path(path, at));
      if (from_dcp_ && at == std::ssize(items) && vanishes_in_dcp(wanted[at]))
        items.push_back(wanted[at]);
    }
    return saved.is(Kind::kList) ? Value::list(std::move(items)) : Value::tuple(std::move(items));
  }

  Value visit_flat(const Value& fields, const Value* saved, const std::string& path,
                   const Rules& rules) {
    const Dict& prefixes = fields.items()[0].as_dict();
    const Dict& fresh = fields.items()[1].as_dict();
    if (saved == nullptr || !saved->is(Kind::kDict)) {
      report_absent(path);
      return fresh;
    }
    Dict entries;
    std::unordered_set<std::string> seen;
    Dict saved_rest;
    for (const auto& [key, value] : saved->as_dict()) {
      const std::optional<std::string> prefix = longest_prefix(prefixes, key);
      if (!prefix) {
        if (!belongs_to_a_parameter(key) || fresh.find(key) != nullptr) saved_rest.set(key, value);
        continue;
      }
      seen.insert(*prefix);
      const Value& mark = prefixes.at(*prefix);
      const Rules below = mark.is(Kind::kNone) ? Rules{.as_saved = true} : rules_of_parameter(mark);
      const Value* present = fresh.find(key);
      entries.set(key, visit(present ? *present : nothing_, &value, child_path(path, key), below));
    }
    for (const auto& [key, mark] : prefixes) {
      if (mark.is(Kind::kNone) && !seen.contains(key.as_string()))
        report_absent(child_path(path, key) + ".*");
    }
    Dict fresh_rest;
    for (const auto& [key, value] : fresh) {
      if (!longest_prefix(prefixes, key)) fresh_rest.set(key, value);
    }
    const Value rest = rules.as_saved ? saved_entries(fresh_rest, saved_rest, path, rules)
                                      : wanted_entries(fresh_rest, &saved_rest, path, rules);
    for (const auto& [key, value] : rest.as_dict()) entries.set(key, value);
    return entries;
  }

  Value visit_per_rank(const Value& wanted, const Value& saved, const std::string& path,
                       Rules rules) {
    rules.as_saved = true;
    const Value& fresh = wanted.is(Kind::kPerRank) ? wanted.by_rank().begin()->value : wanted;
    if (!saved.is(Kind::kPerRank)) return Value::per_rank(rank_, visit(fresh, &saved, path, rules));
    const int64_t savers =
        source_.world_size() > 0 ? source_.world_size() : std::ssize(saved.by_rank());
    if (savers != world_size_) {
      match_.findings.warnings.push_back(
          concat(quote(path), " was saved for each of ", savers, " ranks and is loaded on ",
                 world_size_, ": ",
                 savers > world_size_ ? "the values of the ranks that are gone are not loaded"
                                      : "the new ranks keep the values that they have"));
    }
    if (const Value* own = saved.by_rank().find(rank_)) {
      return Value::per_rank(rank_, visit(fresh, own, path, rules));
    }
    if (wanted.is(Kind::kPerRank) && savers == world_size_) {
      report(path, " has no value for rank ", rank_, " in ", quote(source_.path()));
    }
    return Value::per_rank(Dict());
  }

  void plan(Fill fill, const std::string& path) {
    const at::ScalarType from = tensor::to_scalar_type(source_.tensors()[fill.stored].dtype);
    const at::ScalarType to = tensors()[fill.leaf].local.scalar_type();
    if (tensor::narrows(from, to)) {
      std::string& names =
          narrowed_[concat(tensor::type_name(from), " to ", tensor::type_name(to))];
      names.append(names.empty() ? "" : ", ").append(quote(path));
    }
    match_.fills.push_back(fill);
  }

  void report_shape(const std::string& path, size_t stored, const layout::Shape& shape) {
    report(path, " is ", layout::to_string(source_.tensors()[stored].shape), " in ",
           quote(source_.path()), " but ", layout::to_string(shape), " here");
  }

  Value allocate_like(size_t like, size_t stored, at::ScalarType dtype, const std::string& path) {
    const at::Tensor& pattern = tensors()[like].local;
    const at::Device device = pattern.is_meta() ? at::Device(at::kCPU) : pattern.device();
    const Value node = match_.loaded.add(
        cut_as(tensors()[like], at::empty_like(pattern, at::dtype(dtype).device(device))));
    plan({stored, node.tensor_index(), true, like}, path);
    return node;
  }

  Value allocate(size_t stored, const std::string& path, const Rules& rules, at::Device device) {
    const store::TensorInfo& info = source_.tensors()[stored];
    const at::ScalarType dtype = tensor::to_scalar_type(info.dtype);
    if (rules.parameter && !info.shape.empty()) {
      const Leaf& parameter = tensors()[*rules.parameter];
      if (info.shape == parameter.shape) {
        return allocate_like(*rules.parameter, stored,
                             rules.elementwise ? parameter.local.scalar_type() : dtype, path);
      }
      if (rules.elementwise) {
        report_shape(path, stored, parameter.shape);
        return {};
      }
    }
    if (!info.shape.empty()) source_.require_sure_shapes();
    if (device.is_meta()) device = at::kCPU;
    const Value node =
        match_.loaded.add(Leaf::whole(at::empty(info.shape, at::dtype(dtype).device(device))));
    plan({stored, node.tensor_index(), true}, path);
    return node;
  }

  Value fill(size_t leaf, size_t stored, const std::string& path, const Rules& rules) {
    const store::TensorInfo& info = source_.tensors()[stored];
    const Leaf& target = tensors()[leaf];
    const bool same_shape = target.shape == info.shape;
    const bool writable =
        !target.local.is_meta() && at::has_internal_overlap(target.local) != at::MemOverlap::Yes;
    if (!is_fixed(target, rules)) {
      const bool same_dtype = tensor::to_dtype(target.local.scalar_type()) == info.dtype;
      const bool fits =
          same_shape && same_dtype && writable && !filled_.contains(memory_key(target));
      if (!fits) return allocate(stored, path, rules, target.local.device());
    } else if (!same_shape) {
      report_shape(path, stored, target.shape);
      filled_.insert(memory_key(target));
      return Value::tensor(leaf);
    } else if (!writable) {
      filled_.insert(memory_key(target));
      return allocate_like(leaf, stored, target.local.scalar_type(), path);
    }
    filled_.insert(memory_key(target));
    plan({stored, leaf}, path);
    return Value::tensor(leaf);
  }

  const store::Source& source_;
  bool from_dcp_;
  int rank_;
  int world_size_;
  const Value nothing_;
  Match match_;
  std::unordered_map<std::string, const Value*> by_path_;
  std::set<MemoryKey> filled_;
  std::optional<std::vector<format::Unreadable>> unreadable_;
  std::vector<std::pair<std::string, size_t>> absent_tensors_;
  std::map<std::string, std::string> narrowed_;
};

}  // namespace

Match match(const StateDict& wanted, const store::Source& source, int rank, int world_size) {
  const Value& request = wanted.request.is(Kind::kNone) ? wanted.tree : wanted.request;
  return Matcher(wanted, source, rank, world_size).run(request);
}

}  // namespace shardkit::state
