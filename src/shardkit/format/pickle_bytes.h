#pragma once

// The pickled values that are raw bytes at heart: bytes, big integers, NumPy arrays and scalars.

#include <optional>
#include <string>
#include <string_view>

#include "shardkit/format/pickle.h"
#include "shardkit/format/value.h"

namespace shardkit::format {

/// Bytes, also in the form that protocol 2 gives them: a call that encodes a string as Latin-1.
std::string decode_pickled_bytes(const PickleNode& node, ExpansionBudget& budget);
/// The UTF-8 of the string for that call.
std::string latin1_to_utf8(std::string_view bytes);

// An integer as little-endian two's complement.
Value decode_big_integer(std::string_view bytes);
std::string encode_big_integer(const Value& integer);

/// The array or scalar that a call builds, tagged. Nothing if it builds something else, or if the
/// elements are objects or records.
std::optional<Value> decode_numpy(const PickleNode& call, ExpansionBudget& budget);
bool is_numpy_global(std::string_view name);

}  // namespace shardkit::format
