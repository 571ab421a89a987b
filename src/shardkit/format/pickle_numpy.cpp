#include "shardkit/format/pickle_numpy.h"

#include <charconv>

#include "shardkit/base/checked.h"
#include "shardkit/format/pickle_bytes.h"
#include "shardkit/format/value_tags.h"

namespace shardkit::format {
namespace {

/// What follows "numpy.core." or, since NumPy 2, "numpy._core.".
std::string_view numpy_core_name(std::string_view name) {
  for (const std::string_view module : {"numpy.core.", "numpy._core."}) {
    if (name.starts_with(module)) return name.substr(module.size());
  }
  return {};
}

struct NumpyDType {
  std::string text;
  int64_t size = 0;
};

std::optional<NumpyDType> decode_numpy_dtype(const PickleNode& node) {
  std::string_view code = node.as_call_of("numpy.dtype").arguments().at(0).string();
  // NumPy puts the byte order in the state, and we put it before the code.
  const bool has_state = !node.state().is(PickleNode::Kind::kNone);
  const std::string_view order = has_state ? node.state().at(1).string() : code.substr(0, 1);
  if (!has_state) code.remove_prefix(order.size());
  if (code.size() < 2 || code.size() > 10 || code.find_first_of("biufcSU") != 0)
    return std::nullopt;
  int64_t size = 0;
  const char* end = code.data() + code.size();
  if (std::from_chars(code.data() + 1, end, size).ptr != end || size < 0 ||
      (order != "<" && order != ">" && order != "|")) {
    return std::nullopt;
  }
  return NumpyDType{concat(order, code), code[0] == 'U' ? 4 * size : size};
}

std::string from_column_major(const std::string& data, const layout::Shape& shape, int64_t size) {
  std::string out(data.size(), '\0');
  for (int64_t from = 0; from * size < std::ssize(data); ++from) {
    int64_t to = 0;
    int64_t rest = from;
    for (const int64_t length : shape) {
      to = to * length + rest % length;
      rest /= length;
    }
    out.replace(to * size, size, data, from * size, size);
  }
  return out;
}

std::string decode_numpy_data(const PickleNode& node, const NumpyDType& dtype,
                              const layout::Shape& shape, ExpansionBudget& budget) {
  budget.spend(sizeof(Value) * (shape.size() + 5));
  std::string data = decode_pickled_bytes(node, budget);
  if (std::ssize(data) != checked_mul(layout::numel(shape), dtype.size)) {
    fail("a NumPy value of dtype ", dtype.text, " and shape ", layout::to_string(shape), " has ",
         data.size(), " bytes");
  }
  return data;
}

std::optional<Value> decode_numpy_array(const PickleNode& data, const PickleNode& dtype_node,
                                        const layout::Shape& shape, bool column_major,
                                        ExpansionBudget& budget) {
  const std::optional<NumpyDType> dtype = decode_numpy_dtype(dtype_node);
  if (!dtype) return std::nullopt;
  std::string bytes = decode_numpy_data(data, *dtype, shape, budget);
  if (column_major) bytes = from_column_major(bytes, shape, dtype->size);
  return Value::tagged(std::string(tags::kNumpyArray),
                       Value::tuple({dtype->text, Value::tuple(List(shape.begin(), shape.end())),
                                     Value::bytes(std::move(bytes))}));
}

}  // namespace

std::optional<Value> decode_numpy(const PickleNode& call, ExpansionBudget& budget) {
  const std::string_view name = numpy_core_name(call.callee());
  const PickleNode& arguments = call.arguments();
  if (name == "multiarray._reconstruct" && arguments.at(0).text() == "numpy.ndarray") {
    const PickleNode& state = call.state();  // (version, shape, dtype, column-major, data)
    return decode_numpy_array(state.at(4), state.at(2), state.at(1).shape(), state.at(3).boolean(),
                              budget);
  }
  if (name == "numeric._frombuffer" && arguments.items().size() == 4) {  // Protocol 5.
    return decode_numpy_array(arguments.at(0), arguments.at(1), arguments.at(2).shape(),
                              arguments.at(3).string() == "F", budget);
  }
  if (name != "multiarray.scalar") return std::nullopt;
  const std::optional<NumpyDType> dtype = decode_numpy_dtype(arguments.at(0));
  if (!dtype) return std::nullopt;
  std::string data = decode_numpy_data(arguments.at(1), *dtype, {}, budget);
  return Value::tagged(std::string(tags::kNumpyScalar),
                       Value::tuple({dtype->text, Value::bytes(std::move(data))}));
}

bool is_numpy_global(std::string_view name) {
  const std::string_view core = numpy_core_name(name);
  return name == "numpy.dtype" || name == "numpy.ndarray" || core == "multiarray._reconstruct" ||
         core == "multiarray.scalar" || core == "numeric._frombuffer";
}

}  // namespace shardkit::format
