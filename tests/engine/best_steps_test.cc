#include <limits>

#include "support/checks.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

class BestSteps : public testing::Test {
 protected:
  using Numbers = std::vector<std::int64_t>;
  using Metrics = std::map<std::int64_t, double>;

  Manager manager(const ManagerOptions& options) { return {checkpointer_, root_, options}; }
  static Report save(Manager& run, int step, std::optional<double> metric,
                     const SaveOptions& options = {}) {
    return run.save(step, version(step).state, options, metric);
  }

  const TempFolder folder_;
  const Path root_ = folder_ / "run";
  Checkpointer checkpointer_{kSmall};
};

TEST_F(BestSteps, AreKeptBesideTheLatestAcrossRestarts) {
  int step = 0;
  for (const double loss : {5.0, 1.0, 4.0, 2.0, 3.0, 2.0, 6.0}) {
    Manager run = manager({.keep = 1, .keep_best = 2});
    ++step;
    run.save_async(step, version(step).state, {}, loss).wait();
  }
  Manager run = manager({.keep = 1, .keep_best = 2});
  EXPECT_EQ(run.metrics(), (Metrics{{2, 1}, {4, 2}, {7, 6}})) << "of equals, the earlier stays";
  EXPECT_EQ(run.best(), 2);
  EXPECT_EQ(manager({.best = ManagerOptions::Best::kMax}).best(), 7);
  EXPECT_EQ(save(run, 8, 0).removed_steps, (Numbers{4, 7}));
}

TEST_F(BestSteps, AStepWithNanOrNoMetricIsSavedButIsNeverTheBest) {
  Manager run = manager({.keep = 1, .keep_best = 1});
  EXPECT_EQ(save(run, 1, std::numeric_limits<double>::quiet_NaN()).warnings.size(), 1);
  EXPECT_EQ(run.best(), std::nullopt);
  EXPECT_EQ(save(run, 2, std::numeric_limits<double>::infinity()).removed_steps, Numbers{1});
  save(run, 3, {});
  EXPECT_EQ(save(run, 4, {}).removed_steps, Numbers{3});
  EXPECT_EQ(run.best(), 2);
}

TEST_F(BestSteps, AnOverwrittenStepLosesItsOldMetric) {
  Manager run = manager({.keep = 2, .keep_best = 1});
  save(run, 1, 2);
  save(run, 2, 3);
  save(run, 3, 4);
  save(run, 3, 1, {.overwrite = true});
  EXPECT_EQ(run.metrics(), (Metrics{{2, 3}, {3, 1}}));
}

TEST_F(BestSteps, AnAbandonedStepDoesNotCount) {
  Manager run = manager({.keep = 2, .keep_best = 1});
  save(run, 10, 2);
  save(run, 20, 1);
  Memory memory = blank_version();
  run.restore(memory.state, {.step = 10});
  EXPECT_EQ(save(run, 11, 3).removed_steps, Numbers{20});
  EXPECT_EQ(run.best(), 10);
}

TEST_F(BestSteps, OptionsThatMeanNothingAreRefused) {
  EXPECT_TRUE(
      fails([&] { manager({.keep_best = 1}); }, ErrorCode::kInvalidArgument, {"keeps all"}));
  EXPECT_TRUE(fails([&] { manager({.keep = 1, .keep_best = -1}); }, ErrorCode::kInvalidArgument,
                    {"negative"}));
}

}  // namespace
}  // namespace shardkeep::test
