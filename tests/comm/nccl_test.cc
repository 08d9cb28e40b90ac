#include "shardkeep/nccl.h"

#include "device/gpu.h"
#include "device/simulator/nccl.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

/// Every rank has a simulated device of its own.
class OnDevices : public GpuTest {
 protected:
  OnDevices() { use_simulated_nccl(); }

  static void expect_only_own_device(const Job& job) {
    const DriverLog log = simulator()->take_log();
    EXPECT_EQ(log.violations, std::vector<std::string>());
    EXPECT_EQ(log.device_allocations + log.contexts_made, 0);
    for (int device = 0; device < kSimulatedDevices; ++device) {
      EXPECT_EQ(log.calls_on_device[device] > 0, device == job.rank) << "device " << device;
    }
  }

  void save(const std::vector<Shard>& shards) const {
    on_ranks(1,
             [&](Job& job) { job.checkpointer.save(Memory::filled(shards).state, checkpoint_); });
  }

  const Path checkpoint_ = new_shared_path();
  const Path wires_ = new_shared_path();
};

TEST_F(OnDevices, EightRanksEachTouchOnlyTheirOwnDeviceAndAllocateNothing) {
  const Tensor split = {"split", DType::kF32, {300, 400}};
  const Tensor replicated = {"replicated", DType::kBF16, {500, 300}};
  on_ranks(8, [&](Job& job) {
    Gpu gpu(job.rank);
    const State saved =
        gpu.upload(Memory::filled({part_of(split, 0, job.rank, 8), whole(replicated)}));
    Memory loaded = Memory::blank({part_of(split, 1, job.rank, 8), whole(replicated)});
    State state = gpu.upload(loaded);
    const std::int64_t free = memory_info(Location::cuda(job.rank)).free;
    simulator()->take_log();
    {
      Checkpointer checkpointer = std::move(job.checkpointer);
      Saving saving = checkpointer.save_async(saved, checkpoint_, {.lazy = true});
      saving.wait_staged();
      saving.wait();
      checkpointer.load(state, checkpoint_, {.replicas = LoadOptions::Replicas::kReadOnce});
      const GatheredTensors gathered = checkpointer.gather(state, {.dst = 5});
      EXPECT_TRUE(job.rank != 5 || holds_tensor(gathered.tensors.at("split"), split));
      EXPECT_EQ(memory_info(Location::cuda(job.rank)).free, free);
    }
    expect_only_own_device(job);
    gpu.download(loaded);
    EXPECT_TRUE(loaded.is_exact());
  });
}

TEST_F(OnDevices, NcclServesWhatItsGroupHoldsDenselyAndTheHostServesTheRest) {
  const Tensor split = {"split", DType::kF64, {4096, 2100}};
  const Tensor everywhere = {"everywhere", DType::kF32, {50, 60}};
  const Tensor strided = {"strided", DType::kF32, {40, 30}};
  save({whole(split), whole(everywhere), whole(strided)});
  for (const bool blocking : {true, false}) {
    on_ranks(4, [&](Job& job) {
      const int group = job.rank % 2;  // Of ranks 2 and 0, or 3 and 1, in that order.
      ncclComm comm = {wires_ / fmt::format("{}-{}", group, blocking), 1 - job.rank / 2, 2,
                       job.rank, blocking};
      Shard odd_one = part_of(strided, 0, group, 2);
      if (job.rank >= 2) odd_one.arrangement.order = {1, 0};
      Gpu gpu(job.rank);
      Memory memory = Memory::blank({part_of(split, 0, group, 2), whole(everywhere), odd_one});
      State state = gpu.upload(memory);
      simulator()->take_log();
      const LoadReport report =
          Checkpointer(std::move(job.checkpointer))
              .load(state, checkpoint_, {.transport = nccl::transport(&comm, {group + 2, group})});
      expect_only_own_device(job);
      gpu.download(memory);
      EXPECT_TRUE(memory.is_exact());
      EXPECT_EQ(comm.bytes, 2048 * 2100 * 8);
      EXPECT_GE(comm.broadcasts, 2) << "both members read a share";
      EXPECT_LT(job.sum(report.bytes), 4096 * 2100 * 9);
    });
  }
}

TEST_F(OnDevices, AnNcclErrorOrAHangReachesAllAndAsksForAnAbort) {
  const std::vector shards = {whole({"w", DType::kF32, {100, 100}})};
  save(shards);
  for (const bool hang : {false, true}) {
    on_ranks(2, [&](Job& job) {
      ncclComm comm = {wires_ / std::to_string(static_cast<int>(hang)), job.rank, 2, job.rank};
      comm.async_error = !hang && job.rank == 1 ? 6 : 0;
      Gpu gpu(job.rank);
      State state = gpu.upload(Memory::blank(shards));
      Checkpointer checkpointer(job.communicator, {.timeout = std::chrono::seconds(2)});
      LoadOptions options = {.transport = nccl::transport(&comm)};
      options.observer.progress = [&](const Progress& now) {
        simulator()->hang(hang && job.rank == 1 && now.phase != "plan" && now.phase != "read");
      };
      const auto load = [&] { checkpointer.load(state, checkpoint_, options); };
      EXPECT_TRUE(job.all_fail(
          load, hang ? ErrorCode::kTimeout : ErrorCode::kDevice,
          {"rank 1", hang ? "broadcasting" : "simulated NCCL error", "abort", "were modified"}));
      comm.aborted = true;
      simulator()->hang(false);
      checkpointer.load(state, checkpoint_);
    });
  }
}

TEST_F(OnDevices, MembersThatDoNotFitTheCommunicatorAreRefused) {
  on_ranks(2, [&](Job& job) {
    ncclComm comm = {wires_, job.rank, 2, job.rank};
    State state;
    for (const std::vector<int>& members : {std::vector{1, 0}, std::vector{0, 1, 2}}) {
      const auto load = [&] {
        job.checkpointer.load(state, checkpoint_, {.transport = nccl::transport(&comm, members)});
      };
      EXPECT_TRUE(
          job.all_fail(load, ErrorCode::kInvalidArgument, {"NCCL communicator", "members"}));
    }
  });
}

}  // namespace
}  // namespace shardkeep::test
