
#include "convert/verify.h"
#include "formats/native/chunking.h"
#include "formats/native/footer.h"
#include "formats/native/index.h"

#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/random.h"
#include "tensor/packing.h"

namespace shardkeep::test {
namespace {

TEST(Index, WhatAChecksumCannotCatchIsCheckedToo) {
  const auto decode = [](const Box& box, const std::string& name) {
    native::decode_index(native::encode_index(
        {{{"w", EntryKind::kTensor, DType::kF32, {4}, {}, {shardkeep::Run{{box}}}}}},
        {{.name = name}}));
  };
  decode({{0}, {4}}, "data");
  EXPECT_TRUE(fails([&] { decode({{0}, {3}}, "data"); }, ErrorCode::kCorrupt, {"'w'", "[3:4]"}));
  EXPECT_TRUE(fails([&] { decode({{0}, {4}}, "../data"); }, ErrorCode::kCorrupt, {"outside"}));
  EXPECT_TRUE(fails([&] { decode({{0}, {4}}, "/data"); }, ErrorCode::kCorrupt, {"outside"}));
}

TEST(Index, RunsAndZonesCannotReachBeyondTheirTensorOrStateAbsurdlyMuch) {
  const auto refused = [](const Record& record, ErrorCode code, const char* words) {
    return fails([&] { native::decode_index(native::encode_index({record}, {})); }, code, {words});
  };
  const auto row = [](std::int64_t length, std::int64_t count, std::size_t axis = 0) {
    const shardkeep::Run run = {{{{0}, {1}}}, {{axis, count, 1}}};
    return Record{{"w", EntryKind::kTensor, DType::kF32, {length}, {}, {run}}};
  };
  EXPECT_EQ(count_pieces(
                native::decode_index(native::encode_index({row(4, 4)}, {})).records[0].entry.runs),
            4);
  EXPECT_TRUE(refused(row(4, 5), ErrorCode::kCorrupt, "repeated 5 times"));
  EXPECT_TRUE(refused(row(4, 3), ErrorCode::kCorrupt, "[3:4]"));
  EXPECT_TRUE(refused(row(4, 4, 1), ErrorCode::kCorrupt, "no axis"));
  EXPECT_TRUE(refused(row(1 << 30, 1 << 30), ErrorCode::kUnsupported, "limit"));
  EXPECT_TRUE(refused({row(4, 4).entry, Box{{0}, {2}}}, ErrorCode::kCorrupt, "outside its zone"));
  const Entry bare = row(1 << 20, 2).entry.without_runs();
  EXPECT_TRUE(refused({bare, {}, {1}}, ErrorCode::kCorrupt, "more than 4096 zones"));
  EXPECT_TRUE(fails([&] { join_records({{bare, {}, {1 << 19}}}); }, ErrorCode::kCorrupt,
                    {"lacks one of its zones"}));
  EXPECT_TRUE(fails(
      [&] { join_records({{bare, {}, bare.shape}, {bare, Box::whole(bare.shape), bare.shape}}); },
      ErrorCode::kCorrupt, {"divided too often"}));
}

TEST(Footer, ALoadOfOneOfManyTensorsReadsOnlyItsPageOfTheChunks) {
  const TempFolder folder;
  std::vector<Shard> shards(1600);
  for (std::size_t i = 0; i < shards.size(); ++i)
    shards[i] = whole({std::to_string(i), DType::kU8, {5000}, i});
  Checkpointer checkpointer;
  checkpointer.save(Memory::filled(shards).state, folder / "a");
  EXPECT_TRUE(verify(open_checkpoint(*posix_storage(), folder / "a")).faults.empty());

  const Path file = files_in(folder / "a", "data")[0];
  std::string contents = contents_of(file);
  contents[contents.find("SKCP") + 100] ^= 1;
  overwrite(file, contents);
  EXPECT_EQ(verify(open_checkpoint(*posix_storage(), folder / "a")).damaged.size(), 500);
  Memory all = Memory::blank(shards);
  EXPECT_TRUE(fails([&] { checkpointer.load(all.state, folder / "a"); }, ErrorCode::kCorrupt,
                    {file, "list of chunks"}));
  EXPECT_TRUE(all.is_blank());
  Memory last = Memory::blank({shards.back()});
  checkpointer.load(last.state, folder / "a");
  EXPECT_TRUE(last.is_exact());
}

TEST(Chunking, NoChunkExceedsTheFormatsLimitOrSplitsAByte) {
  EXPECT_TRUE(for_random_cases(1000, [] {
    const auto dtype = static_cast<DType>(pick(0, static_cast<int>(DType::kF6E3M2)));
    Dims extent(pick(1, 4));
    for (std::int64_t& length : extent) length = pick(1, std::int64_t{1} << pick(0, 13));
    extent.back() *= group_size(dtype);
    const Dims chunk = native::choose_chunk_shape(dtype, extent);
    check_box(dtype, extent, Box::whole(chunk));
    return volume(chunk) > 0 && byte_size(dtype, chunk) <= native::kMaxChunkBytes;
  }));
}

}  // namespace
}  // namespace shardkeep::test
