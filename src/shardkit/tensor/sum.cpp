#include "shardkit/tensor/sum.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>

#include "shardkit/base/fail.h"
#include "shardkit/tensor/dtype.h"

namespace shardkit::tensor {
namespace {

/// Short enough that the processor fetches the sources and the target at once, and not in turn.
constexpr int64_t kSumBlock = 64;

template <typename Source, typename Target>
void sum_as(const Sum& job, int64_t count) {
  using Math = at::opmath_type<Source>;
  using Total = at::opmath_type<Target>;
  const auto scale = static_cast<Math>(job.scale);
  std::array<Math, kSumBlock> partial;
  for (int64_t begin = 0; begin < count; begin += kSumBlock) {
    const int64_t size = std::min(kSumBlock, count - begin);
    const auto source = [&](size_t s) {
      return reinterpret_cast<const Source*>(job.sources[s]) + begin;
    };
    const Source* first = source(0);
    if (job.sources.size() == 1) {
      for (int64_t i = 0; i < size; ++i) partial[i] = static_cast<Math>(first[i]);
    }
    for (size_t s = 1; s < job.sources.size(); ++s) {
      const Source* next = source(s);
      if (s == 1) {
        for (int64_t i = 0; i < size; ++i) partial[i] = Math(first[i]) + Math(next[i]);
      } else {
        for (int64_t i = 0; i < size; ++i) partial[i] += Math(next[i]);
      }
    }
    Target* target = reinterpret_cast<Target*>(job.target) + begin;
    const auto result = [&](int64_t i) { return Total(Math(Source(partial[i] * scale))); };
    if (job.accumulate) {
      for (int64_t i = 0; i < size; ++i) target[i] = Target(Total(target[i]) + result(i));
    } else {
      for (int64_t i = 0; i < size; ++i) target[i] = Target(result(i));
    }
  }
}

/// Calls `visit` with a value of the real type that `dtype` is made of.
template <typename Visit>
void with_real_type(at::ScalarType dtype, Visit visit) {
  switch (c10::toRealValueType(dtype)) {
    case at::kFloat:
      return visit(float{});
    case at::kDouble:
      return visit(double{});
    case at::kBFloat16:
      return visit(at::BFloat16{});
    case at::kHalf:
      return visit(at::Half{});
    default:
      fail("gradients cannot be summed in ", type_name(dtype));
  }
}

}  // namespace

void sum(const Sum& job) {
  const int64_t count = job.count * (c10::isComplexType(job.source_dtype) ? 2 : 1);
  with_real_type(job.source_dtype, [&]<typename Source>(Source) {
    with_real_type(job.target_dtype,
                   [&]<typename Target>(Target) { sum_as<Source, Target>(job, count); });
  });
}

}  // namespace shardkit::tensor
