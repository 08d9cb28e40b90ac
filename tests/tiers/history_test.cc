// Real ranks, whose node dies at any moment, against a plain model of what they have been promised.

#include <atomic>
#include <random>

#include "support/cluster.h"
#include "support/job.h"
#include "support/sampler.h"

namespace shardkeep::test {
namespace {

/// From its operation number `last` on, a rank can no longer reach any storage.
Hook dying_at(int last, std::atomic<int>& count) {
  return [last, &count](std::string_view operation, const Path& /*path*/, std::int64_t /*bytes*/) {
    const bool only_looks = operation == "status" || operation == "read" || operation == "close";
    if (!only_looks) ++count;
    if (count >= last) fail(ErrorCode::kStorage, "the node is dead");
  };
}

void lose_node(const Path& base, int node) {
  on_ranks(1,
           [&](Job& /*job*/) { std::filesystem::remove_all(base / fmt::format("node-{}", node)); });
}

/// Loads each step of the root without the nodes. A version is 100 times its step, or a little
/// more.
void expect_whole_root(const Path& base) {
  on_ranks(1, [&](Job& job) {
    Engine engine(job.communicator, posix_storage(), kSmall);
    for (const std::int64_t step : steps_in(base / "root"))
      EXPECT_EQ(version_at(engine, base / "root" / native::step_name(step)) / 100, step);
  });
}

TEST(TieredHistory, EachNodeIsLostAtEachPointOfASaveAnUploadAndRetention) {
  constexpr int kRanks = 3;
  const ManagerOptions options = {.keep = 1};
  Sampler sampler(4 * sample_interval());
  for (int victim = 0; victim < kRanks; ++victim) {
    bool has_died = true;
    for (int last = 1 + sampler.first(); has_died; last += sampler.step()) {
      const Path base = new_shared_path();
      bool is_saved = true;
      bool is_spared = true;
      on_ranks(kRanks, [&](Job& job) {
        std::atomic<int> count = INT_MIN;
        TieredRank own(job.communicator, base, job.rank, options,
                       job.rank == victim ? dying_at(last, count) : Hook());
        own.save(1, 100);
        own.manager.wait_uploaded();
        count = 0;
        is_saved = !error_from([&] { own.save(2, 200); });
        error_from([&] { own.manager.wait_uploaded(); });
        is_spared = count < last;
      });
      has_died = !everywhere(is_spared);
      lose_node(base, victim);
      expect_whole_root(base);
      on_ranks(kRanks, [&](Job& job) {
        TieredRank own(job.communicator, base, job.rank, options);
        EXPECT_EQ(own.restore(), is_saved ? 200 : 100) << victim << " at " << last;
        own.save(3, 300);
        own.manager.wait_uploaded();
        EXPECT_EQ(own.manager.steps(), Steps{3});
      });
    }
  }
}

struct Model {
  int latest = kNothing;    ///< The version that was last committed,
  int uploaded = kNothing;  ///< and the last that is known to be in the root.
  int nodes_lost = 0;       ///< Since that commit.
};

TEST(TieredHistory, RandomJobsRestoreTheLastCommitOrElseNothingOlderThanTheLastUpload) {
  for (int history = 0; history < 16; history += sample_interval()) {
    std::mt19937_64 random(test_seed() + history);
    const auto pick = [&](int least, int most) {
      return least + static_cast<int>(random() % (most - least + 1));
    };
    const Path base = new_shared_path();
    const ManagerOptions options = {
        .keep = pick(0, 3), .incremental = pick(0, 1) == 1, .upload_every = pick(1, 4)};
    Model model;
    for (int attempt = 1; attempt <= 6; ++attempt) {
      SCOPED_TRACE(fmt::format("history {}, job {}", history, attempt));
      std::vector<int> nodes = {0, 1, 2, 3};
      for (int more = pick(0, 3); more > 0; --more) nodes.push_back(pick(0, 3));
      std::ranges::shuffle(nodes, random);
      const int saves = pick(1, 4);
      const int death = attempt > 1 && pick(0, 1) == 1 ? pick(1, 120) : INT_MAX;
      const int victim = pick(0, 3);
      const bool rolls_back = pick(0, 3) == 0;
      const bool uploads = attempt == 1 || pick(0, 2) == 0;
      on_ranks(static_cast<int>(nodes.size()), [&](Job& job) {
        std::atomic<int> count = INT_MIN;
        TieredRank own(job.communicator, base, nodes[job.rank], options,
                       nodes[job.rank] == victim ? dying_at(death, count) : Hook());
        const int restored = own.restore();
        if (model.nodes_lost < 2) {
          EXPECT_EQ(restored, model.latest);
        }
        EXPECT_TRUE(model.uploaded <= restored || model.uploaded % 100 < restored % 100);
        const bool goes_back = rolls_back && restored != kNothing;
        const int start = goes_back ? own.restore({.step = own.manager.steps()[0]}) : restored;
        int step = start / 100;
        count = 0;
        error_from([&] {
          for (int i = 0; i < saves; ++i) {
            ++step;
            const int number = 100 * step + attempt;
            own.manager.save_async(step, version(number, job.rank, job.size).state).wait();
            model.latest = number;
            model.nodes_lost = 0;
            if (goes_back) model.uploaded = std::min(model.uploaded, start);
          }
          if (!uploads) return;
          own.manager.upload_latest();
          own.manager.wait_uploaded();
          model.uploaded = model.latest;
        });
      });
      on_ranks(kWorldSize, [&](Job& job) {
        for (int* const figure : {&model.latest, &model.uploaded, &model.nodes_lost})
          *figure = static_cast<int>(job.sum(job.rank == 0 ? *figure : 0));
      });
      for (int more = death < INT_MAX ? pick(1, 2) : 0; more > 0; --more, ++model.nodes_lost)
        lose_node(base, more == 1 ? victim : pick(0, 3));
      expect_whole_root(base);
    }
  }
}

}  // namespace
}  // namespace shardkeep::test
