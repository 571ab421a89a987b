#include "shardkit/state/optimizer_dict.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"
#include "shardkit/layout/geometry.h"
#include "shardkit/state/dcp_quirks.h"

namespace shardkit::state {
namespace {

using format::Dict;
using format::List;
using format::Value;

std::string quote_name(const Value& name) {
  return quote(format::child_path("", name));
}

/// Each parameter gets a group of its own. The entries of other models are passed over.
Dict unflatten(const Dict& flat, const Dict& names) {
  Dict nested, states, options;
  for (const auto& [key, value] : flat) {
    const std::optional<FlatKey> split = split_flat_key(key, names);
    if (!split) nested.set(key, value);
    if (!split || split->name.empty()) continue;
    Dict& section = split->is_state ? states : options;
    Value* fields = section.find(split->name);
    (fields != nullptr ? *fields : section.set(split->name, Dict()))
        .as_dict()
        .set(split->key, value);
  }
  List groups;
  for (const auto& [name, fields] : options)
    groups.emplace_back(fields).as_dict().set("params", Value::list({name}));
  nested.set("state", std::move(states));
  nested.set("param_groups", Value::list(std::move(groups)));
  return nested;
}

layout::Shape sizes_of(const std::vector<List>& groups) {
  layout::Shape sizes;
  for (const List& group : groups) sizes.push_back(std::ssize(group));
  return sizes;
}

class Assigner {
 public:
  Assigner(const ParameterNames& names, bool strict, const SameOption& same_option)
      : names_(names), strict_(strict), same_option_(same_option) {}

  Assignment run(Dict nested) && {
    for (const Value& group : nested.at("param_groups").items()) add_saved_group(group.as_dict());
    if (Value* states = nested.find("state")) states_ = std::move(states->as_dict());
    if (!index_members()) return std::move(result_);
    for (const List& names : names_.groups) {
      const std::optional<size_t> group = names.empty() ? claim_empty_group() : claim(names);
      result_.options.push_back(group ? Value(options_[*group]) : Value());
    }
    for (const auto& [name, position] : positions_) {
      const bool is_anothers =
          !is_claimed_[members_[position.as_int()].group] && names_.aliases.find(name) != nullptr;
      if (result_.states.find(name) == nullptr && !is_anothers)
        object(name, "was saved, but is not in the optimizer; without strict it is passed over");
    }
    nested.erase("param_groups");
    nested.set("state", states_of_no_parameter());
    result_.rest = std::move(nested);
    return std::move(result_);
  }

 private:
  struct Member {
    const Value* key;
    size_t group;
  };

  void add_saved_group(const Dict& group) {
    keys_.push_back(group.at("params").items());
    is_claimed_.push_back(false);
    Dict& options = options_.emplace_back();
    for (const auto& [key, value] : group) {
      if (!key.is(Value::Kind::kString) || std::ranges::count(kKeptGroupKeys, key.as_string()) == 0)
        options.set(key, value);
    }
  }

  /// Finds the live name of each saved parameter. False, with a problem, if that is impossible.
  bool index_members() {
    auto keys = std::views::join(keys_);
    const bool by_name =
        std::ranges::any_of(keys, [](const Value& key) { return !key.is(Value::Kind::kInt); });
    if (by_name && names_.aliases.empty()) {
      result_.problems.emplace_back("its state was saved by parameter name, so pass the model too");
    } else if (!by_name && keys.begin() != keys.end() &&
               sizes_of(keys_) != sizes_of(names_.groups)) {
      result_.problems.push_back(concat("the saved groups hold ",
                                        layout::to_string(sizes_of(keys_)),
                                        " parameters, by position, and the optimizer's hold ",
                                        layout::to_string(sizes_of(names_.groups))));
    }
    if (!result_.problems.empty()) return false;
    for (size_t group = 0; group < keys_.size(); ++group) {
      for (size_t i = 0; i < keys_[group].size(); ++i) {
        const Value& key = keys_[group][i];
        const Value* name = by_name ? names_.aliases.find(key) : &names_.groups[group][i];
        positions_.set(name != nullptr ? *name : key, std::ssize(members_));
        members_.push_back({&key, group});
      }
    }
    return true;
  }

  void object(const Value& name, std::string_view what) {
    if (strict_) result_.problems.push_back(concat("the parameter ", quote_name(name), " ", what));
  }

  std::optional<size_t> claim_empty_group() {
    for (size_t group = 0; group < keys_.size(); ++group) {
      if (!keys_[group].empty() || is_claimed_[group]) continue;
      is_claimed_[group] = true;
      return group;
    }
    return std::nullopt;
  }

  /// Gives these parameters their states, and returns the saved group of the first.
  std::optional<size_t> claim(const List& names) {
    std::optional<size_t> first;
    for (const Value& name : names) {
      const Value* position = positions_.find(name);
      if (position == nullptr) {
        object(name, "was not in the saved optimizer; without strict it is left as it is");
        continue;
      }
      const auto& [key, group] = members_[position->as_int()];
      is_claimed_[group] = true;
      const Value* state = states_.find(*key);
      if (state == nullptr) state = states_.find(as_dcp_key(*key));
      result_.states.set(name, state != nullptr ? *state : Value());
      if (!first) first = group;
      if (strict_ && group != *first && !have_same_options(options_[group], options_[*first]))
        object(name, "was saved with other options than the rest of its group");
    }
    return first;
  }

  [[nodiscard]] bool have_same_options(const Dict& a, const Dict& b) const {
    return std::ranges::all_of(a, [&](const Dict::Entry& entry) {
      const Value* other = b.find(entry.key);
      if (other == nullptr) return entry.value.is(Value::Kind::kNone);
      return *other == entry.value || (same_option_ && same_option_(entry.value, *other));
    });
  }

  /// Some optimizers keep counters of their own beside the parameters' state.
  [[nodiscard]] Dict states_of_no_parameter() const {
    Dict keys, others;
    for (const Member& member : members_) keys.set(as_dcp_key(*member.key), {});
    for (const auto& [key, state] : states_) {
      if (keys.find(as_dcp_key(key)) == nullptr) others.set(key, state);
    }
    return others;
  }

  const ParameterNames& names_;
  bool strict_;
  const SameOption& same_option_;
  // By saved group.
  std::vector<List> keys_;
  std::vector<Dict> options_;
  std::vector<bool> is_claimed_;

  Dict states_;  ///< By saved key.
  std::vector<Member> members_;
  Dict positions_;  ///< In `members_`, by live name.
  Assignment result_;
};

}  // namespace

ParameterNames name_parameters(const std::vector<ModelParameters>& models,
                               const std::vector<OptimizerParameters>& optimizers) {
  struct Wanted {
    const OptimizerParameters* optimizer;
    Value name;
  };
  std::unordered_map<ParameterId, Wanted> wanted;
  int64_t position = 0;
  for (const OptimizerParameters& optimizer : optimizers) {
    for (const ParameterId id : std::views::join(optimizer))
      wanted[id] = {&optimizer, models.empty() ? Value(position++) : Value()};
  }
  std::unordered_map<std::string_view, ParameterId> owners;
  bool names_clash = false;
  for (const auto& [name, id] : std::views::join(std::views::values(models))) {
    if (wanted.contains(id) && owners.try_emplace(name, id).first->second != id) names_clash = true;
  }

  ParameterNames names;
  for (const auto& [path, parameters] : models) {
    for (const auto& [short_name, id] : parameters) {
      const Value name = names_clash ? format::child_path(path, short_name) : short_name;
      if (const auto found = wanted.find(id); found != wanted.end()) {
        if (found->second.name.is(Value::Kind::kNone)) found->second.name = name;
        names.aliases.set(name, found->second.name);
      } else if (names.aliases.find(name) == nullptr) {
        names.aliases.set(name, name);
      }
    }
  }
  for (const OptimizerParameters& optimizer : optimizers) {
    for (const std::vector<ParameterId>& ids : optimizer) {
      List& group = names.groups.emplace_back();
      for (const ParameterId id : ids) {
        group.push_back(wanted[id].name);
        if (wanted[id].optimizer == &optimizer) continue;
        fail(quote_name(group.back()), " is in two of the optimizers, so its name cannot key both ",
             "states; give each optimizer a state dict of its own");
      }
    }
  }
  return names;
}

Dict flatten(const Dict& nested) {
  Dict flat = nested;
  flat.erase("state");
  flat.erase("param_groups");
  const auto is_string = [](const Dict::Entry& field) {
    return field.key.is(Value::Kind::kString);
  };
  for (const auto& [name, state] : nested.at("state").as_dict()) {
    if (!state.is(Value::Kind::kDict) || !std::ranges::all_of(state.as_dict(), is_string)) {
      fail("get_optimizer_state_dict: the state of ", quote_name(name),
           " is not a mapping with string keys, so it cannot be flattened");
    }
    const std::string prefix = format::child_path("state", name);
    for (const auto& [key, value] : state.as_dict())
      flat.set(format::child_path(prefix, key), value);
  }
  for (const Value& group : nested.at("param_groups").items()) {
    for (const Value& name : group.as_dict().at("params").items()) {
      const std::string prefix = format::child_path("param_groups", name);
      for (const auto& [key, value] : group.as_dict()) {
        if (key != Value("params") && key != Value("param_names"))
          flat.set(format::child_path(prefix, key), value);
      }
    }
  }
  return flat;
}

std::optional<FlatKey> split_flat_key(const Value& key, const Dict& names) {
  if (!key.is(Value::Kind::kString)) return std::nullopt;
  const std::string& text = key.as_string();
  const bool is_state = text.starts_with("state.");
  if (!is_state && !text.starts_with("param_groups.")) return std::nullopt;
  const size_t start = text.find('.') + 1;
  for (size_t dot = text.rfind('.'); dot > start; dot = text.rfind('.', dot - 1)) {
    std::string name = text.substr(start, dot - start);
    if (names.find(name) != nullptr)
      return FlatKey{is_state, std::move(name), text.substr(dot + 1)};
  }
  return FlatKey{is_state};
}

Assignment assign(Dict saved, const ParameterNames& names, bool strict,
                  const SameOption& same_option) {
  if (saved.find("param_groups") == nullptr) saved = unflatten(saved, names.aliases);
  return Assigner(names, strict, same_option).run(std::move(saved));
}

}  // namespace shardkit::state
