#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>

#include "shardkit/base/dtype.h"
#include "shardkit/format/pickle_opcodes.h"
#include "shardkit/format/value.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::format {

/// Builds a pickle of protocol 2, from the instructions that `torch.load(weights_only=True)` has.
/// Each call pushes one object, unless it says otherwise.
class PickleWriter {
 public:
  /// Pushes the tensor for a leaf's index.
  using TensorLeaf = std::function<void(size_t index)>;

  /// Whether an object that a save pickled is written as a call that unpickles it, or refused.
  enum class Objects : uint8_t { kRefuse, kEmbed };

  explicit PickleWriter(Objects objects = Objects::kRefuse);

  PickleWriter& op(PickleOp op);
  PickleWriter& global(std::string_view module, std::string_view name);
  PickleWriter& string(std::string_view text);
  PickleWriter& integer(int64_t number);
  PickleWriter& torch_size(const layout::Shape& sizes);

  /// A contiguous tensor that is the whole of the archive's storage number `storage`.
  PickleWriter& tensor(DType dtype, const layout::Shape& shape, size_t storage);

  /// A per-rank value becomes a dict with the keys "rank0", "rank1"... Throws, naming the key, for
  /// a tag that value_tags.h does not have; `path` is the key of `value` itself.
  PickleWriter& value(const Value& value, const TensorLeaf& leaf = {},
                      const std::string& path = "");

  /// Between these two, push the arguments of a call.
  PickleWriter& begin_call(std::string_view module, std::string_view name);
  PickleWriter& end_call();

  /// Between these two, push the name and then the value of each of an object's attributes.
  PickleWriter& begin_object(std::string_view module, std::string_view name);
  PickleWriter& end_object();

  std::string finish();

 private:
  PickleWriter& counted(PickleOp op, size_t width, std::string_view bytes);
  PickleWriter& real(double number);
  PickleWriter& integers(const layout::Shape& numbers);
  PickleWriter& items(const List& items, const TensorLeaf& leaf, const std::string& path);
  PickleWriter& entries(const Value& mapping, const TensorLeaf& leaf, const std::string& path);
  PickleWriter& tagged(const Value& tagged, const TensorLeaf& leaf, const std::string& path);
  PickleWriter& numpy_dtype(std::string_view text);

  Objects objects_;
  std::string out_;
  std::map<std::string, size_t> memo_slots_;
};

}  // namespace shardkit::format
