#pragma once

// The pickled values that are raw bytes at heart: bytes and big integers.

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

}  // namespace shardkit::format
