// Any bytes decode to a value or an Error, and a value that decodes survives being written again.
#include <cstdlib>

#include "shardkit/base/fail.h"
#include "shardkit/format/pickle_value.h"
#include "shardkit/format/pickle_writer.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/unreadable.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkit::format;
  std::vector<TorchTensor> tensors;
  ExpansionBudget budget;
  Value value;
  try {
    value = decode_pickled_value(Pickle(std::string(data, data + size)), tensors, budget);
    refuse_unreadable(value);
    check_tree(value, 0);
  } catch (const shardkit::Error&) {
    return 0;
  }
  const Pickle again(PickleWriter().value(value).finish());
  ExpansionBudget fresh;
  if (decode_pickled_value(again, tensors, fresh) != value) std::abort();
  return 0;
}
