// What the Python package asks of the engine beyond its public calls.

#include "engine/load/opening.h"

#include "device/device.h"
#include "engine/engine.h"
#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

class Driving : public testing::Test {
 protected:
  const std::vector<Shard> shards_ = {whole({"w", DType::kF32, {6, 4}})};
  TempFolder folder_;
  const Path path_ = folder_ / "c";
  Engine engine_ = {single_process(), posix_storage(), {.staging_bytes = 4 << 20}};
};

TEST_F(Driving, ALoadThatFollowsAnInventoryRefusesAnyOtherSave) {
  engine_.save(Memory::filled(shards_).state, path_);
  const Inventory inventory = engine_.take_inventory(path_);
  ASSERT_EQ(inventory.entries.size(), 1);
  EXPECT_EQ(inventory.entries[0].shape, (Dims{6, 4}));

  Memory loaded = Memory::blank(shards_);
  LoadAttempt attempt;
  const auto load = [&] { engine_.load_once(loaded.state, path_, {}, inventory.version, attempt); };
  load();
  EXPECT_TRUE(loaded.is_exact());
  engine_.save(Memory::filled(shards_).state, path_, {.overwrite = true});
  EXPECT_TRUE(fails(load, ErrorCode::kReplaced, {"was replaced"}));
  EXPECT_FALSE(attempt.modified);
}

TEST_F(Driving, AnInterruptedSaveLeavesNothingAndTheNextWorks) {
  std::vector<std::byte> row(1 << 20);
  State endless;
  endless.add("w", {row.data(), DType::kU8, {1 << 14, 1 << 20}, {0, 1}});
  const auto interrupt = [&, once = true](const Progress& progress) mutable {
    if (progress.phase == "write" && std::exchange(once, false)) engine_.interrupt(true);
  };
  EXPECT_TRUE(fails([&] { engine_.save(endless, path_, {.observer = {interrupt}}); },
                    ErrorCode::kInterrupted, {"while writing"}));
  EXPECT_TRUE(files_in(folder_.path()).empty());
  EXPECT_EQ(engine_.save(Memory::filled(shards_).state, path_).bytes, 96);
}

TEST_F(Driving, AViewOnADeviceThatNobodyLentIsRefused) {
  float number = 0;
  State state;
  state.add("w", {.data = &number, .location = {kLentMemory}});
  EXPECT_TRUE(fails([&] { engine_.save(state, path_); }, ErrorCode::kInvalidArgument, {"'w'"}));
}

}  // namespace
}  // namespace shardkeep::test
