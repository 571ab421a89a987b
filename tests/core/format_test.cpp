// The codecs of the native format, and the stored sample that pins version 1.
#include <gmock/gmock.h>

#include <bit>
#include <limits>

#include "memory_file_system.h"
#include "shardkit/base/checksum.h"
#include "shardkit/base/checksum_kernel.h"
#include "shardkit/format/manifest.h"
#include "shardkit/format/safetensors.h"
#include "shardkit/format/tree.h"
#include "shardkit/format/value_json.h"
#include "store_fixtures.h"

namespace shardkit::format {
namespace {

using test::thrown_by;
using testing::ElementsAre;
using testing::HasSubstr;

Value dict_of(const List& keys_and_values) {
  Dict entries;
  for (size_t i = 0; i < keys_and_values.size(); i += 2) {
    entries.set(keys_and_values[i], keys_and_values[i + 1]);
  }
  return entries;
}

Value every_plain_kind() {
  using Limits = std::numeric_limits<double>;
  return Value::list({
      Value(),
      true,
      false,
      INT64_MIN,
      INT64_MAX,
      Value::integer_from_hex("-123456789abcdef0123"),
      1.0,
      -0.0,
      0.1,
      1e21,
      1e22,
      123456789012345680000.0,
      Limits::max(),
      Limits::denorm_min(),
      -Limits::infinity(),
      std::bit_cast<double>(uint64_t{0xfff8000000000123}),
      std::complex(-0.0, Limits::infinity()),
      "",
      std::string("é\0\"\\\n😀", 10),
      "\xed\xa0\x80",
      Value::bytes(""),
      Value::bytes("\xff"),
      Value::bytes("\xff\x01"),
      Value::bytes("abc"),
      Value::tuple({}),
      Value::set({1, "a"}),
      Value::frozen_set({Value::tuple({1})}),
      Dict(),
      dict_of({1, "int", 1.0, "float", true, "bool", "1", "str", Value::tuple({1}), Value()}),
      dict_of({"tensor", 0}),
      Value::tagged("torch.Size", Value::tuple({2, 3})),
  });
}

TEST(Checksum, IsXxh3OnThisCpuAsOnAnyOther) {
  EXPECT_EQ(to_hex(checksum("")), "2d06800538d394c2");
  const auto bytes = test::pattern_bytes(1, DType::kUInt8, {5000}, {{0}, {5000}});
  for (size_t size = 0; size < 4999; size += 37) {
    EXPECT_EQ(checksum(&bytes[1], size), checksum_baseline(&bytes[1], size));
  }
}

TEST(Values, SurviveJsonWithEveryKindAndBit) {
  const Value all = every_plain_kind();
  for (const Value& value : all.items()) {
    const std::string json = encode_tree(value);
    const Value back = tree_from_json(parse_json(json));
    EXPECT_TRUE(back == value) << json;
    EXPECT_EQ(back.hash(), value.hash());
    EXPECT_EQ(std::ranges::count(all.items(), value), 1) << json;
  }
}

TEST(Values, AnIntegerHasOneForm) {
  EXPECT_EQ(Value::integer_from_hex("-8000000000000000").as_int(), INT64_MIN);
  EXPECT_EQ(Value::integer_from_hex("008000000000000000").as_hex(), "8000000000000000");
  EXPECT_THROW(Value::integer_from_hex("-"), Error);
}

TEST(Values, ALargeMappingKeepsOrderAndFindsEveryKey) {
  Dict entries;
  for (int key = 50'000; key > 0; --key) entries.set(key, -key);
  entries.set(50'000, "replaced");
  EXPECT_TRUE(entries.erase(7));
  EXPECT_EQ(entries.begin()->value.as_string(), "replaced");
  EXPECT_EQ(entries.find(7), nullptr);
  for (int key = 8; key < 50'000; ++key) ASSERT_EQ(entries.at(key).as_int(), -key);
}

TEST(Trees, TensorNamesAreUniqueAndSafe) {
  const Value leaf = Value::tensor(0);
  EXPECT_THAT(name_tensors(dict_of({"a.b", leaf, "a", dict_of({"b", leaf}), "a.b#2", leaf, 1, leaf,
                                    "1", leaf, "__metadata__", leaf, "x\xff", leaf})),
              ElementsAre("a.b", "a.b#3", "a.b#2", "1", "1#2", "__metadata__#2", "x?"));
}

TEST(Trees, MalformedOnesAreRefused) {
  const auto reason = [](const Value& inner) {
    return thrown_by([&] { check_tree(dict_of({"k", inner}), 1); });
  };
  EXPECT_EQ(reason(Value::tensor(1)), "\"k\" refers to tensor 1 of 1");
  EXPECT_THAT(reason(Value::set({Value::tensor(0)})), HasSubstr("in a key or a set"));
  EXPECT_THAT(reason(dict_of({Value::tuple({Value::tensor(0)}), 1})),
              HasSubstr("in a key or a set"));
  EXPECT_THAT(reason(Value::per_rank(0, Value::per_rank(0, 1))), HasSubstr("inside a PerRank"));
}

TEST(Json, LimitsAndMalformedTextAreErrors) {
  EXPECT_THAT(thrown_by([] { parse_json(std::string(100'000, '[')); }), HasSubstr("deeper"));
  EXPECT_THAT(thrown_by([] { parse_json("[1,2,3]", {.max_values = 3}); }), HasSubstr("limit of 3"));
  EXPECT_THAT(thrown_by([] { parse_json(R"({"a":1,"a":2})"); }), HasSubstr("repeated"));
  for (const std::string& text : {std::string("1\0x", 3), std::string("{} x"), std::string()}) {
    EXPECT_THAT(thrown_by([&] { parse_json(text); }), HasSubstr("malformed"));
  }
}

TEST(Safetensors, HeadersRoundTrip) {
  const SafetensorsHeader header{.entries = {{"a \"é\"", DType::kFloat32, {2, 3}, 0},
                                             {"empty", DType::kBool, {0}, 24},
                                             {"packed", DType::kFloat4E2M1FnX2, {3}, 24},
                                             {"scalar", DType::kInt8, {}, 27}},
                                 .metadata = {{"format", "pt"}}};
  const std::string bytes = encode_safetensors_header(header);
  EXPECT_EQ(bytes.size() % 8, 0);
  EXPECT_EQ(decode_safetensors_length(bytes, std::ssize(bytes)), bytes.size() - 8);
  const SafetensorsHeader back = decode_safetensors_header(bytes.substr(8), 28);
  EXPECT_EQ(back.entries, header.entries);
  EXPECT_EQ(back.metadata, header.metadata);
}

TEST(Safetensors, BadHeadersAreRefused) {
  const auto reason = [](std::string_view dtype, std::string_view shape, std::string_view offsets) {
    const std::string json = concat(R"({"w":{"dtype":")", dtype, R"(","shape":)", shape,
                                    R"(,"data_offsets":)", offsets, "}}");
    return thrown_by([&] { decode_safetensors_header(json, 8); });
  };
  EXPECT_EQ(reason("F32", "[2]", "[0,8]"), "");
  EXPECT_THAT(reason("F33", "[2]", "[0,8]"), HasSubstr("not supported"));
  EXPECT_THAT(reason("F32", "[3]", "[0,8]"), HasSubstr("needs 12 bytes"));
  EXPECT_THAT(reason("F32", "[3]", "[0,12]"), HasSubstr("cut short"));
  EXPECT_THAT(reason("F32", "[1]", "[4,8]"), HasSubstr("expected 0"));
  EXPECT_THAT(reason("F32", "[1]", "[0,4]"), HasSubstr("its data has 8"));
  EXPECT_THAT(reason("F32", "[4611686018427387906]", "[0,8]"), HasSubstr("exceeds"));
  EXPECT_THAT(thrown_by([] { decode_safetensors_length("not a header", 1 << 30); }),
              HasSubstr("limit"));
}

TEST(Manifests, InconsistentOnesAreRefusedDespiteTheirChecksum) {
  const std::string text =
      encode_manifest({.files = {{0, {100, 50, 1}}},
                       .tensors = {{"w", DType::kInt8, {8}, {{0, {{0, 4, 2, 1}}}}}},
                       .tree = Value::tensor(0)});
  const auto reason = [&](std::string_view from, std::string_view to) {
    std::string body = text.substr(text.find('\n') + 1);
    body.replace(body.find(from), from.size(), to);
    return thrown_by([&] { decode_manifest(seal_manifest(body)); });
  };
  EXPECT_EQ(reason("\"tree\"", "\"added_later\":1,\"tree\""), "");
  EXPECT_THAT(reason("\"version\":1", "\"version\":12"), HasSubstr("upgrade shardkit"));
  EXPECT_THAT(reason("[0,4,2,1]", "[0,3,2,1]"), HasSubstr("\"w\": the boxes cover 6 of the 8"));
  EXPECT_THAT(reason("[0,4,2,1]", "[0,4,3,1]"), HasSubstr("a count is 3"));
  EXPECT_THAT(reason("[0,4,2,1]", "[0,4,1,0]],[1,[3,4,1,0]"), HasSubstr("overlap"));
  EXPECT_THAT(reason("[0,100,50,", "[\"../x\",100,50,"), HasSubstr("expected int"));
  EXPECT_THAT(reason("[0,100,50,", "[0,100,500,"), HasSubstr("head"));
  EXPECT_THAT(reason("{\"tensor\":0}", "{\"tensor\":1}"), HasSubstr("tensor 1 of 1"));
}

TEST(Manifests, AFlippedBitIsDamageEvenInTheVersion) {
  const std::string text = encode_manifest({});
  for (size_t bit = 0; bit < 8 * text.size(); ++bit) {
    std::string flipped = text;
    flipped[bit / 8] ^= static_cast<char>(1 << (bit % 8));
    EXPECT_THAT(find_damage([&] { decode_manifest(flipped); }), HasSubstr("damaged")) << bit;
  }
}

TEST(Manifests, SeveralLeavesMayNameOneTensor) {
  test::MemoryFileSystem files;
  SoloChannel channel;
  test::save_version("/c", 1, channel, {.files = &files});
  std::string& text = files.contents("/c/manifest.json");
  Manifest manifest = decode_manifest(text);
  manifest.tree.as_dict().set("tied", Value::tensor(0));
  text = encode_manifest(manifest);

  const auto source = store::open("/c", files);
  source->verify({});
  EXPECT_EQ(source->tree().as_dict().at("tied").tensor_index(), 0);
  store::save_copy("/copy", *source, {.files = &files});
  const auto copy = store::open("/copy", files);
  EXPECT_EQ(copy->tree().as_dict().at("tied").tensor_index(), 2);
  EXPECT_TRUE(test::holds_pattern(*copy, 0, 1) && test::holds_pattern(*copy, 2, 1));
}

/// What four ranks saved as tests/data/version1.
void save_version1_sample(const std::string& path, Channel& channel, io::FileSystem& files) {
  const int rank = channel.rank();
  const layout::Box square = layout::Box::whole({8, 6});
  test::RankState state;
  state.set("rows", state.rows(0, {9, 50}, channel));
  state.set("mesh",
            state.tensor(1, DType::kBFloat16, {8, 6},
                         {layout::chunk(layout::chunk(square, 0, 2, rank / 2), 1, 2, rank % 2)}));
  state.set("strided", state.tensor(2, DType::kInt64, {8, 6},
                                    {layout::chunk(square, 0, 8, rank),
                                     layout::chunk(square, 0, 8, rank + 4)}));
  state.set("scalar", state.whole(3, {}));
  state.set("empty", state.whole(4, {0, 2}));
  Dict dtypes;
  for (int i = 0; i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    dtypes.set(dtype_name(dtype), state.tensor(5 + i, dtype, {3}, {{{0}, {3}}}));
  }
  state.set("dtypes", dtypes);
  state.set("plain", every_plain_kind());
  state.set("own", Value::per_rank(rank, Value::list({rank, state.whole(100 + rank, {2})})));
  store::save(path, state.snapshot, channel, {.metrics = {{"loss", 2.5}}, .files = &files});
}

// Users' checkpoints look like the sample. If this fails, mend the code and never the sample.
TEST(Manifests, TheStoredSampleOfVersion1Loads) {
  test::MemoryFileSystem files;
  ASSERT_EQ("", test::shared_error(
                    4, [&](Channel& channel) { save_version1_sample("/c", channel, files); }));
  const auto expected = store::open("/c", files);
  const auto sample = store::open(SHARDKIT_TEST_DATA "/version1");
  sample->verify({});
  EXPECT_EQ(sample->world_size(), 4);
  EXPECT_TRUE(sample->tree() == expected->tree());
  ASSERT_EQ(sample->tensors().size(), expected->tensors().size());
  for (size_t i = 0; i < sample->tensors().size(); ++i) {
    const store::TensorInfo& info = expected->tensors()[i];
    const layout::Box box = layout::Box::whole(info.shape);
    EXPECT_EQ(sample->tensors()[i].name, info.name);
    EXPECT_EQ(sample->tensors()[i].dtype, info.dtype);
    EXPECT_TRUE(test::read_box(*sample, i, box) == test::read_box(*expected, i, box)) << info.name;
  }
}

}  // namespace
}  // namespace shardkit::format
