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
#include "shardkit/layout/geometry.h"
#include "shardkit/state/dcp_quirks.h"
#include "shardkit/state/near_keys.h"
#include "shardkit/state/optimizer_dict.h"
#include "shardkit/store/entries.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::state {
namespace {

using Kind = Value::Kind;
using format::child_path;

/// So many missing keys get a suggestion, each of which takes a look at all that was passed over.
constexpr size_t kHints = 5;

/// Where in the tree the matcher is, and what the request says there.
struct Place {
  std::string path;
  const Request* request = nullptr;
  LoadMode mode = LoadMode::kOwnKeys;
  const ParameterRequest* parameter = nullptr;  ///< Inside an optimizer's state: whose it is.

  [[nodiscard]] bool has_own_mode() const {
    return request != nullptr && request->mode != LoadMode::kInherit;
  }

  [[nodiscard]] Place child(const Value& key) const {
    Place below{child_path(path, key), request ? request->find(key) : nullptr, mode, parameter};
    if (below.path.ends_with("_extra_state")) below.mode = LoadMode::kAsSaved;
    if (below.has_own_mode()) below.mode = below.request->mode;
    return below;
  }

  [[nodiscard]] Place as_saved(const Value& key, const ParameterRequest* owner = nullptr) const {
    return {child_path(path, key), nullptr, LoadMode::kAsSaved, owner};
  }
};

/// The entry of a mapping, or None if it is absent.
const Value& entry_of(const Dict& mapping, const Value& key) {
  static const Value none;
  const Value* found = mapping.find(key);
  return found != nullptr ? *found : none;
}

/// From each parameter's name to its position.
Dict positions_of(const OptimizerRequest& optimizer) {
  Dict positions;
  int64_t position = 0;
  for (const auto& parameter : optimizer.parameters) positions.set(parameter.name, position++);
  return positions;
}

/// Equal for the names of a tied weight, even where a shard is empty.
using MemoryKey = std::tuple<const void*, int64_t, layout::Shape, layout::Shape>;
MemoryKey memory_key(const LocalTensor& tensor) {
  return {tensor.local.storage().unsafeGetStorageImpl(), tensor.local.storage_offset(),
          tensor.shape, tensor.local.strides().vec()};
}

class Matcher {
 public:
  Matcher(const store::Source& source, int rank, int world_size, bool partial)
      : source_(source),
        dcp_(source.format_name()),
        rank_(rank),
        world_size_(world_size),
        partial_(partial) {}

  Match run(const StateDict& wanted) && {
    tensors() = wanted.tensors;
    Place root{.request = &wanted.request};
    if (root.has_own_mode()) root.mode = wanted.request.mode;
    match_.loaded.tree = visit(wanted.tree, &source_.tree(), root);
    report_unreadable(format::find_unreadable(match_.loaded.tree));
    for (const auto& [path, target] : absent_tensors_) {
      // Published weights hold a tied tensor under one of its names.
      if (!filled_.contains(memory_key(tensors()[target]))) report_absent(path);
    }
    if (partial_ || !match_.missing.empty()) note_passed_over(source_.tree(), "");
    for (size_t i = 0; !partial_ && i < match_.missing.size(); ++i) {
      const std::string& path = match_.missing[i];
      report(path, " is not in ", quote(source_.path()),
             i < kHints ? suggest_key(path, match_.missing, match_.passed_over) : "");
    }
    for (const auto& [change, names] : narrowed_) {
      match_.findings.warnings.push_back(concat("precision is lost from ", change, " in ", names));
    }
    return std::move(match_);
  }

 private:
  std::vector<LocalTensor>& tensors() { return match_.loaded.tensors; }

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
    match_.missing.push_back(path);
  }

  /// Each entry of a mapping counts by itself, and a list as a whole.
  void note_passed_over(const Value& saved, const std::string& path) {
    if (saved.is(Kind::kDict)) {
      for (const auto& [key, value] : saved.as_dict())
        note_passed_over(value, child_path(path, key));
    } else if (!was_entered(saved, path)) {
      match_.passed_over.push_back(path);
    }
  }

  [[nodiscard]] bool was_entered(const Value& saved, const std::string& path) const {
    return visited_.contains(path) ||
           std::ranges::any_of(store::branches_of(saved), [&](const store::Branch& branch) {
             return was_entered(*branch.value, child_path(path, branch.key));
           });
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
    } else if (node.is_sequence()) {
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

  Value visit(const Value& wanted, const Value* saved, const Place& place) {
    if (wanted.is(Kind::kDict) && place.mode == LoadMode::kNothing) return Dict();
    if (saved == nullptr) saved = find_by_path(place.path);
    if (wanted.is(Kind::kDict) && place.request != nullptr && place.request->optimizer) {
      const OptimizerRequest& optimizer = *place.request->optimizer;
      const bool found = saved != nullptr && saved->is(Kind::kDict) &&
                         (optimizer.flat || saved->as_dict().find("param_groups") != nullptr);
      if (!found)
        report_absent(optimizer.flat ? place.path : child_path(place.path, "param_groups"));
      if (!found) return wanted;
      return optimizer.flat ? visit_flat(optimizer, wanted.as_dict(), saved->as_dict(), place)
                            : visit_nested(optimizer, wanted.as_dict(), saved->as_dict(), place);
    }
    return saved != nullptr ? visit_present(wanted, *saved, place) : visit_absent(wanted, place);
  }

  Value visit_present(const Value& wanted, const Value& saved, const Place& place) {
    visited_.insert(place.path);
    if (wanted.is(Kind::kPerRank) || (saved.is(Kind::kPerRank) && takes_anything(wanted, place))) {
      return visit_per_rank(wanted, saved, place);
    }
    if (saved.is(Kind::kTagged)) {
      const bool same = wanted.is(Kind::kTagged) && wanted.tag() == saved.tag();
      return Value::tagged(saved.tag(),
                           visit(same ? wanted.inner() : Value(), &saved.inner(), place));
    }
    if (wanted.is(Kind::kTagged) && wanted.inner().is(Kind::kDict) && saved.is(Kind::kDict)) {
      return Value::tagged(wanted.tag(), visit(wanted.inner(), &saved, place));
    }
    if (saved.is(Kind::kTensor) && wanted.is(Kind::kTensor)) {
      return fill(wanted.tensor_index(), saved.tensor_index(), place);
    }
    if (saved.is(Kind::kDict) && wanted.is(Kind::kDict)) {
      return place.mode != LoadMode::kOwnKeys || wanted.as_dict().empty()
                 ? saved_entries(wanted.as_dict(), saved.as_dict(), place)
                 : own_entries(wanted.as_dict(), saved.as_dict(), place);
    }
    if (saved.is_sequence() && wanted.is_sequence())
      return visit_items(wanted.items(), saved, place);
    if (!takes_anything(wanted, place)) return report_kind(wanted, saved, place.path);
    if (saved.is(Kind::kTensor)) return allocate(saved.tensor_index(), place, at::kCPU);
    if (saved.is(Kind::kDict)) return saved_entries({}, saved.as_dict(), place);
    return saved.is_sequence() ? visit_items({}, saved, place) : saved;
  }

  /// Whether the tensor must have been saved, and with its shape.
  static bool is_fixed(const LocalTensor& tensor, const Place& place) {
    return place.mode != LoadMode::kAsSaved || tensor.role != Role::kValue ||
           (tensor.sharded && place.parameter == nullptr);
  }

  /// Whether `wanted` has no fixed tensor.
  bool takes_anything(const Value& wanted, const Place& place) const {
    if (wanted.kind() < Kind::kList) return true;
    bool any_fixed = false;
    format::for_each_tensor(wanted, [&](const std::string& /*path*/, const Value& node) {
      any_fixed = any_fixed || is_fixed(match_.loaded.leaf(node), place);
    });
    return !any_fixed;
  }

  Value visit_absent(const Value& wanted, const Place& place) {
    if (wanted.is(Kind::kTensor)) {
      absent_tensors_.emplace_back(place.path, wanted.tensor_index());
    } else if (dcp_.drops(wanted)) {
      match_.findings.warnings.push_back(concat(quote(place.path), " is not in ",
                                                quote(source_.path()),
                                                ", and is taken to have been empty"));
    } else if (wanted.is(Kind::kDict) && !wanted.as_dict().empty() &&
               (place.mode == LoadMode::kOwnKeys || !takes_anything(wanted, place))) {
      return own_entries(wanted.as_dict(), {}, place);
    } else {
      report_absent(place.path);
    }
    return wanted;
  }

  Dict own_entries(const Dict& wanted, const Dict& saved, const Place& place) {
    Dict entries;
    for (const auto& [key, value] : wanted)
      entries.set(key, visit(value, saved.find(key), place.child(key)));
    return entries;
  }

  Dict saved_entries(const Dict& wanted, const Dict& saved, const Place& place) {
    Dict entries;
    for (const auto& [key, value] : dcp_.entries(wanted, saved))
      entries.set(*key, visit(entry_of(wanted, *key), value, place.child(*key)));
    for (const auto& [key, value] : wanted) {
      if (entries.find(key) == nullptr && (partial_ || !takes_anything(value, place)))
        entries.set(key, visit(value, nullptr, place.child(key)));
    }
    return entries;
  }

  Value visit_items(const format::List& wanted, const Value& saved, const Place& place) {
    const Value none;
    format::List items;
    for (const Value* item : dcp_.items(wanted, saved.items())) {
      const Value& present = items.size() < wanted.size() ? wanted[items.size()] : none;
      const bool is_plain = item->kind() < Kind::kList && present.kind() < Kind::kList;
      items.push_back(is_plain ? *item : visit(present, item, place.child(std::ssize(items))));
    }
    for (int64_t at = std::ssize(items); at < std::ssize(wanted); ++at) {
      if (takes_anything(wanted[at], place)) continue;
      report_absent(child_path(place.path, at));
      items.insert(items.end(), wanted.begin() + std::ssize(items), wanted.begin() + at + 1);
    }
    return saved.is(Kind::kList) ? Value::list(std::move(items)) : Value::tuple(std::move(items));
  }

  Dict visit_nested(const OptimizerRequest& optimizer, const Dict& wanted, const Dict& saved,
                    const Place& place) {
    Dict entries;
    entries.set("state", Dict());
    for (const auto& [key, value] : saved) {
      const Value& present = entry_of(wanted, key);
      entries.set(key, key == Value("state") && value.is(Kind::kDict) && present.is(Kind::kDict)
                           ? visit_states(optimizer, present.as_dict(), value.as_dict(),
                                          place.as_saved(key))
                           : visit(present, &value, place.as_saved(key)));
    }
    return entries;
  }

  /// The saved states are keyed by name, or by position as in `optimizer.state_dict()`.
  Value visit_states(const OptimizerRequest& optimizer, const Dict& wanted, const Dict& saved,
                     const Place& place) {
    Dict positions = positions_of(optimizer), entries;
    for (int64_t at = 0; at < std::ssize(optimizer.parameters); ++at) positions.set(at, at);
    for (const auto& [key, state] : dcp_.entries(positions, saved)) {
      const Value* position = positions.find(*key);
      const ParameterRequest* owner =
          position ? &optimizer.parameters[position->as_int()] : nullptr;
      entries.set(*key, visit(entry_of(wanted, owner ? owner->name : *key), state,
                              place.as_saved(*key, owner)));
    }
    return entries;
  }

  /// The entries of other parameters are passed over, since they may be another rank's.
  Dict visit_flat(const OptimizerRequest& optimizer, const Dict& wanted, const Dict& saved,
                  const Place& place) {
    const Dict positions = positions_of(optimizer);
    std::vector<bool> has_options(optimizer.parameters.size());
    Dict entries, saved_rest, wanted_rest;
    for (const auto& [key, value] : saved) {
      const std::optional<FlatKey> split = split_flat_key(key, positions);
      if (split && !split->name.empty()) {
        const int64_t at = positions.at(split->name).as_int();
        if (!split->is_state) has_options[at] = true;
        const ParameterRequest* owner = split->is_state ? &optimizer.parameters[at] : nullptr;
        entries.set(key, visit(entry_of(wanted, key), &value, place.as_saved(key, owner)));
      } else if (!split || wanted.find(key) != nullptr) {
        saved_rest.set(key, value);
      }
    }
    for (const auto& [name, at] : positions) {
      if (!has_options[at.as_int()])
        report_absent(child_path(child_path(place.path, "param_groups"), name) + ".*");
    }
    for (const auto& [key, value] : wanted) {
      const std::optional<FlatKey> split = split_flat_key(key, positions);
      if (!split || split->name.empty())
        wanted_rest.set(key, value);
      else if (partial_ && !has_options[positions.at(split->name).as_int()])
        entries.set(key, value);
    }
    for (const auto& [key, value] : place.mode == LoadMode::kOwnKeys
                                        ? own_entries(wanted_rest, saved_rest, place)
                                        : saved_entries(wanted_rest, saved_rest, place)) {
      entries.set(key, value);
    }
    return entries;
  }

  Value visit_per_rank(const Value& wanted, const Value& saved, Place place) {
    if (!place.has_own_mode()) place.mode = LoadMode::kAsSaved;
    const Value& present = wanted.is(Kind::kPerRank) ? wanted.by_rank().begin()->value : wanted;
    if (!saved.is(Kind::kPerRank)) return Value::per_rank(rank_, visit(present, &saved, place));
    const int64_t savers =
        source_.world_size() > 0 ? source_.world_size() : std::ssize(saved.by_rank());
    if (savers != world_size_) {
      match_.findings.warnings.push_back(
          concat(quote(place.path), " was saved for each of ", savers, " ranks and is loaded on ",
                 world_size_, ": ",
                 savers > world_size_ ? "the values of the ranks that are gone are not loaded"
                                      : "the new ranks keep the values that they have"));
    }
    if (const Value* own = saved.by_rank().find(rank_)) {
      return Value::per_rank(rank_, visit(present, own, place));
    }
    if (wanted.is(Kind::kPerRank) && savers == world_size_) {
      report(place.path, " has no value for rank ", rank_, " in ", quote(source_.path()));
    }
    return Value::per_rank(Dict());
  }

  /// Returns the target's node.
  Value plan(const Fill& fill, const std::string& path) {
    const at::ScalarType from = tensor::to_scalar_type(source_.tensors()[fill.stored].dtype);
    const at::ScalarType to = tensors()[fill.target].local.scalar_type();
    if (tensor::narrows(from, to)) {
      std::string& names =
          narrowed_[concat(tensor::type_name(from), " to ", tensor::type_name(to))];
      names.append(names.empty() ? "" : ", ").append(quote(path));
    }
    match_.fills.push_back(fill);
    return Value::tensor(fill.target);
  }

  Value report_shape(const std::string& path, size_t stored, const layout::Shape& shape) {
    report(path, " is ", layout::to_string(source_.tensors()[stored].shape), " in ",
           quote(source_.path()), " but ", layout::to_string(shape), " here");
    return {};
  }

  Value allocate_like(size_t stored, const LocalTensor& pattern, at::ScalarType dtype,
                      const Place& place) {
    const at::Device device = pattern.local.is_meta() ? at::kCPU : pattern.local.device();
    const at::Tensor local = at::empty_like(pattern.local, at::dtype(dtype).device(device));
    return plan({stored, match_.loaded.add(pattern.with(local)).tensor_index(), true}, place.path);
  }

  Value allocate(size_t stored, const Place& place, at::Device device) {
    const store::TensorInfo& info = source_.tensors()[stored];
    at::ScalarType dtype = tensor::to_scalar_type(info.dtype);
    if (place.parameter != nullptr && !info.shape.empty()) {
      const auto& [name, parameter, elementwise] = *place.parameter;
      if (elementwise) dtype = parameter.local.scalar_type();
      if (info.shape == parameter.shape) return allocate_like(stored, parameter, dtype, place);
      if (elementwise) return report_shape(place.path, stored, parameter.shape);
    }
    if (!info.shape.empty()) source_.require_sure_shapes();
    if (device.is_meta()) device = at::kCPU;
    const Value node = match_.loaded.add(
        LocalTensor::full(at::empty(info.shape, at::dtype(dtype).device(device))));
    return plan({stored, node.tensor_index(), true}, place.path);
  }

  Value fill(size_t position, size_t stored, const Place& place) {
    const store::TensorInfo& info = source_.tensors()[stored];
    const LocalTensor& target = tensors()[position];
    const at::ScalarType dtype = target.local.scalar_type();
    const bool writable =
        !target.local.is_meta() && at::has_internal_overlap(target.local) != at::MemOverlap::Yes;
    if (!is_fixed(target, place)) {
      const bool fits = target.shape == info.shape && tensor::to_dtype(dtype) == info.dtype &&
                        writable && !filled_.contains(memory_key(target));
      if (!fits) return allocate(stored, place, target.local.device());
    }
    filled_.insert(memory_key(target));
    if (target.shape != info.shape) return report_shape(place.path, stored, target.shape);
    if (!writable) return allocate_like(stored, target, dtype, place);
    return plan({stored, position}, place.path);
  }

  const store::Source& source_;
  DcpQuirks dcp_;
  int rank_;
  int world_size_;
  bool partial_;
  Match match_;
  std::unordered_map<std::string, const Value*> by_path_;
  std::unordered_set<std::string> visited_;
  std::set<MemoryKey> filled_;
  std::optional<std::vector<format::Unreadable>> unreadable_;
  std::vector<std::pair<std::string, size_t>> absent_tensors_;
  std::map<std::string, std::string> narrowed_;
};

}  // namespace

Match match(const StateDict& wanted, const store::Source& source, int rank, int world_size,
            bool partial) {
  return Matcher(source, rank, world_size, partial).run(wanted);
}

}  // namespace shardkit::state
