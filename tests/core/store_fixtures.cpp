#include "store_fixtures.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

namespace shardkit::test {

std::string thrown_by(const std::function<void()>& work) {
  try {
    work();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::string shared_error(int size, const std::function<void(Channel&)>& body) {
  const std::vector<std::string> errors = errors_on_ranks(size, body);
  for (const std::string& error : errors) EXPECT_EQ(error, errors.front());
  return errors.front();
}

std::vector<std::byte> pattern_bytes(uint64_t seed, DType dtype, const layout::Shape& shape,
                                     const layout::Box& box) {
  const int64_t count = box.numel();
  const int64_t size = dtype_size(dtype);
  std::vector<std::byte> bytes(count * size);
  std::byte* out = bytes.data();
  for (int64_t i = 0; i < count; ++i) {
    uint64_t position = 0;
    int64_t stride = 1;
    int64_t rest = i;
    for (size_t d = shape.size(); d-- > 0; rest /= box.sizes[d]) {
      position += (box.offsets[d] + (rest % box.sizes[d])) * stride;
      stride *= shape[d];
    }
    for (int64_t k = 0; k < size; ++k) {
      const uint64_t mixed = ((position * size) + k + (seed << 40) + seed) * 0x9e3779b97f4a7c15;
      *out++ = static_cast<std::byte>(((mixed ^ (mixed >> 29)) * 0xbf58476d1ce4e5b9) >> 56);
    }
  }
  return bytes;
}

format::Value RankState::tensor(uint64_t seed, DType dtype, const layout::Shape& shape,
                                const std::vector<layout::Box>& boxes) {
  store::LocalTensor& local = snapshot.tensors.emplace_back(dtype, shape);
  for (const layout::Box& box : boxes) {
    local.pieces.push_back(
        {box, memory.emplace_back(pattern_bytes(seed, dtype, shape, box)).data()});
  }
  return format::Value::tensor(snapshot.tensors.size() - 1);
}

format::Value RankState::whole(uint64_t seed, const layout::Shape& shape) {
  return tensor(seed, DType::kFloat32, shape, {layout::Box::whole(shape)});
}

format::Value RankState::rows(uint64_t seed, const layout::Shape& shape, const Channel& channel) {
  return tensor(seed, DType::kFloat32, shape,
                {layout::chunk(layout::Box::whole(shape), 0, channel.size(), channel.rank())});
}

void RankState::set(format::Value key, format::Value value) {
  snapshot.tree.as_dict().set(std::move(key), std::move(value));
}

void read_together(store::Source& source, std::span<const store::ReadRequest> requests,
                   Channel& channel) {
  channel.fail_together("load", [&] { source.check(requests); });
  channel.fail_together("load", [&] { source.read(requests); });
}

std::vector<std::byte> read_box(store::Source& source, size_t tensor, const layout::Box& box) {
  std::vector<std::byte> bytes(box.numel() * dtype_size(source.tensors().at(tensor).dtype));
  const store::ReadRequest request{tensor, box, bytes.data()};
  source.read({&request, 1});
  return bytes;
}

bool holds_pattern(store::Source& source, size_t tensor, uint64_t seed) {
  const store::TensorInfo& info = source.tensors().at(tensor);
  const layout::Box box = layout::Box::whole(info.shape);
  return read_box(source, tensor, box) == pattern_bytes(seed, info.dtype, info.shape, box);
}

store::SaveResult save_version(const std::string& path, int version, Channel& channel,
                               const store::SaveOptions& options) {
  RankState state;
  state.set("version", version);
  state.set("weight", state.rows(version, {5, 30}, channel));
  state.set("bias", state.whole(version + 1000, {3}));
  return store::save(path, state.snapshot, channel, options);
}

int load_version(const std::string& path, io::FileSystem& files) {
  const auto source = store::open(path, files);
  const auto version = static_cast<int>(source->tree().as_dict().at("version").as_int());
  source->verify({});
  if (!holds_pattern(*source, 0, version) || !holds_pattern(*source, 1, version + 1000)) {
    throw std::logic_error("a checkpoint that verifies holds wrong values");
  }
  return version;
}

ScratchFolder::ScratchFolder()
    : path_(std::filesystem::temp_directory_path() / "shardkit-test-XXXXXX") {
  if (::mkdtemp(path_.data()) == nullptr) fail_errno("cannot make a temporary folder");
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace shardkit::test
