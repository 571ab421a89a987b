// The commit in an object store, under failed requests and other jobs, and its reads.
#include "shardkit/store/bucket.h"

#include <gmock/gmock.h>

#include <future>
#include <random>
#include <thread>
#include <tuple>

#include "memory_store.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using testing::AnyOf;
using testing::HasSubstr;

const std::string kPrefix = "store://bucket/run";

std::string put_version(MemoryStore& bucket, int ranks, int version,
                        format::Packing packing = format::Packing::kSafetensors) {
  return shared_error(ranks, [&](Channel& channel) {
    save_version(kPrefix, version, channel, {.files = &bucket.files, .packing = packing});
  });
}

/// 0 if there is no checkpoint. One that is damaged fails the test.
int version_in(MemoryStore& bucket) {
  return bucket.head(store::manifest_path(kPrefix)) ? load_version(kPrefix, bucket.files) : 0;
}

/// Once the leases have run out, a new save leaves its manifest and two data files alone.
void expect_clean_after_a_save(MemoryStore& bucket) {
  bucket.now += store::bucket::kLeaseTime;
  EXPECT_EQ(put_version(bucket, 2, 9), "");
  EXPECT_EQ(version_in(bucket), 9);
  EXPECT_THAT(bucket.urls(), testing::SizeIs(3));
}

TEST(Bucket, AFailureAtAnyRequestLeavesTheOldOrTheNewCheckpoint) {
  for (int variant = 0; variant < 16; ++variant) {
    const auto hook = (variant & 1) != 0 ? &MemoryStore::before : &MemoryStore::after;
    const bool for_good = (variant & 2) != 0;
    const int old = (variant & 4) != 0 ? 1 : 0;
    const auto packing = (variant & 8) != 0 ? format::Packing::kDcp : format::Packing::kSafetensors;
    int failures = 0;
    for (int at = 0;; ++at) {
      SCOPED_TRACE(concat(variant, " at ", at));
      MemoryStore bucket;
      ASSERT_EQ(old == 0 ? "" : put_version(bucket, 3, old, packing), "");
      std::atomic<int> count = 0;
      bucket.*hook = [&](std::string_view, const std::string&) {
        if (const int n = count++; n == at || (for_good && n > at)) fail_inconclusive("no answer");
      };
      const std::string error = put_version(bucket, 2, 2, packing);
      bucket.*hook = {};
      if (count <= at) break;
      failures += error.empty() ? 0 : 1;
      EXPECT_THAT(error, AnyOf("", HasSubstr("no answer")));
      EXPECT_THAT(version_in(bucket), AnyOf(2, error.empty() ? 2 : old));
      expect_clean_after_a_save(bucket);
    }
    EXPECT_GT(failures, 8);
  }
}

enum class OtherJob : uint8_t { kSaves, kClears, kDeletes };

void run_other_job(OtherJob job, MemoryStore& bucket) {
  if (job == OtherJob::kSaves) {
    EXPECT_EQ(put_version(bucket, 1, 3), "");
  }
  if (job == OtherJob::kClears) store::clear_leftovers(bucket.files, kPrefix);
  if (job == OtherJob::kDeletes) store::remove_checkpoint(bucket.files, kPrefix);
}

TEST(Bucket, AnotherJobMayStepInAtAnyRequestAndTakeTheSaveForDead) {
  for (const OtherJob job : {OtherJob::kSaves, OtherJob::kClears, OtherJob::kDeletes}) {
    for (int variant = 0; variant < 8; ++variant) {
      const bool lease_ends = (variant & 1) != 0;
      const int old = (variant & 2) != 0 ? 1 : 0;
      int failures = 0;
      for (int at = 0;; ++at) {
        SCOPED_TRACE(concat(static_cast<int>(job), ", ", variant, " at ", at));
        MemoryStore bucket;
        ASSERT_EQ(old == 0 ? "" : put_version(bucket, 2, old), "");
        bucket.repeats_puts = (variant & 4) != 0;
        int count = 0;
        bucket.before = [&](std::string_view, const std::string&) {
          if (count++ != at) return;
          if (lease_ends) bucket.now += store::bucket::kLeaseTime;
          run_other_job(job, bucket);
        };
        const std::string error = put_version(bucket, 1, 2);
        bucket.before = {};
        if (count <= at) break;
        failures += error.empty() ? 0 : 1;
        EXPECT_THAT(error, AnyOf("", HasSubstr("is gone"), HasSubstr("cannot see")));
        const int others = job == OtherJob::kSaves ? 3 : 0;
        const int kept = job == OtherJob::kClears ? (error.empty() ? 2 : old) : others;
        // A put that is repeated after the deletion brings back a manifest with no data, where
        // there was no checkpoint. The save then fails.
        const bool may_return = job == OtherJob::kDeletes && bucket.repeats_puts && old == 0;
        if (!may_return || error.empty()) {
          EXPECT_THAT(version_in(bucket), AnyOf(2, kept));
        }
        expect_clean_after_a_save(bucket);
      }
      EXPECT_EQ(failures > 0, lease_ends);
    }
  }
}

TEST(Bucket, ASaveMayCommitAtAnyRequestOfACleanerThatTakesItForDead) {
  for (const int old : {0, 1}) {
    for (int at = 0;; ++at) {
      SCOPED_TRACE(concat(old, " at ", at));
      MemoryStore bucket;
      bucket.matches_missing_objects = true;
      ASSERT_EQ(old == 0 ? "" : put_version(bucket, 2, old), "");
      // The save stands still just before its commit, until the cleaner's request `at`.
      std::promise<void> arrived;
      std::promise<void> released;
      std::future<std::string> error;
      bool is_held = true;
      bucket.before = [&, cleaner = std::this_thread::get_id(), count = 0, first = true](
                          std::string_view operation, const std::string& url) mutable {
        if (std::this_thread::get_id() == cleaner) {
          if (count++ != at) return;
          is_held = false;
          released.set_value();
          error.wait();
        } else if (operation == "put_if" && url.ends_with(".json") && std::exchange(first, false)) {
          arrived.set_value();
          released.get_future().wait();
        }
      };
      error = std::async(std::launch::async, [&] { return put_version(bucket, 1, 2); });
      arrived.get_future().wait();
      bucket.now += store::bucket::kLeaseTime;
      store::clear_leftovers(bucket.files, kPrefix);
      if (is_held) released.set_value();
      const bool failed = !error.get().empty();
      bucket.before = {};
      EXPECT_THAT(version_in(bucket), AnyOf(2, failed ? old : 2));
      expect_clean_after_a_save(bucket);
      if (is_held) break;
    }
  }
}

TEST(Bucket, ALoadOpensWhileAnotherJobCommits) {
  for (int at = 0; at < 3; ++at) {
    MemoryStore bucket;
    ASSERT_EQ(put_version(bucket, 2, 1), "");
    int count = 0;
    bucket.before = [&](std::string_view, const std::string&) {
      if (count++ == at) run_other_job(OtherJob::kSaves, bucket);
    };
    EXPECT_EQ(thrown_by([&] { store::open(kPrefix, bucket.files); }), "");
  }
}

TEST(Bucket, AStoreThatIgnoresConditionsIsRefusedBeforeAnyData) {
  MemoryStore bucket;
  bucket.heeds_conditions = false;
  EXPECT_THAT(put_version(bucket, 2, 1), HasSubstr("ignores the conditions"));
  EXPECT_TRUE(bucket.urls().empty());
}

TEST(Bucket, AReshardedLoadFetchesItsOwnRowsOnce) {
  MemoryStore bucket;
  const layout::Shape shape{700, 2000};
  ASSERT_EQ(shared_error(2,
                         [&](Channel& channel) {
                           RankState state;
                           state.set("w", state.rows(1, shape, channel));
                           store::save(kPrefix, state.snapshot, channel, {.files = &bucket.files});
                         }),
            "");
  const auto source = store::open(kPrefix, bucket.files);
  const layout::Box box = layout::chunk(layout::Box::whole(shape), 0, 3, 1);
  std::vector<std::byte> found(box.numel() * 4);
  const std::vector<store::ReadRequest> requests{{0, box, found.data()}};
  bucket.bytes_read = bucket.reads = 0;
  source->prefetch(requests);
  source->verify_reads(requests);
  source->read(requests);
  EXPECT_EQ(found, pattern_bytes(1, DType::kFloat32, shape, box));
  EXPECT_LT(bucket.bytes_read, found.size() * 102 / 100);
  EXPECT_LE(bucket.reads, 6);
}

TEST(Bucket, AnyMixOfReadsGivesTheObjectsBytes) {
  constexpr int64_t kSize = 3'000'017;
  std::mt19937_64 random(1);
  std::string object(kSize, '\0');
  for (char& byte : object) byte = static_cast<char>(random());
  MemoryStore bucket;
  bucket.put(kPrefix, io::as_bytes(object));
  const auto draw = [&](int64_t offset) {
    return io::ByteRange{offset,
                         static_cast<int64_t>(random() % (kSize - offset + 1)) >> (random() % 16)};
  };
  for (int round = 0; round < 20; ++round) {
    const auto file = bucket.files.open(kPrefix);
    io::ByteRange range;
    for (int read = 0; read < 40; ++read) {
      range = draw(random() % 3 == 0 ? static_cast<int64_t>(random() % kSize) : range.end());
      if (random() % 8 == 0) file->prefetch({range, draw(static_cast<int64_t>(random() % kSize))});
      ASSERT_TRUE(file->read_string(range.offset, range.size) ==
                  object.substr(range.offset, range.size));
    }
  }

  const auto file = bucket.files.open(kPrefix);
  bucket.reads = 0;
  for (int64_t at = 0; at + 1000 < kSize; at += 1000) std::ignore = file->read_string(at, 1000);
  EXPECT_LT(bucket.reads, 20);
}

}  // namespace
}  // namespace shardkit::test
