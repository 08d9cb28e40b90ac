#include "engine/pipeline/pipeline.h"

#include <atomic>
#include <cstring>
#include <future>
#include <numeric>

#include "support/checks.h"

namespace shardkeep::test {
namespace {

/// A copy that happens only when it is waited for.
class LateWrite final : public Fence {
 public:
  explicit LateWrite(const Batch& batch) : batch_(batch) {}
  void wait() override { std::memcpy(batch_.buffer.data(), &batch_.blocks[0].item, 8); }

 private:
  const Batch& batch_;
};

/// Sends the numbers below `count`, one in each batch.
class Numbers final : public Batcher, public Source, public Sink {
 public:
  Batch next(std::int64_t target_bytes) override {
    hook("next", sent);
    Batch batch;
    if (sent < count) batch.add({sent++, DType::kU64, {}}, target_bytes);
    return batch;
  }
  Fences fill(Batch& batch, std::span<std::byte> /*scratch*/) override {
    hook("fill", batch.blocks[0].item);
    Fences fences;
    fences.push_back(std::make_unique<LateWrite>(batch));
    if (batch.blocks[0].item % 3 == 0) wait_for(fences);
    return fences;
  }
  Fences take(Batch& batch, std::span<std::byte> /*scratch*/) override {
    hook("take", batch.blocks[0].item);
    std::memcpy(&batch.blocks[0].checksum, batch.buffer.data(), 8);
    return {};
  }
  void append(std::span<const Batch* const> batches) override {
    for (const Batch* batch : batches) {
      hook("append", batch->blocks[0].item);
      received.push_back(batch->blocks[0].checksum);
    }
  }

  void run(int threads, Staging::Pace pace = Staging::Pace::kDeep) {
    Bytes memory(8 << 20);
    run_pipeline(*this, *this, *this, {.memory = memory, .threads = threads, .pace = pace},
                 monitor);
  }

  std::function<void(std::string_view, std::size_t)> hook = [](std::string_view, std::size_t) {};
  std::size_t count = 2000;
  std::size_t sent = 0;
  std::vector<std::size_t> received;
  Monitor monitor;
};

TEST(Pipeline, KeepsTheOrderAndWaitsForFencesWithAnyNumberOfThreads) {
  for (const int threads : {1, 2, 5, 100}) {
    for (const auto pace :
         {Staging::Pace::kCached, Staging::Pace::kDeep, Staging::Pace::kFillFirst}) {
      Numbers numbers;
      numbers.run(threads, pace);
      std::vector<std::size_t> expected(numbers.count);
      std::iota(expected.begin(), expected.end(), 0);
      EXPECT_EQ(numbers.received, expected);
      EXPECT_EQ(numbers.monitor.bytes(), 8 * numbers.count);
    }
  }
}

TEST(Pipeline, LaterBatchesAreCopiedAndChecksummedWhileOneIsBeingWritten) {
  Numbers numbers;
  std::promise<void> taken;
  numbers.hook = [&](std::string_view stage, std::size_t number) {
    if (stage == "take" && number == 4) taken.set_value();
    if (stage == "append" && number == 0) {
      EXPECT_EQ(taken.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
    }
  };
  numbers.run(2);
}

TEST(Pipeline, AnErrorInAnyStageStopsItSoon) {
  for (const std::string failing : {"next", "fill", "take", "append"}) {
    Numbers numbers;
    numbers.hook = [&](std::string_view stage, std::size_t number) {
      if (stage == failing && number == 100) fail(ErrorCode::kStorage, "in {}", stage);
    };
    EXPECT_TRUE(fails([&] { numbers.run(3); }, ErrorCode::kStorage, {failing}));
    EXPECT_LT(numbers.sent, 120);
  }
}

TEST(Pipeline, CancellingStopsIt) {
  Numbers numbers;
  numbers.hook = [&](std::string_view /*stage*/, std::size_t number) {
    if (number == 100) numbers.monitor.cancel();
  };
  EXPECT_TRUE(fails([&] { numbers.run(3); }, ErrorCode::kInternal, {"interrupted"}));
  EXPECT_LT(numbers.sent, 120);
}

}  // namespace
}  // namespace shardkeep::test
