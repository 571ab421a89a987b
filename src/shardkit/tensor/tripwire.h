#pragma once

// A storage can call a function before it next gives out a writable pointer, and then forgets it.
// There is one slot for that, which the watches for edits, gathers and background saves share.

#include <ATen/core/Tensor.h>

#include "shardkit/tensor/stream.h"

namespace shardkit::tensor {

/// torch 2.11 has none.
[[nodiscard]] bool has_tripwires();
/// Returns false if the slot is taken for something else, such as copy-on-write.
bool set_tripwire(const c10::Storage& storage);
/// It stays while any `Reading` lasts.
void clear_tripwire(const c10::Storage& storage);
[[nodiscard]] bool is_tripwire_set(const c10::Storage& storage);

/// While it lives, a stream that is about to write through a tripwire waits for `end`.
class Reading {
 public:
  explicit Reading(Mark end);
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading();

  /// Has the current stream wait for all, as a write does.
  static void wait_for_all();

 private:
  Mark end_;
};

}  // namespace shardkit::tensor
