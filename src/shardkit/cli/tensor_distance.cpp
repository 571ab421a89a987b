#include "shardkit/cli/tensor_distance.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "shardkit/format/elements.h"

namespace shardkit::cli {
namespace {

struct Elements {
  DType dtype;
  const std::byte* data;

  [[nodiscard]] const std::byte* at(int64_t index) const {
    return data + index * dtype_size(dtype);
  }
};

Elements read_slab(store::Source& source, size_t tensor, const layout::Box& slab,
                   std::vector<std::byte>& buffer) {
  const DType dtype = source.tensors()[tensor].dtype;
  buffer.resize(std::max<size_t>(buffer.size(), slab.numel() * dtype_size(dtype)));
  const store::ReadRequest request{tensor, slab, buffer.data()};
  source.read({&request, 1});
  return {dtype, buffer.data()};
}

template <typename Real>
double gap_between(Real a, Real b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  const auto gap = static_cast<double>(std::abs(a - b));
  return std::isnan(gap) ? std::numeric_limits<double>::infinity() : gap;
}

template <typename Real>
void measure_elements(Elements first, Elements second, int64_t count, Distance& distance) {
  constexpr int64_t kBlock = 512;
  const bool pairs = format::numbers_per_element(first.dtype) == 2;
  const bool complex = is_complex(first.dtype);
  std::array<Real, 2 * kBlock> a{};
  std::array<Real, 2 * kBlock> b{};
  for (int64_t at = 0; at < count; at += kBlock) {
    const int64_t step = std::min(kBlock, count - at);
    if (first.dtype == second.dtype &&
        std::memcmp(first.at(at), second.at(at), step * dtype_size(first.dtype)) == 0) {
      continue;
    }
    format::widen_elements(first.dtype, first.at(at), step, a.data());
    format::widen_elements(second.dtype, second.at(at), step, b.data());
    for (int64_t i = 0; i < step; ++i) {
      double gap = pairs ? gap_between(a[2 * i], b[2 * i]) : gap_between(a[i], b[i]);
      if (pairs) {
        const double other = gap_between(a[2 * i + 1], b[2 * i + 1]);
        gap = complex ? std::hypot(gap, other) : std::max(gap, other);
      }
      distance.largest = std::max(distance.largest, gap);
      distance.elements += gap > 0 ? 1 : 0;
    }
  }
}

bool exceeds_a_double(DType dtype) {
  return dtype == DType::kInt64 || dtype == DType::kUInt64;
}

}  // namespace

Distance TensorComparer::measure(size_t in_first, size_t in_second) {
  constexpr int64_t kSlabElements = int64_t{2} << 20;
  const layout::Box whole = layout::Box::whole(first_.tensors()[in_first].shape);
  Distance distance;
  for (const layout::Box& slab : layout::split_into_slabs(whole, kSlabElements)) {
    const Elements first = read_slab(first_, in_first, slab, first_slab_);
    const Elements second = read_slab(second_, in_second, slab, second_slab_);
    if (exceeds_a_double(first.dtype) || exceeds_a_double(second.dtype)) {
      measure_elements<long double>(first, second, slab.numel(), distance);
    } else {
      measure_elements<double>(first, second, slab.numel(), distance);
    }
    progress_(slab.numel() * dtype_size(first.dtype));
  }
  return distance;
}

}  // namespace shardkit::cli
