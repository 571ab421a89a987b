#include "shardkit/state/flatten.h"

#include "shardkit/format/tree.h"
#include "shardkit/state/request.h"
#include "shardkit/state/state_dict.h"

namespace shardkit::state {
namespace {

const Dict& parameter_marks(const Value& nested_request) {
  return nested_request.inner().as_dict().at("state").as_dict();
}

Dict flat_prefixes(const Value& nested_request) {
  Dict prefixes;
  for (const auto& [name, mark] : parameter_marks(nested_request)) {
    prefixes.set(format::child_path("state", name), mark);
    prefixes.set(format::child_path("param_groups", name), {});
  }
  return prefixes;
}

}  // namespace

std::optional<std::string> longest_prefix(const Dict& prefixes, const Value& key) {
  if (!key.is(Value::Kind::kString)) return std::nullopt;
  std::string prefix = key.as_string();
  for (size_t dot = prefix.rfind('.'); dot != std::string::npos; dot = prefix.rfind('.')) {
    prefix.resize(dot);
    if (prefixes.find(prefix) != nullptr) return prefix;
  }
  return std::nullopt;
}

Value flatten_optimizer(const Value& nested) {
  Dict flat;
  for (const auto& [name, state] : nested.as_dict().at("state").as_dict()) {
    const Value& fields = state.is(Value::Kind::kTagged) ? state.inner().items()[2] : state;
    for (const auto& [key, value] : fields.as_dict()) {
      flat.set(format::child_path(format::child_path("state", name), key), value);
    }
  }
  for (const Value& group : nested.as_dict().at("param_groups").items()) {
    for (const Value& name : group.as_dict().at("params").items()) {
      for (const auto& [key, value] : group.as_dict()) {
        if (key == Value("params")) continue;
        flat.set(format::child_path(format::child_path("param_groups", name), key), value);
      }
    }
  }
  return flat;
}

Value flatten_optimizer_request(const Value& nested_request) {
  return request::by_prefix(flat_prefixes(nested_request),
                            flatten_optimizer(nested_request.inner()));
}

Value unflatten_optimizer(const Value& flat, const Value& nested_request) {
  Dict fields = flat_prefixes(nested_request);
  for (size_t i = 0; i < fields.size(); ++i) fields.value_at(i) = Dict();
  for (const auto& [key, value] : flat.as_dict()) {
    if (const std::optional<std::string> prefix = longest_prefix(fields, key)) {
      fields.find(*prefix)->as_dict().set(key.as_string().substr(prefix->size() + 1), value);
    }
  }
  Dict states;
  format::List groups;
  for (const auto& [name, mark] : parameter_marks(nested_request)) {
    states.set(name, fields.at(format::child_path("state", name)));
    Value group = fields.at(format::child_path("param_groups", name));
    if (group.as_dict().empty()) continue;
    group.as_dict().set("params", Value::list({name}));
    groups.push_back(std::move(group));
  }
  Dict nested;
  nested.set("state", std::move(states));
  nested.set("param_groups", Value::list(std::move(groups)));
  return nested;
}

}  // namespace shardkit::state
