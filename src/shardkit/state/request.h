#pragma once

#include <optional>
#include <vector>

#include "shardkit/format/value.h"
#include "shardkit/state/local_tensor.h"

namespace shardkit::state {

/// Which keys and tensors come back from a load. In every mode a list has its saved length, and a
/// plain value, None and an empty mapping are replaced by whatever was saved there.
enum class LoadMode : uint8_t {
  kInherit,    ///< As in the container. The root's is kOwnKeys, and an "_extra_state"'s kAsSaved.
  kOwnKeys,    ///< A mapping's own keys, which must have been saved. Tensors are filled in place.
  kSavedKeys,  ///< The keys that were saved. Tensors are filled in place.
  kAsSaved,    ///< The saved keys, and the saved shape of an unsharded tensor of Role::kValue.
  kNothing,    ///< An empty mapping: what other ranks have of a state that rank 0 alone holds.
};

/// A parameter of an optimizer. Saved state of its shape is sharded as it is.
struct ParameterRequest {
  format::Value name;
  LocalTensor tensor;
  bool elementwise = true;  ///< All its state but scalars has its shape, and takes its dtype.
};

/// An optimizer's state comes back as saved. A fresh one has no tensors that show how to shard it.
struct OptimizerRequest {
  std::vector<ParameterRequest> parameters;
  bool flat = false;  ///< The mapping may then hold other entries too, which follow its mode.
};

/// How to load one entry of a state tree, and those entries below it that differ from it.
struct Request {
  LoadMode mode = LoadMode::kInherit;
  std::optional<OptimizerRequest> optimizer;
  format::Dict positions;  ///< In `entries`, by key or position in the container.
  std::vector<Request> entries;

  [[nodiscard]] const Request* find(const format::Value& key) const {
    const format::Value* position = positions.find(key);
    return position != nullptr ? &entries[position->as_int()] : nullptr;
  }
  /// Adds the entry if it is absent.
  Request& operator[](const format::Value& key) {
    if (const format::Value* position = positions.find(key)) return entries[position->as_int()];
    positions.set(key, std::ssize(entries));
    return entries.emplace_back();
  }
};

}  // namespace shardkit::state
