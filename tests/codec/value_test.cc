#include <bit>
#include <set>

#include "codec/value_codec.h"
#include "support/checks.h"
#include "support/random.h"
#include "tensor/key_codec.h"

namespace shardkeep::test {
namespace {

Value random_value(int depth) {
  const auto items = [&] {
    Value::List list(pick(0, 3));
    for (Value& item : list) item = random_value(depth - 1);
    return list;
  };
  const std::int64_t number = pick(-(std::int64_t{1} << 61), std::int64_t{1} << 61);
  const Bytes bytes(pick(0, 20), static_cast<std::byte>(number));
  switch (pick(0, depth > 0 ? 9 : 6)) {
    case 0:
      return nullptr;
    case 1:
      return number % 2 == 0;
    case 2:
      return number;
    case 3:
      return Value::BigInteger{number < 0, bytes};
    case 4:
      return std::bit_cast<double>(number * 2);
    case 5:
      return text_of(bytes);
    case 6:
      return bytes;
    case 7:
      return items();
    case 8:
      return Value::Tuple{items()};
    default: {
      Value::Map map;
      for (const Value& key : items()) map.emplace_back(key, random_value(depth - 1));
      return map;
    }
  }
}

Value nested(int depth) { return depth == 1 ? Value() : Value(Value::List(1, nested(depth - 1))); }

TEST(Value, ComesBackWithTheSameTypesAndBits) {
  EXPECT_TRUE(for_random_cases(500, [] {
    const Value value = random_value(4);
    return decode_value(encode_value(value)) == value;
  }));
}

TEST(Value, WhatCanBeSavedCanBeReadHoweverDeep) {
  EXPECT_EQ(decode_value(encode_value(nested(kMaxValueDepth))), nested(kMaxValueDepth));
  EXPECT_TRUE(fails([] { encode_value(nested(kMaxValueDepth + 1)); }, ErrorCode::kInvalidArgument,
                    {"nested"}));
}

TEST(Value, TypesThatLookAlikeStayDifferent) {
  const Value::List values = {
      1,  true,    1.0,     "1", Value::List(), Value::Tuple(), Value::Map(),
      "", Bytes(), nullptr, 0.0, -0.0};
  for (const Value& value : values)
    EXPECT_EQ(std::ranges::count(values, value), 1) << value.to_string();
}

TEST(Value, IntegersAreReadOnlyAsTypesThatHoldThem) {
  constexpr std::uint64_t kLargest = std::numeric_limits<std::uint64_t>::max();
  EXPECT_EQ(Value(kLargest).as<std::uint64_t>(), kLargest);
  EXPECT_EQ(Value(7U), Value(7));
  EXPECT_TRUE(fails([] { Value(kLargest).as<std::int64_t>(); }, ErrorCode::kMismatch, {}));
  EXPECT_TRUE(fails([] { Value(-1).as<unsigned>(); }, ErrorCode::kMismatch, {"-1"}));
  EXPECT_TRUE(fails([] { Value(300).as<std::uint8_t>(); }, ErrorCode::kMismatch, {"300"}));
}

TEST(Key, StepsKeepTheirTypes) {
  const std::set<Key> keys = {"a.25", Key("a").child("25"), Key("a").child(25),
                              Key("a").child(25, Key::Step::Kind::kListIndex),
                              Key("a").child(25, Key::Step::Kind::kTupleIndex)};
  EXPECT_EQ(keys.size(), 5);
  for (const Key& key : keys) {
    EXPECT_EQ(key.to_string(), "a.25");
    EXPECT_EQ(KeyCodec::decode(KeyCodec::encode(key)), key);
    EXPECT_TRUE(fails([&] { KeyCodec::decode(KeyCodec::encode(key) + '\0'); }, ErrorCode::kCorrupt,
                      {"cut short"}));
  }
}

TEST(Checksum, IsXxh3) {
  EXPECT_EQ(checksum({}), 0x2d06800538d394c2U);  // The reference's value for no bytes.
}

}  // namespace
}  // namespace shardkeep::test
