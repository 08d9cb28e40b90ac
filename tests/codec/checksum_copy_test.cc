#include "codec/checksum_copy.h"

#include <gtest/gtest.h>

#include <memory>
#include <random>

#include "codec/checksum.h"
#include "shardkeep/value.h"
#include "support/targets.h"
#include "tensor/views.h"

namespace shardkeep::test {
namespace {

/// A source of `shape`, and a destination with `strides` that begins `shift` bytes into a line.
struct StridedCopy {
  StridedCopy(const Dims& shape, const Dims& strides, std::size_t shift = 0)
      : source(volume(shape) + 1), room(1 << 20), expected(room.size()) {
    std::mt19937 random(source.size());
    for (std::byte& byte : source) byte = static_cast<std::byte>(random());
    start = -reinterpret_cast<std::uintptr_t>(room.data()) % 64 + shift;
    from = dense_view(&source[1], DType::kU8, shape);
    to = {&room[start], DType::kU8, shape, strides};
    copy_elements({&expected[start], DType::kU8, shape, strides}, from);
  }

  bool can_be_done() const {
    const CopyPlan plan(to, from);
    return can_copy_with_checksum(plan, plan.run);
  }

  void expect_right() {
    SCOPED_TRACE(to_string(to.shape));
    ASSERT_TRUE(can_be_done());
    const CopyPlan plan(to, from);
    EXPECT_EQ(copy_with_checksum(plan, plan.run), checksum(ByteSpan(source).subspan(1)));
    EXPECT_TRUE(room == expected);
  }

  Bytes source;
  Bytes room;
  Bytes expected;
  std::size_t start;
  View from;
  View to;
};

TEST(ChecksumCopy, ItGivesTheLibrarysChecksumWhereverRunsAndBlocksEnd) {
  for_each_instruction_set([] {
    for (std::int64_t stripes = 8; stripes <= 33; ++stripes) {
      StridedCopy({2 + stripes % 3, 64 * stripes}, {4096, 1}).expect_right();
      StridedCopy({64 * (248 + stripes)}, {1}).expect_right();
    }
    StridedCopy({5, 7, 576}, {640, 4096, 1}).expect_right();
    StridedCopy({3}, {1}, 5).expect_right();
  });
}

TEST(ChecksumCopy, ItDeclinesWhatIsNotWholeLines) {
  EXPECT_FALSE(StridedCopy({4, 1024}, {4096, 1}, 16).can_be_done());
  EXPECT_FALSE(StridedCopy({4, 1024}, {4104, 1}).can_be_done());
  EXPECT_FALSE(StridedCopy({4, 1032}, {4096, 1}).can_be_done());
  EXPECT_FALSE(StridedCopy({64, 64}, {1, 64}).can_be_done());
}

}  // namespace
}  // namespace shardkeep::test
