#include "shardkit/checkpoint/convert.h"

#include "shardkit/base/fail.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/store/convert.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::checkpoint {

ConvertResult convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options) {
  const std::optional<DType> dtype =
      options.dtype ? tensor::to_dtype(*options.dtype) : std::nullopt;
  if (options.dtype && !dtype) fail("convert: a checkpoint cannot hold the dtype ", *options.dtype);
  wait_for_saves();
  return store::convert(source, destination,
                        {.format = options.format,
                         .selection = {options.include, options.exclude, options.strip_prefix},
                         .dtype = dtype,
                         .max_file_bytes = options.max_file_bytes});
}

}  // namespace shardkit::checkpoint
