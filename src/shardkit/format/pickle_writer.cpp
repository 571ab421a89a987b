#include "shardkit/format/pickle_writer.h"

#include <bit>
#include <utility>

#include "shardkit/base/checked.h"
#include "shardkit/format/little_endian.h"
#include "shardkit/format/pickle.h"
#include "shardkit/format/pickle_bytes.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_tags.h"

namespace shardkit::format {

PickleWriter::PickleWriter(Objects objects) : objects_(objects) {
  op(PickleOp::kProto).out_ += '\2';
}

PickleWriter& PickleWriter::op(PickleOp op) {
  out_ += static_cast<char>(op);
  return *this;
}

PickleWriter& PickleWriter::global(std::string_view module, std::string_view name) {
  const auto [entry, is_new] =
      memo_slots_.try_emplace(concat(module, "\n", name, "\n"), memo_slots_.size());
  if (is_new) op(PickleOp::kGlobal).out_ += entry->first;
  append_field(op(is_new ? PickleOp::kLongBinPut : PickleOp::kLongBinGet).out_, entry->second, 4);
  return *this;
}

PickleWriter& PickleWriter::string(std::string_view text) {
  return counted(PickleOp::kBinUnicode, 4, text);
}

PickleWriter& PickleWriter::integer(int64_t number) {
  if (std::in_range<uint8_t>(number)) {
    append_field(op(PickleOp::kBinInt1).out_, number, 1);
  } else if (std::in_range<int32_t>(number)) {
    append_field(op(PickleOp::kBinInt).out_, number, 4);
  } else {
    append_field(op(PickleOp::kLong1).out_ += '\10', number, 8);
  }
  return *this;
}

PickleWriter& PickleWriter::torch_size(const layout::Shape& sizes) {
  return begin_call("torch", "Size").integers(sizes).end_call();
}

PickleWriter& PickleWriter::tensor(DType dtype, const layout::Shape& shape, size_t storage) {
  const std::string_view storage_class = facts_of(dtype).storage_class;
  const bool typed = !storage_class.empty();
  layout::Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) {
    strides[d - 2] = checked_mul(strides[d - 1], std::max<int64_t>(shape[d - 1], 1));
  }
  begin_call("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
  op(PickleOp::kMark).string("storage");
  global(typed ? "torch" : "torch.storage", typed ? storage_class : "UntypedStorage");
  string(std::to_string(storage)).string("cpu");
  integer(layout::numel(shape) * (typed ? 1 : dtype_size(dtype)));
  op(PickleOp::kTuple).op(PickleOp::kBinPersId);
  integer(0).integers(shape).integers(strides).op(PickleOp::kNewFalse);
  begin_call("collections", "OrderedDict").end_call();
  if (!typed) global("torch", dtype_name(dtype));
  return end_call();
}

PickleWriter& PickleWriter::value(const Value& value, const TensorLeaf& leaf,
                                  const std::string& path) {
  using Kind = Value::Kind;
  switch (value.kind()) {
    case Kind::kNone:
      return op(PickleOp::kNone);
    case Kind::kBool:
      return op(value.as_bool() ? PickleOp::kNewTrue : PickleOp::kNewFalse);
    case Kind::kInt:
      return integer(value.as_int());
    case Kind::kBigInt: {
      const std::string bytes = encode_big_integer(value);
      return bytes.size() < 256 ? counted(PickleOp::kLong1, 1, bytes)
                                : counted(PickleOp::kLong4, 4, bytes);
    }
    case Kind::kFloat:
      return real(value.as_float());
    case Kind::kComplex:
      begin_call("__builtin__", "complex");
      return real(value.as_complex().real()).real(value.as_complex().imag()).end_call();
    case Kind::kString:
      return string(value.as_string());
    case Kind::kBytes:
      begin_call("_codecs", "encode");
      return string(latin1_to_utf8(value.as_bytes())).string("latin1").end_call();
    case Kind::kTuple:
      return items(value.items(), leaf, path).op(PickleOp::kTuple);
    case Kind::kList:
      return op(PickleOp::kEmptyList).items(value.items(), leaf, path).op(PickleOp::kAppends);
    case Kind::kSet:
    case Kind::kFrozenSet:
      begin_call("__builtin__", kind_name(value.kind())).op(PickleOp::kEmptyList);
      return items(value.items(), leaf, path).op(PickleOp::kAppends).end_call();
    case Kind::kDict:
    case Kind::kPerRank:
      return entries(value, leaf, path);
    case Kind::kTagged:
      return tagged(value, leaf, path);
    case Kind::kTensor:
      leaf(value.tensor_index());
  }
  return *this;
}

PickleWriter& PickleWriter::begin_call(std::string_view module, std::string_view name) {
  return global(module, name).op(PickleOp::kMark);
}

PickleWriter& PickleWriter::end_call() {
  return op(PickleOp::kTuple).op(PickleOp::kReduce);
}

PickleWriter& PickleWriter::begin_object(std::string_view module, std::string_view name) {
  global(module, name).op(PickleOp::kEmptyTuple).op(PickleOp::kNewObj);
  return op(PickleOp::kEmptyDict).op(PickleOp::kMark);
}

PickleWriter& PickleWriter::end_object() {
  return op(PickleOp::kSetItems).op(PickleOp::kBuild);
}

std::string PickleWriter::finish() {
  op(PickleOp::kStop);
  // This also catches a string whose length did not fit its field.
  if (out_.size() > kMaxPickleBytes) {
    fail("the pickle would have ", out_.size(), " bytes, but the limit is ", kMaxPickleBytes,
         "; hold large data in tensors");
  }
  return std::move(out_);
}

PickleWriter& PickleWriter::counted(PickleOp op, size_t width, std::string_view bytes) {
  append_field(this->op(op).out_, bytes.size(), width);
  out_ += bytes;
  return *this;
}

PickleWriter& PickleWriter::real(double number) {
  append_field(op(PickleOp::kBinFloat).out_, __builtin_bswap64(std::bit_cast<uint64_t>(number)), 8);
  return *this;
}

PickleWriter& PickleWriter::integers(const layout::Shape& numbers) {
  op(PickleOp::kMark);
  for (const int64_t number : numbers) integer(number);
  return op(PickleOp::kTuple);
}

PickleWriter& PickleWriter::items(const List& items, const TensorLeaf& leaf,
                                  const std::string& path) {
  op(PickleOp::kMark);
  int64_t position = 0;
  for (const Value& item : items) {
    value(item, leaf, item.kind() < Value::Kind::kList ? "" : child_path(path, position));
    ++position;
  }
  return *this;
}

PickleWriter& PickleWriter::entries(const Value& mapping, const TensorLeaf& leaf,
                                    const std::string& path) {
  const bool per_rank = mapping.is(Value::Kind::kPerRank);
  op(PickleOp::kEmptyDict).op(PickleOp::kMark);
  for (const auto& [key, entry] : per_rank ? mapping.by_rank() : mapping.as_dict()) {
    const Value name = per_rank ? Value(rank_key(key)) : key;
    value(name, leaf, path).value(entry, leaf, child_path(path, name));
  }
  return op(PickleOp::kSetItems);
}

PickleWriter& PickleWriter::tagged(const Value& tagged, const TensorLeaf& leaf,
                                   const std::string& path) {
  const std::string& tag = tagged.tag();
  const Value& inner = tagged.inner();
  const auto call = [&](std::string_view module, std::string_view name) -> PickleWriter& {
    return begin_call(module, name).value(inner, leaf, path).end_call();
  };
  if (tag == tags::kByteArray) return call("__builtin__", "bytearray");
  if (tag == tags::kCounter) return call("collections", "Counter");
  if (tag == tags::kDevice) return call("torch", "device");
  if (tag == tags::kSize) return call("torch", "Size");
  if (tag == tags::kPickle && objects_ == Objects::kEmbed) return call("pickle", "loads");
  if (tag == tags::kDeque && inner.items().size() == 2) {
    begin_call("collections", "deque").value(inner.items()[0], leaf, child_path(path, 0));
    return value(inner.items()[1], leaf, path).end_call();
  }
  // The name comes from a file. Unchecked, it could name any function of torch.
  if (tag == tags::kDType && dtype_from_name(inner.as_string())) {
    return global("torch", inner.as_string());
  }
  if (tag == tags::kBytesIo) {
    global("_io", "BytesIO").op(PickleOp::kEmptyTuple).op(PickleOp::kNewObj);
    return value(Value::tuple({inner, 0, Value()}), leaf, path).op(PickleOp::kBuild);
  }
  if (tag == tags::kNumpyScalar && inner.items().size() == 2) {
    begin_call("numpy.core.multiarray", "scalar").numpy_dtype(inner.items()[0].as_string());
    return value(inner.items()[1], leaf, path).end_call();
  }
  if (tag == tags::kNumpyArray && inner.items().size() == 3) {
    const List& parts = inner.items();
    begin_call("numpy.core.multiarray", "_reconstruct").global("numpy", "ndarray");
    integers({0}).value(Value::bytes("b")).end_call();
    op(PickleOp::kMark).integer(1).value(parts[1], leaf, path).numpy_dtype(parts[0].as_string());
    op(PickleOp::kNewFalse).value(parts[2], leaf, path);
    return op(PickleOp::kTuple).op(PickleOp::kBuild);
  }
  fail(quote(path), " is a value of the kind ", quote(tag),
       ", which only shardkit's own format can hold; exclude it");
}

PickleWriter& PickleWriter::numpy_dtype(std::string_view text) {
  // Given the byte order in the code, the constructor leaves nothing for `__setstate__` to say.
  return begin_call("numpy", "dtype").string(text).end_call();
}

}  // namespace shardkit::format
