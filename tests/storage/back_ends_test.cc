// The conformance suite on each back end. That on S3 runs only under tests/s3, which starts the
// servers and names a bucket in SHARDKEEP_TEST_BUCKET.

#include <cstdlib>

#include "storage/by_scheme.h"
#include "storage/conformance.h"
#include "storage/files.h"
#include "storage/paths.h"
#include "storage/s3/client.h"
#include "support/checks.h"
#include "support/simulated_disk.h"

namespace shardkeep::test {
namespace {

Place in_a_folder() {
  const auto folder = std::make_shared<TempFolder>();
  return {storage_by_scheme(), folder->path(), folder};
}

Place on_a_simulated_disk() { return {std::make_shared<SimulatedDisk>(), "/"}; }

Place in_a_bucket() {
  const char* bucket = std::getenv("SHARDKEEP_TEST_BUCKET");  // NOLINT(concurrency-mt-unsafe)
  if (bucket == nullptr) fail(ErrorCode::kInvalidArgument, "run this through scripts/test");
  return {storage_by_scheme(), Path(bucket) / random_id()};
}

INSTANTIATE_TEST_SUITE_P(Folder, StorageConformance,
                         testing::Values(in_a_folder, on_a_simulated_disk));
INSTANTIATE_TEST_SUITE_P(Bucket, StorageConformance, testing::Values(in_a_bucket));

TEST(Urls, EachWayOfTypingOneGivesTheSame) {
  for (const char* text : {"s3://b/run/a", "S3://b/run/a/", "s3:/b/run//a", "s3://b/./run/x/../a"})
    EXPECT_EQ(resolve_path(text).native(), "s3://b/run/a") << text;
  for (const char* text : {"s3://b", "s3://b/", "s3://b/a/.."})
    EXPECT_EQ(resolve_path(text).native(), "s3://b") << text;
  for (const char* text : {"s3://", "s3:///run", "s3://b:9000/run", "s3://../run"})
    EXPECT_TRUE(fails([&] { resolve_path(text); }, ErrorCode::kInvalidArgument, {"no bucket"}));
  EXPECT_TRUE(fails([] { resolve_path("s3://b/../c"); }, ErrorCode::kInvalidArgument, {"leaves"}));
}

TEST(Urls, ABucketIsInTheHostOnAwsAndInThePathElsewhere) {
  const auto address = [](const s3::Settings& settings, const char* bucket, const char* region) {
    const s3::Origin origin = settings.origin_of(bucket, region);
    return origin.url + " " + origin.root;
  };
  EXPECT_EQ(address({}, "runs", "eu-west-1"), "https://runs.s3.eu-west-1.amazonaws.com ");
  EXPECT_EQ(address({}, "a.b", "cn-north-1"), "https://s3.cn-north-1.amazonaws.com.cn /a.b");
  EXPECT_EQ(address({.endpoint = "http://store:9000/s3"}, "runs", "auto"),
            "http://store:9000 /s3/runs");
  EXPECT_EQ(address({.endpoint = "https://store", .addressing_style = "virtual"}, "runs", "auto"),
            "https://runs.store ");
}

TEST(Parts, AFileOfAnySizeFitsTheLimitOnThem) {
  EXPECT_EQ(s3::kProfile.part_bytes(2L << 30), 8 << 20);
  for (std::int64_t bytes = 1; bytes < 32L << 40; bytes += bytes / 5 + 1) {
    const std::int64_t part = s3::kProfile.part_bytes(bytes);
    EXPECT_GE(part * 10'000, bytes + bytes / 8);
    EXPECT_TRUE(part >= 5 << 20 && part <= 5L << 30);
  }
}

}  // namespace
}  // namespace shardkeep::test
