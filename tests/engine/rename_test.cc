#include "support/checks.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

class RenamedLoad : public testing::Test {
 protected:
  RenamedLoad() {
    State state;
    state.set(Key("encoder").child("depth"), 1);
    state.set(Key("encoder").child("width"), 2);
    state.set("step", 3);
    checkpointer_.save(state, path_);
  }

  State load(const std::vector<Key>& keys, std::map<Key, Key> rename = {}) {
    State state;
    for (const Key& key : keys) state.set(key, 0);
    checkpointer_.load(state, path_, {.rename = std::move(rename)});
    return state;
  }

  const Key depth_ = Key("encoder").child("depth");
  const Key width_ = Key("encoder").child("width");
  const TempFolder folder_;
  const Path path_ = folder_ / "saved";
  Checkpointer checkpointer_{kSmall};
};

TEST_F(RenamedLoad, CanSwapKeys) {
  const State state = load({depth_, width_}, {{depth_, width_}, {width_, depth_}});
  EXPECT_EQ(state.get<int>(depth_), 2);
  EXPECT_EQ(state.get<int>(width_), 1);
}

TEST_F(RenamedLoad, IsStrictByTheNewKeys) {
  EXPECT_EQ(load({"depth"}, {{depth_, "depth"}}).get<int>("depth"), 1);
  EXPECT_TRUE(fails([&] { load({depth_, width_}, {{"step", Key("encoder").child("step")}}); },
                    ErrorCode::kMismatch, {"'step' is stored, but no rank asks"}));
}

TEST_F(RenamedLoad, DoesNotFindAKeyUnderItsOldName) {
  EXPECT_TRUE(fails([&] { load({"step"}, {{"step", "epoch"}}); }, ErrorCode::kMismatch,
                    {"'step' is renamed to something else"}));
}

TEST_F(RenamedLoad, RefusesToGiveTwoKeysOneName) {
  EXPECT_TRUE(fails([&] { load({"size"}, {{depth_, "size"}, {width_, "size"}}); },
                    ErrorCode::kInvalidArgument, {"gives both", "'size'"}));
}

TEST_F(RenamedLoad, AMissingKeyComesWithTheNearestStoredOne) {
  EXPECT_TRUE(
      fails([&] { load({"steps"}); }, ErrorCode::kMismatch, {"nearest stored key is 'step'"}));
  EXPECT_TRUE(fails([&] { load({"encoder.width"}); }, ErrorCode::kMismatch,
                    {"is 'encoder.width', which has other steps"}));
}

}  // namespace
}  // namespace shardkeep::test
