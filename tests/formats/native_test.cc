#include "codec/envelope.h"
#include "convert/verify.h"
#include "formats/native/chunking.h"
#include "formats/native/footer.h"
#include "formats/native/index.h"
#include "formats/native/manifest.h"
#include "manifest_generated.h"
#include "storage/posix_storage.h"
#include "support/checks.h"
#include "support/random.h"
#include "tensor/packing.h"

namespace shardkeep::test {
namespace {

class Damage : public testing::Test {
 protected:
  Damage() { save(path_); }

  void save(const Path& path) {
    Memory memory = Memory::filled(shards_);
    memory.state.set("step", 7);
    checkpointer_.save(memory.state, path);
  }

  /// The error of a load. If there is none, the data must be exact.
  std::optional<Error> load() {
    Memory memory = Memory::blank(shards_);
    memory.state.set("step", nullptr);
    auto error = error_from([&] { checkpointer_.load(memory.state, path_); });
    if (!error) {
      EXPECT_TRUE(memory.is_exact() && memory.state.value("step") == Value(7));
    } else if (std::string_view(error->what()).find("were modified") == std::string_view::npos) {
      EXPECT_TRUE(memory.is_blank()) << error->what();
    }
    return error;
  }

  TempFolder folder_;
  Path path_ = folder_ / "checkpoint";
  Checkpointer checkpointer_{{.staging_bytes = 4 << 20, .threads = 1}};
  std::vector<Shard> shards_ = {whole({"a", DType::kF32, {5, 3}}), whole({"b", DType::kU8, {9}})};
};

TEST_F(Damage, AFlippedBitGivesExactDataOrAnErrorThatNamesTheFile) {
  for (const Path& file : files_in(path_)) {
    const std::string sound = contents_of(file);
    for (std::size_t i = 0; i < sound.size(); ++i) {
      if (i > 300 && i + 400 < sound.size()) continue;  // The middle of the padding.
      std::string flipped = sound;
      flipped[i] = static_cast<char>(flipped[i] ^ (1 << i % 8));
      overwrite(file, flipped);
      if (const auto error = load()) {
        ASSERT_NE(std::string(error->what()).find(file.filename()), std::string::npos)
            << error->what();
      } else {
        ASSERT_TRUE(sound[i] == 0 && sound.size() > kAlignment) << "only padding goes unread";
      }
    }
    overwrite(file, sound);
  }
  EXPECT_FALSE(load());
}

TEST_F(Damage, ADamagedChunkNamesItsKeyAndNeverReachesTheDestination) {
  const Path file = files_in(path_, "data")[0];
  std::string contents = contents_of(file);
  contents[0] ^= 1;
  overwrite(file, contents);
  Memory memory = Memory::blank({shards_[0]});
  EXPECT_TRUE(fails([&] { checkpointer_.load(memory.state, path_); }, ErrorCode::kCorrupt,
                    {file.filename(), "'a' [0:5, 0:3]", "checksum"}));
  EXPECT_TRUE(memory.is_blank());

  Memory other = Memory::blank({shards_[1]});
  checkpointer_.load(other.state, path_);
  EXPECT_TRUE(other.is_exact());
}

TEST_F(Damage, AShortMissingOrSwappedFileIsNamedBeforeAnythingChanges) {
  shards_[0].tensor.seed = 2;
  save(folder_ / "other");
  shards_[0].tensor.seed = 1;
  for (const char* kind : {"data", "index"}) {
    const Path file = files_in(path_, kind)[0];
    const std::string sound = contents_of(file);
    overwrite(file, sound.substr(0, sound.size() - 1));
    EXPECT_TRUE(is_error(load(), ErrorCode::kCorrupt, {file.filename(), "cut short"}));
    overwrite(file, contents_of(files_in(folder_ / "other", kind)[0]));
    EXPECT_TRUE(is_error(load(), ErrorCode::kCorrupt, {file.filename(), "checksum"}));
    std::filesystem::remove(file);
    EXPECT_TRUE(is_error(load(), ErrorCode::kCorrupt, {file.filename(), "missing"}));
    overwrite(file, sound);
  }
  std::filesystem::remove(path_ / "manifest");
  EXPECT_TRUE(is_error(load(), ErrorCode::kNotFound, {"never committed"}));
}

Bytes manifest_with(std::uint32_t version, const std::vector<std::string>& features) {
  flatbuffers::FlatBufferBuilder builder;
  const auto stored_features = builder.CreateVectorOfStrings(features);
  const auto id = builder.CreateString(std::string(32, 'a'));
  const auto routing = builder.CreateString("xxh3-64/range");
  const auto parts = builder.CreateVectorOfStructs(std::vector<fb::IndexPart>(1));
  fb::FinishManifestBuffer(
      builder, fb::CreateManifest(builder, version, stored_features, id, 1, routing, parts));
  Bytes bytes = finished_bytes(builder);
  const std::uint64_t sum = checksum(bytes);
  for (int i = 0; i < 8; ++i) bytes.push_back(static_cast<std::byte>(sum >> (8 * i)));
  return bytes;
}

TEST(Manifest, ANewerVersionOrAnUnknownFeatureIsRefusedByName) {
  EXPECT_EQ(native::decode_manifest(manifest_with(1, {})).ranks, 1);
  EXPECT_TRUE(fails([] { native::decode_manifest(manifest_with(2, {})); }, ErrorCode::kUnsupported,
                    {"version 2"}));
  EXPECT_TRUE(fails([] { native::decode_manifest(manifest_with(1, {"warp"})); },
                    ErrorCode::kUnsupported, {"'warp'"}));
}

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
