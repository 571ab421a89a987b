// Foreign formats under resharding, damage, failed operations and lost power. That their values
// are PyTorch's is shown in tests/tool, which has PyTorch.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "memory_file_system.h"
#include "shardkit/store/convert.h"
#include "shardkit/store/entries.h"
#include "shardkit/store/foreign/view_reader.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

std::string sample_path(std::string_view name) {
  return concat(SHARDKIT_TEST_DATA "/checkpoints/", name);
}

void put_whole_file(io::FileSystem& files, const std::string& path, std::string_view bytes) {
  const auto file = files.create(path);
  file->append(io::as_bytes(bytes));
  file->sync_and_close();
}

/// Everything in a checkpoint under flat keys, with each tensor as its description and its bytes.
format::Value whole_contents(const std::string& path,
                             io::FileSystem& files = io::posix_file_system()) {
  const auto source = store::open(path, files);
  format::Dict contents;
  for (const auto& [key, value] : store::list_entries(source->tree())) {
    if (!value->is(format::Value::Kind::kTensor)) {
      contents.set(key, *value);
      continue;
    }
    const store::TensorInfo& info = source->tensors()[value->tensor_index()];
    const auto bytes = read_box(*source, value->tensor_index(), layout::Box::whole(info.shape));
    contents.set(
        key, concat(dtype_name(info.dtype), layout::to_string(info.shape),
                    std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size())));
  }
  return contents;
}

TEST(Foreign, DcpOfEachReleaseEqualsItsTorchSaveFileHoweverItIsCut) {
  for (const std::string name : {"dcp-2.1", "dcp-2.6", "dcp-2.14", "fsdp1-2.14"}) {
    SCOPED_TRACE(name);
    EXPECT_EQ(whole_contents(sample_path(name + "/checkpoint")),
              whole_contents(sample_path(name + "/expected.pt")));
    const auto truth = store::open(sample_path(name + "/expected.pt"));
    for (const int64_t parts : {2, 3}) {
      const auto source = store::open(sample_path(name + "/checkpoint"));
      for (size_t i = 0; i < source->tensors().size(); ++i) {
        const store::TensorInfo& info = source->tensors()[i];
        const size_t same =
            std::ranges::find(truth->tensors(), info.name, &store::TensorInfo::name) -
            truth->tensors().begin();
        for (size_t cut = 0; cut < info.shape.size() * parts; ++cut) {
          const layout::Box box =
              layout::chunk(layout::Box::whole(info.shape), cut / parts, parts, cut % parts);
          EXPECT_EQ(read_box(*source, i, box), read_box(*truth, same, box)) << info.name;
        }
      }
    }
  }
}

TEST(Foreign, ViewsOfAnyStridesMatchAnElementByElementCopy) {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  std::string bytes(size_t{3} << 20, '\0');
  for (size_t i = 0; i < bytes.size(); i += 4) {
    const auto word = static_cast<uint32_t>(random());
    std::memcpy(&bytes[i], &word, sizeof word);
  }
  MemoryFileSystem files;
  put_whole_file(files, "/data", bytes);
  const auto file = files.open("/data");

  for (int trial = 0; trial < 200; ++trial) {
    const int64_t size = int64_t{1} << below(4);
    const layout::Box stored{{5, 0, 2}, {1 + below(9), 1 + below(9), 1 + below(9)}};
    store::foreign::View view{.storage = {.offset = 3, .bytes = std::ssize(bytes) - 3},
                              .first = below(50),
                              .strides = layout::row_major_strides(stored.sizes)};
    layout::Box wanted = stored;
    for (size_t d = 0; d < 3; ++d) {
      if (below(2) == 0) view.strides[d] = below(below(2) == 0 ? 12 : 15'000);
      if (below(2) == 0) continue;
      wanted.offsets[d] += below(stored.sizes[d]);
      wanted.sizes[d] = 1 + below(9);
    }
    std::string found(wanted.numel() * size, '?');
    std::string expected = found;
    for (int64_t to = 0; to < wanted.numel(); ++to) {
      int64_t from = view.first;
      bool inside = true;
      for (int64_t d = 2, rest = to; d >= 0; rest /= wanted.sizes[d--]) {
        const int64_t index = wanted.offsets[d] + rest % wanted.sizes[d] - stored.offsets[d];
        inside = inside && index < stored.sizes[d];
        from += index * view.strides[d];
      }
      if (inside) expected.replace(to * size, size, bytes, 3 + from * size, size);
    }
    store::foreign::ViewReader().read(*file, view, size, stored, wanted,
                                      reinterpret_cast<std::byte*>(found.data()));
    ASSERT_EQ(found, expected) << "trial " << trial;
  }
}

struct ForeignTarget {
  store::Format format;
  std::string path;
  std::optional<int64_t> max_file_bytes;
};

class ForeignWriter : public testing::TestWithParam<ForeignTarget> {
 protected:
  static std::unique_ptr<MemoryFileSystem> disk_with_a_source() {
    auto files = std::make_unique<MemoryFileSystem>();
    SoloChannel channel;
    save_version("/source", 1, channel, {.files = files.get()});
    return files;
  }

  static void convert_on(io::FileSystem& files) {
    store::convert("/source", GetParam().path,
                   {.format = GetParam().format,
                    .selection = {.exclude = {"version"}},
                    .max_file_bytes = GetParam().max_file_bytes,
                    .files = &files});
  }

  /// False if there is no checkpoint. One that opens must be whole.
  static bool holds_the_copy(io::FileSystem& files) {
    std::unique_ptr<store::Source> copy;
    if (!thrown_by([&] { copy = store::open(GetParam().path, files); }).empty()) return false;
    EXPECT_EQ(copy->tensors().size(), 2);
    EXPECT_TRUE(holds_pattern(*copy, 0, 1) || holds_pattern(*copy, 0, 1001));
    EXPECT_TRUE(holds_pattern(*copy, 1, 1) || holds_pattern(*copy, 1, 1001));
    return true;
  }
};

TEST_P(ForeignWriter, AFailureAtAnyOperationLeavesNothing) {
  for (int at = 0;; ++at) {
    SCOPED_TRACE(at);
    const auto files = disk_with_a_source();
    int count = 0;
    files->before = [&](std::string_view, const std::string&) {
      if (count++ == at) fail("Input/output error");
    };
    const std::string error = thrown_by([&] { convert_on(*files); });
    files->before = {};
    if (count <= at) break;
    EXPECT_THAT(error, testing::HasSubstr("Input/output error"));
    EXPECT_THAT(files->list("/out"), testing::IsEmpty());
    convert_on(*files);
    EXPECT_TRUE(holds_the_copy(*files));
  }
}

TEST_P(ForeignWriter, LosingPowerAtAnyOperationLeavesAllOrNoCheckpoint) {
  const auto files = disk_with_a_source();
  int without = 0;
  files->after = [&](std::string_view, const std::string&) {
    for (uint64_t survivors = 0; survivors < uint64_t{1} << files->unsynced_changes();
         ++survivors) {
      without += holds_the_copy(*files->after_power_loss(survivors)) ? 0 : 1;
    }
  };
  convert_on(*files);
  files->after = {};
  EXPECT_GT(without, 5);
  EXPECT_TRUE(holds_the_copy(*files->after_power_loss(0)));
}

INSTANTIATE_TEST_SUITE_P(Formats, ForeignWriter,
                         testing::Values(ForeignTarget{store::Format::kDcp, "/out", 3000},
                                         ForeignTarget{store::Format::kSafetensors, "/out", 500},
                                         ForeignTarget{store::Format::kTorch, "/out/state.pt"}),
                         [](const auto& test) {
                           return std::string(format_name(test.param.format));
                         });

TEST(Foreign, AFlippedBitInAnyByteOfDcpNeverGivesAWrongValue) {
  MemoryFileSystem files;
  SoloChannel channel;
  save_version("/source", 1, channel, {.files = &files});
  store::convert(
      "/source", "/dcp",
      {.format = store::Format::kDcp, .selection = {.exclude = {"weight"}}, .files = &files});
  const format::Value truth = whole_contents("/dcp", files);
  for (const std::string& name : files.list("/dcp")) {
    std::string& bytes = files.contents("/dcp/" + name);
    size_t refused = 0;
    for (size_t at = 0; at < bytes.size(); ++at) {
      const auto flip = [&] { bytes[at] = static_cast<char>(bytes[at] ^ (1 << (at % 8))); };
      flip();
      const auto load = [&] {
        EXPECT_EQ(whole_contents("/dcp", files), truth) << name << " byte " << at;
      };
      refused += thrown_by(load).empty() ? 0 : 1;
      flip();
    }
    EXPECT_GT(refused, bytes.size() / 3) << name;
  }
}

TEST(Foreign, APerRankValueIsExportedUnderItsRanks) {
  MemoryFileSystem files;
  ASSERT_EQ(shared_error(2,
                         [&](Channel& channel) {
                           RankState state;
                           state.set("rng", format::Value::per_rank(
                                                channel.rank(), state.whole(channel.rank(), {4})));
                           store::save("/source", state.snapshot, channel, {.files = &files});
                         }),
            "");
  for (const store::Format format : {store::Format::kShardkit, store::Format::kDcp,
                                     store::Format::kSafetensors, store::Format::kTorch}) {
    const std::string path = concat("/", format_name(format));
    store::convert("/source", path, {.format = format, .files = &files});
    EXPECT_EQ(whole_contents(path, files), whole_contents("/source", files)) << path;
    EXPECT_EQ(store::open(path, files)->tensors().back().name, "rng.rank1");
  }
}

TEST(Foreign, AValueWithNoPickledFormIsRefusedBeforeAnythingIsWritten) {
  MemoryFileSystem files;
  SoloChannel channel;
  RankState state;
  state.set("weight", state.whole(1, {4}));
  state.set("object", format::Value::tagged("python.pickle", format::Value::bytes("N.")));
  store::save("/source", state.snapshot, channel, {.files = &files});
  files.before = [](std::string_view operation, const std::string&) {
    EXPECT_NE(operation, "write");
  };
  for (const store::Format format : {store::Format::kDcp, store::Format::kTorch}) {
    const auto copy = [&] {
      store::convert("/source", "/out",
                     {.format = format,
                      .progress = [](int64_t, int64_t) { ADD_FAILURE() << "a tensor was copied"; },
                      .files = &files});
    };
    EXPECT_THAT(thrown_by(copy),
                testing::HasSubstr(R"("object" is a value of the kind "python.pickle")"));
  }
}

}  // namespace
}  // namespace shardkit::test
