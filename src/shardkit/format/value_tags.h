#pragma once

#include <string_view>

/// The tags of the values that have a pickled form, each with what its inner value holds.
namespace shardkit::format::tags {

inline constexpr std::string_view kByteArray = "bytearray";          ///< bytes
inline constexpr std::string_view kBytesIo = "io.BytesIO";           ///< bytes
inline constexpr std::string_view kCounter = "collections.Counter";  ///< dict
inline constexpr std::string_view kDevice = "torch.device";          ///< "cuda:0"
inline constexpr std::string_view kDType = "torch.dtype";            ///< "float32"
inline constexpr std::string_view kSize = "torch.Size";              ///< tuple of ints
/// (the items as a list, `maxlen` as an int or None)
inline constexpr std::string_view kDeque = "collections.deque";
/// (`dtype.str` such as "<f4", the shape as a tuple, the elements as bytes in row-major order)
inline constexpr std::string_view kNumpyArray = "numpy.ndarray";
/// (`dtype.str`, bytes)
inline constexpr std::string_view kNumpyScalar = "numpy.generic";

inline constexpr std::string_view kPickle = "python.pickle";  ///< bytes, of any other object

// These two stand for what a foreign pickle holds and we cannot rebuild: see unreadable.h.
inline constexpr std::string_view kUnknownClass = "unknown class";  ///< "argparse.Namespace"
inline constexpr std::string_view kUnsupported = "unsupported";     ///< Why, as a sentence.

}  // namespace shardkit::format::tags
