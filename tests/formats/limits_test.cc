// Structures whose checksums are right, and whose contents are crafted.

#include "formats/native/limits.h"

#include "codec/envelope.h"
#include "codec/value_codec.h"
#include "formats/native/footer.h"
#include "formats/native/index.h"
#include "formats/native/manifest.h"
#include "header_generated.h"
#include "index_generated.h"
#include "support/checks.h"
#include "tensor/key_codec.h"
#include "value_generated.h"

namespace shardkeep::test {
namespace {

testing::AssertionResult is_over(const std::function<void()>& work, const char* what) {
  return fails(work, ErrorCode::kUnsupported, {what, "the limit is"});
}

/// All its rows are one table.
Bytes index_of_copies(std::size_t rows, std::size_t key_bytes) {
  flatbuffers::FlatBufferBuilder builder;
  const std::string encoded = KeyCodec::encode(std::string(key_bytes, 'k'));
  const std::vector<std::uint8_t> key(encoded.begin(), encoded.end());
  const Dims shape = {0};
  const std::vector records(rows, fb::CreateRecordDirect(builder, &key, 0, 1, &shape));
  const std::vector<flatbuffers::Offset<fb::File>> files;
  fb::FinishIndexBuffer(builder,
                        fb::CreateIndexDirect(builder, kFormatVersion, nullptr, &records, &files));
  Bytes bytes = finished_bytes(builder);
  bytes.resize(bytes.size() + 1024);
  return bytes;
}

Record tensor(const Key& key, const Dims& shape, std::vector<shardkeep::Run> runs) {
  return {{key, EntryKind::kTensor, DType::kU8, shape, {}, std::move(runs)}};
}

void round_trip(const std::vector<Record>& records,
                const std::vector<native::DataFile>& files = {}) {
  join_records(native::decode_index(native::encode_index(records, files)).records);
}

TEST(Limits, EveryStructureRefusesANewerVersionOrAnUnknownFeatureByName) {
  const std::vector<std::pair<const char*, std::function<void(Bytes)>>> parsers = {
      {"SKMF",
       [](Bytes bytes) {
         const std::uint64_t sum = checksum(bytes);
         for (int i = 0; i < 8; ++i) bytes.push_back(static_cast<std::byte>(sum >> (8 * i)));
         native::decode_manifest(bytes);
       }},
      {"SKIX", [](const Bytes& bytes) { native::decode_index(bytes); }},
      {"SKFT", [](const Bytes& bytes) { native::decode_footer(bytes, 0); }},
      {"SKCP", [](const Bytes& bytes) { native::decode_page(bytes, 0, 0); }},
      {"SKVL", [](const Bytes& bytes) { decode_value(bytes); }}};
  for (const auto& parser : parsers) {
    const auto parse = [&](std::uint32_t version, const std::vector<std::string>& features) {
      flatbuffers::FlatBufferBuilder builder;
      builder.Finish(fb::CreateHeader(builder, version, builder.CreateVectorOfStrings(features)),
                     parser.first);
      parser.second(finished_bytes(builder));
    };
    EXPECT_TRUE(fails([&] { parse(2, {}); }, ErrorCode::kUnsupported, {"version 2"}));
    EXPECT_TRUE(fails([&] { parse(1, {"warp"}); }, ErrorCode::kUnsupported, {"'warp'"}));
    EXPECT_TRUE(fails([&] { parse(1, {}); }, ErrorCode::kCorrupt, {"malformed"}));
  }
}

TEST(Limits, LengthsAndCountsAreRefusedBeforeAnythingIsAllocated) {
  const std::string id(32, 'a');
  const std::int64_t huge = native::kMaxTableBytes + 1;
  EXPECT_TRUE(is_over([&] { native::decode_manifest(native::encode_manifest({id, 1, {{huge}}})); },
                      "index part"));
  EXPECT_TRUE(
      is_over([&] { round_trip({}, {{.length = huge, .footer_length = huge}}); }, "footer"));
  EXPECT_TRUE(
      is_over([] { native::decode_index(index_of_copies(native::kMaxRows + 1, 1)); }, "records"));
  EXPECT_TRUE(is_over([] { native::decode_index(index_of_copies(1, kMaxKeyBytes)); }, "key"));
  Record per_rank = tensor("rng", {1 << 23}, {{{{{0}, {1}}}, {{0, 1 << 23, 1}}}});
  per_rank.entry.kind = EntryKind::kPerRankValue;
  EXPECT_TRUE(is_over([&] { round_trip({per_rank}); }, "ranks"));
}

TEST(Limits, ASmallIndexCannotUnfoldIntoAHugeOne) {
  EXPECT_TRUE(fails([] { native::decode_index(index_of_copies(100'000, 16'000)); },
                    ErrorCode::kCorrupt, {"more than its own size"}));
  EXPECT_TRUE(is_over([] { round_trip({tensor("w", Dims(16, 2), {{{Box::whole(Dims(16, 1))}}})}); },
                      "axes"));

  std::vector records = {tensor("w", {2000}, {})};
  for (std::int64_t i = 0; i < 2000; ++i) {
    records[0].entry.runs.push_back({{{{i}, {1}}}});
    records.push_back(tensor(std::to_string(i), {2000}, {}));
    records.back().entry.tied_to = "w";
  }
  EXPECT_TRUE(is_over([&] { round_trip(records); }, "tied keys"));
}

TEST(Limits, AValueCannotBeNestedWithoutEnd) {
  const auto decode_nested = [](int depth) {
    flatbuffers::FlatBufferBuilder builder;
    auto node = fb::CreateNode(builder);
    for (int i = 1; i < depth; ++i)
      node = fb::CreateNode(builder, fb::Kind::List, 0, 0, builder.CreateVector(&node, 1));
    fb::FinishStoredValueBuffer(builder, fb::CreateStoredValue(builder, kFormatVersion, 0, node));
    decode_value(finished_bytes(builder));
  };
  decode_nested(kMaxValueDepth);
  EXPECT_TRUE(is_over([&] { decode_nested(kMaxValueDepth + 1); }, "nesting"));
  EXPECT_TRUE(fails([&] { decode_nested(100'000); }, ErrorCode::kCorrupt, {"nested too deep"}));
}

TEST(Limits, ASaveRefusesAKeyThatALoadWould) {
  const TempFolder folder;
  State state;
  state.set(std::string(kMaxKeyBytes, 'k'), 1);
  EXPECT_TRUE(is_over([&] { Checkpointer().save(state, folder / "a"); }, "bytes in a key"));
  EXPECT_TRUE(files_in(folder.path()).empty());
}

TEST(Printable, BytesThatAreNotTextAreEscapedAndTextIsNot) {
  EXPECT_EQ(printable("gewicht_ü_重み_😀"), "gewicht_ü_重み_😀");
  EXPECT_EQ(printable("\x9b|\xc0\x9b|\xed\xa0\x80|\xe2\x80"),
            R"(\x9b|\xc0\x9b|\xed\xa0\x80|\xe2\x80)");
}

}  // namespace
}  // namespace shardkeep::test
