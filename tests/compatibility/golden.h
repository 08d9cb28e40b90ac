#pragma once

// What the checkpoints in golden/v1 hold.

#include <map>
#include <string>
#include <vector>

#include "support/model.h"

namespace shardkeep::test::golden {

inline constexpr int kRanks = 4;

inline std::vector<Tensor> plain_tensors() {
  std::vector<Tensor> tensors = {{"grid", DType::kF32, {8, 6}, 1},
                                 {"uneven", DType::kBF16, {3, 7, 2}, 2},
                                 {"scalar", DType::kF64, {}, 3},
                                 {"empty", DType::kI32, {0, 5}, 4},
                                 {"chunked", DType::kU8, {33, 4096}, 5, 1}};
  for (std::uint8_t number = 0; number < 22; ++number) {
    tensors.push_back({"dtype " + std::to_string(number), DType{number}, {4, 8}, number});
  }
  return tensors;
}

inline Key nested_key() {
  using Kind = Key::Step::Kind;
  return Key("a.b").child(-25).child("25").child(1, Kind::kListIndex).child(2, Kind::kTupleIndex);
}

inline Value every_kind_of_value() {
  return Value::Map{{"list", Value::List{nullptr, true, -7, 0.1, "t\xc3\xa9xt", Bytes(3)}},
                    {25, Value::Tuple{{Value::BigInteger{true, Bytes(9, std::byte{1})}}}}};
}

inline std::vector<Tensor> compressed_tensors() {
  return {{"bytes", DType::kI32, {1000}, 1, kTame},
          {"half", DType::kBF16, {30, 101}, 2, 0x83ff},
          {"single", DType::kF32, {1001}, 3, 0x83ff'0000},
          {"double", DType::kF64, {500}, 4, 0x800f'ffff'0000'0001},
          {"noise", DType::kF32, {200}, 5},
          {"zeros", DType::kF32, {512, 1024}, 6, 0}};
}

inline std::vector<Tensor> cascade_tensors() {
  return {{"half", DType::kBF16, {165, 101}, 1, 0x83ff},
          {"single", DType::kF32, {1001}, 2, 0x81ff'ff00}};
}

/// The first was saved element by element.
inline std::vector<Tensor> large_index_tensors() {
  std::vector<Tensor> tensors = {{"zoned", DType::kU8, {50, 50}, 1}};
  for (std::uint64_t i = 0; i < 20; ++i) {
    tensors.push_back({std::string(10'000, 'k') + std::to_string(i), DType::kU8, {2}, i});
  }
  return tensors;
}

}  // namespace shardkeep::test::golden
