// These need the simulated driver's log, its faults or its many devices.

#include <thread>

#include "device/gpu.h"
#include "engine/engine.h"
#include "support/faulty_storage.h"

namespace shardkeep::test {
namespace {

class SimulatedCuda : public GpuTest {
 protected:
  void SetUp() override {
    ASSERT_NE(simulator(), nullptr) << "put the simulator on LD_LIBRARY_PATH";
  }

  /// What the driver saw during `work`.
  static DriverLog log_of(const std::function<void()>& work) {
    EXPECT_TRUE(simulator()->take_log().violations.empty());
    work();
    DriverLog log = simulator()->take_log();
    EXPECT_EQ(log.violations, std::vector<std::string>());
    return log;
  }

  std::vector<Shard> shards_ = {
      whole({"w", DType::kF64, {600, 700}}),
      {{"t", DType::kF32, {40, 30}}, {{0, 0}, {40, 30}}, {.order = {1, 0}}}};
};

TEST_F(SimulatedCuda, TensorsOnDeviceThreeTouchNoOtherAndAllocateNothingFromAnyThread) {
  Gpu gpu(3);
  State state = gpu.upload(Memory::filled(shards_));
  const DriverLog log = log_of([&] {
    Checkpointer checkpointer;
    checkpointer.save(state, path_);
    std::jthread([&, moved = std::move(checkpointer)]() mutable {
      moved.save(state, path_, {.overwrite = true});
      moved.load(state, path_);
    });
  });
  EXPECT_EQ(std::ranges::count(log.calls_on_device, 0), kSimulatedDevices - 1);
  EXPECT_GT(log.copies, 0);
  EXPECT_EQ(log.contexts_made + log.device_allocations + log.pageable_copies, 0);
  EXPECT_EQ(log.pins, 1);
}

TEST_F(SimulatedCuda, HostTensorsMakeNoDriverCall) {
  Memory memory = Memory::filled(shards_);
  const DriverLog log = log_of([&] {
    Checkpointer checkpointer;
    checkpointer.save(memory.state, path_);
    checkpointer.load(memory.state, path_);
  });
  EXPECT_EQ(log.calls, 0);
}

TEST_F(SimulatedCuda, OneStateMaySpanDevicesAndTheHost) {
  const Tensor tensor = {"w", DType::kF32, {90, 100}};
  Gpu one(1);
  Gpu two(2);
  Memory host = Memory::filled({part_of(tensor, 0, 0, 3)});
  for (const State& part : {one.upload(Memory::filled({part_of(tensor, 0, 1, 3)})),
                            two.upload(Memory::filled({part_of(tensor, 0, 2, 3)}))}) {
    host.state.add("w", part.shards()[0].view, part.shards()[0].placement);
  }
  Checkpointer checkpointer;
  EXPECT_EQ(log_of([&] { checkpointer.save(host.state, path_); }).pageable_copies, 0);
  Memory loaded = Memory::blank({whole(tensor)});
  checkpointer.load(loaded.state, path_);
  EXPECT_TRUE(loaded.is_exact());

  View astray = one.upload(Bytes(4));
  astray.location.stream = two.stream();
  host.state.add("astray", astray);
  EXPECT_TRUE(fails([&] { checkpointer.save(host.state, folder_ / "other"); },
                    ErrorCode::kInvalidArgument, {"'astray'", "stream"}));
}

TEST_F(SimulatedCuda, AChunkIsOneCopyAndNarrowRowsAreNotCopiedOneByOne) {
  Gpu gpu(0);
  Checkpointer checkpointer;
  const auto copies = [&](const Shard& shard) {
    const State state = gpu.upload(Memory::filled({shard}));
    return log_of([&] { checkpointer.save(state, path_, {.overwrite = true}); }).copies;
  };
  const Tensor matrix = {"w", DType::kF32, {1024, 1024}};
  EXPECT_EQ(copies(whole(matrix)), 32);
  EXPECT_LE(copies({matrix, Box::whole(matrix.shape), {.order = {1, 0}}}), 32);
  EXPECT_LE(copies({matrix, Box::whole(matrix.shape), {.steps = {1, 2}}}), 32);
}

TEST_F(SimulatedCuda, IfPinningFailsTheSaveGoesOnAndSaysSo) {
  Gpu gpu(0);
  const State state = gpu.upload(Memory::filled(shards_));
  Checkpointer checkpointer;
  simulator()->inject("cuMemHostRegister", 0, CUDA_ERROR_OUT_OF_MEMORY);
  const Report report = checkpointer.save(state, path_);
  ASSERT_EQ(report.warnings.size(), 1);
  EXPECT_NE(report.warnings[0].find("CUDA_ERROR_OUT_OF_MEMORY"), std::string::npos);
  Memory loaded = Memory::blank(shards_);
  checkpointer.load(loaded.state, path_);
  EXPECT_TRUE(loaded.is_exact());
}

TEST_F(SimulatedCuda, AFailureOfAnyDriverCallIsReportedAndLeavesNoCopyInFlight) {
  Gpu gpu(0);
  Memory memory = Memory::filled(shards_);
  State state = gpu.upload(memory);
  const int idle = simulator()->resources();
  int failures = 0;
  for (int skip = 0, struck = 1; struck == 1; ++skip) {
    std::filesystem::remove_all(path_);
    {
      Checkpointer checkpointer({.staging_bytes = 4 << 20});
      simulator()->inject("", skip, CUDA_ERROR_LAUNCH_FAILED);
      const auto error = error_from([&] {
        checkpointer.save(state, path_);
        checkpointer.load(state, path_);
      });
      struck = simulator()->disarm() ? 0 : 1;
      failures += error ? 1 : 0;
      ASSERT_TRUE(!error || is_error(error, ErrorCode::kDevice, {"(719)"})) << error->what();
    }
    ASSERT_EQ(simulator()->resources(), idle) << skip;
  }
  EXPECT_GT(failures, 50);
  gpu.download(memory);
  EXPECT_TRUE(memory.is_exact());
}

TEST_F(SimulatedCuda, AContextThatCannotBeMadeCurrentIsReported) {
  Gpu gpu(0);
  const State state = gpu.upload(Memory::filled(shards_));
  simulator()->inject("cuCtxPushCurrent", 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  EXPECT_TRUE(
      fails([&] { Checkpointer().save(state, path_); }, ErrorCode::kDevice, {"cuCtxPushCurrent"}));
}

TEST_F(SimulatedCuda, AHungDeviceTimesOut) {
  Gpu gpu(0);
  const State state = gpu.upload(Memory::filled(shards_));
  Checkpointer checkpointer({.timeout = std::chrono::seconds(1)});
  simulator()->hang(true);
  EXPECT_TRUE(fails([&] { checkpointer.save(state, path_); }, ErrorCode::kTimeout, {"1 s"}));
  simulator()->hang(false);
  checkpointer.save(state, folder_ / "later");
  Memory loaded = Memory::blank(shards_);
  checkpointer.load(loaded.state, folder_ / "later");
  EXPECT_TRUE(loaded.is_exact());
}

TEST_F(SimulatedCuda, ADeviceThatWakesAfterItsTimeoutSpoilsNoLaterSave) {
  Gpu gpu(0);
  const State on_device = gpu.upload(Memory::blank(shards_));
  const auto wake = [](std::string_view operation, const Path& file, std::int64_t /*bytes*/) {
    if (operation == "append" && file.parent_path().filename() == "host")
      simulator()->run_everything();
  };
  {
    Engine engine(single_process(), faulty_storage(wake), {.timeout = std::chrono::seconds(1)});
    simulator()->hang(true);
    EXPECT_TRUE(fails([&] { engine.save(on_device, path_); }, ErrorCode::kTimeout, {}));
    engine.save(Memory::filled(shards_).state, folder_ / "host");
    simulator()->hang(false);
  }
  Memory loaded = Memory::blank(shards_);
  Checkpointer().load(loaded.state, folder_ / "host");
  EXPECT_TRUE(loaded.is_exact());
  EXPECT_EQ(simulator()->forget_pins(), 1) << "the first pool was given up";
}

TEST_F(SimulatedCuda, TheFreeMemoryOfADeviceIsAskedOfThatDeviceAlone) {
  Gpu gpu(2);
  gpu.upload(Bytes(1000));
  const DriverLog log = log_of([] {
    const MemoryInfo info = memory_info(Location::cuda(2));
    EXPECT_EQ(info.total - info.free, 1000);
  });
  EXPECT_EQ(std::ranges::count(log.calls_on_device, 0), kSimulatedDevices - 1);
  const auto ask_unused = [] {
    EXPECT_TRUE(
        fails([] { memory_info(Location::cuda(0)); }, ErrorCode::kDevice, {"no primary context"}));
  };
  EXPECT_EQ(log_of(ask_unused).contexts_made, 0);
}

TEST_F(SimulatedCuda, ReleaseUnpinsThePoolUntilTheNextCall) {
  Gpu gpu(0);
  State state = gpu.upload(Memory::filled(shards_));
  Checkpointer checkpointer;
  checkpointer.save(state, path_);
  const int held = simulator()->resources();
  checkpointer.release();
  EXPECT_EQ(simulator()->resources(), held - 1);
  EXPECT_EQ(log_of([&] { checkpointer.load(state, path_); }).pins, 1);
}

TEST_F(SimulatedCuda, TheSimulatorCatchesWhatItIsFor) {
  Gpu gpu(0);
  const View view = gpu.upload(Bytes(8, std::byte{1}));
  const auto address = reinterpret_cast<CUdeviceptr>(view.data);
  Bytes host(9);
  gpu.use([&] {
    CUDA(cuMemcpyDtoHAsync, host.data(), address, 8, gpu.stream());
    EXPECT_NE(host[0], std::byte{1}) << "the copy is late";
    CUDA(cuStreamSynchronize, gpu.stream());
    EXPECT_EQ(host[0], std::byte{1});
    EXPECT_TRUE(
        error_from([&] { CUDA(cuMemcpyDtoHAsync, host.data(), address, 9, gpu.stream()); }));
  });
  EXPECT_TRUE(error_from([&] { CUDA(cuMemcpyDtoHAsync, host.data(), address, 8, gpu.stream()); }));
  EXPECT_EQ(simulator()->take_log().violations.size(), 2);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(host[0] = *static_cast<volatile std::byte*>(view.data), "");
}

}  // namespace
}  // namespace shardkeep::test
