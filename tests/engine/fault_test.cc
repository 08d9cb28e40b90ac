#include <atomic>
#include <future>
#include <map>
#include <mutex>

#include "engine/engine.h"
#include "support/faulty_storage.h"
#include "support/job.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

using std::chrono_literals::operator""ms;

/// Long enough that a busy machine is not taken for a stall.
constexpr Options kImpatient = {.timeout = 2000ms};

std::vector<Shard> shards_of(const Job& job, std::uint64_t seed = 1) {
  return {part_of({"w", DType::kF32, {12, 5}, seed}, 0, job.rank, job.size)};
}

bool holds(Job& job, const Path& path, std::uint64_t seed) {
  Memory memory = Memory::blank(shards_of(job, seed));
  job.checkpointer.load(memory.state, path);
  return job.sum(memory.is_exact() ? 1 : 0) == job.size;
}

TEST(Fault, AFailureOfAnyStorageCallHasOneOutcomeAndLosesNothing) {
  const Path path = new_shared_path();
  on_ranks(2, [&](Job& job) {
    std::atomic<int> countdown = -1;
    Engine engine(
        job.communicator,
        faulty_storage([&](auto /*operation*/, const Path& /*path*/, std::int64_t /*bytes*/) {
          if (countdown-- == 0) fail(ErrorCode::kStorage, "injected");
        }),
        {});
    std::uint64_t seed = 1;
    engine.save(Memory::filled(shards_of(job, seed)).state, path);
    for (const int victim : {0, 1}) {
      for (int step = 0, struck = 1; struck == 1; ++step) {
        const std::vector<Path> before = files_in(path);
        countdown = job.rank == victim ? step : -1;
        const Memory memory = Memory::filled(shards_of(job, seed + 1));
        const auto error =
            error_from([&] { engine.save(memory.state, path, {.overwrite = true}); });
        struck = static_cast<int>(job.sum(job.rank == victim && countdown < 0 ? 1 : 0));
        ASSERT_EQ(job.sum(error ? 1 : 0) % job.size, 0);
        const bool in_doubt = error && is_error(error, ErrorCode::kStorage, {"either"});
        if (error && !in_doubt) {
          EXPECT_TRUE(
              is_error(error, ErrorCode::kStorage, {fmt::format("rank {}", victim), "injected"}));
          EXPECT_EQ(files_in(path), before);
        }
        if (!error || (in_doubt && holds(job, path, seed + 1))) ++seed;
        ASSERT_TRUE(holds(job, path, seed)) << "step " << step << " of rank " << victim;
      }
    }
  });
}

TEST(Fault, EverythingIsDurableBeforeTheManifestAppears) {
  const Path path = new_shared_path();
  on_ranks(1, [&](Job& job) {
    std::vector<std::string> log;
    Engine engine(
        job.communicator,
        faulty_storage([&](std::string_view operation, const Path& file, std::int64_t /*bytes*/) {
          if (!operation.starts_with("sync") && operation != "rename") return;
          const std::string name = file == path.parent_path() ? "parent" : file.filename();
          log.push_back(fmt::format("{} {}", operation, name.substr(0, name.find('-'))));
        }),
        {});
    engine.save(Memory::filled(shards_of(job)).state, path);
    EXPECT_EQ(log, (std::vector<std::string>{"sync data", "sync index", "sync_folder parent",
                                             "sync pending", "sync_folder checkpoint",
                                             "rename manifest", "sync_folder checkpoint"}));
  });
}

TEST(Fault, AStuckRankIsNamedAndItsThreadTouchesNothingLater) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    job.checkpointer.save(Memory::filled(shards_of(job)).state, path);
    std::promise<void> release;
    const std::shared_future<void> released = release.get_future();
    Engine engine(
        job.communicator,
        faulty_storage([&](std::string_view operation, const Path& file, std::int64_t bytes) {
          if (job.rank == 1 && operation == "read" && is_named(file, "data") && bytes == 80)
            released.wait();
        }),
        kImpatient);
    Memory abandoned = Memory::blank(shards_of(job));
    EXPECT_TRUE(job.all_fail([&] { engine.load(abandoned.state, path); }, ErrorCode::kTimeout,
                             {"rank 1", "no progress for 2 s", "reading its data"}));
    release.set_value();
    Memory memory = Memory::blank(shards_of(job));
    engine.load(memory.state, path);
    EXPECT_TRUE(memory.is_exact());
    EXPECT_TRUE(job.rank != 1 || abandoned.is_blank());
  });
}

TEST(Fault, ASlowRankIsWaitedForBeyondTheTimeout) {
  const Path path = new_shared_path();
  on_ranks(2, [&](Job& job) {
    Options options = kImpatient;
    options.staging_bytes = 4 << 20;
    Engine engine(
        job.communicator,
        faulty_storage([&](std::string_view operation, const Path& file, std::int64_t bytes) {
          if (job.rank == 1 && operation == "append" && is_named(file, "data")) {
            std::this_thread::sleep_for(300ms * bytes / (1 << 20));
          }
        }),
        options);
    const Memory memory =
        Memory::filled({part_of({"w", DType::kF64, {4096, 1024}}, 0, job.rank, 2)});
    EXPECT_EQ(engine.save(memory.state, path).bytes, 16 << 20);
  });
}

TEST(Fault, FilesThatAppearLateAreWaitedForButPrivateDisksFailTheSave) {
  for (const int denials : {5, 1'000'000}) {
    const Path path = new_shared_path();
    on_ranks(2, [&](Job& job) {
      std::atomic<int> asked = 0;
      Engine engine(
          job.communicator,
          faulty_storage([&](std::string_view operation, const Path& file, std::int64_t /*bytes*/) {
            if (operation == "status" && is_named(file, "data") && asked++ < denials)
              fail(ErrorCode::kNotFound, "not yet");
          }),
          kImpatient);
      const auto save = [&] { engine.save(Memory::filled(shards_of(job)).state, path); };
      if (denials == 5) {
        save();
        EXPECT_TRUE(holds(job, path, 1));
      } else {
        EXPECT_TRUE(job.all_fail(save, ErrorCode::kStorage, {"not shared", "which rank 1 wrote"}));
        EXPECT_FALSE(std::filesystem::exists(path));
      }
    });
  }
}

TEST(Fault, StorageThatShowsTheFolderAndOtherRanksFilesTwoSecondsLateStillCommits) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    std::mutex mutex;
    std::map<Path, Clock::time_point> first_asked;
    const auto lag = [&](std::string_view operation, const Path& file, std::int64_t /*bytes*/) {
      const bool is_others =
          file == path
              ? job.rank != 0
              : is_named(file, "data") && !file.string().ends_with(fmt::format("-{}", job.rank));
      if (operation != "status" || !is_others) return;
      const std::lock_guard lock(mutex);
      if (Clock::now() - first_asked.try_emplace(file, Clock::now()).first->second < 2000ms) {
        fail(ErrorCode::kNotFound, "not yet");
      }
    };
    Engine(job.communicator, faulty_storage(lag), {})
        .save(Memory::filled(shards_of(job)).state, path);
    EXPECT_TRUE(holds(job, path, 1));
  });
}

TEST(Fault, ARenameWhoseReplyWasLostIsStillACommit) {
  for (const bool overwrite : {false, true}) {
    const Path path = new_shared_path();
    on_ranks(2, [&](Job& job) {
      const auto repeat = [&](std::string_view operation, const Path& file,
                              std::int64_t /*bytes*/) {
        if (operation == "rename") std::filesystem::copy(files_in(path, "pending")[0], file);
        if (operation == "rename" && overwrite)
          std::filesystem::remove(files_in(path, "pending")[0]);
      };
      Engine(job.communicator, faulty_storage(repeat), {})
          .save(Memory::filled(shards_of(job)).state, path, {.overwrite = overwrite});
      EXPECT_TRUE(holds(job, path, 1));
    });
  }
}

TEST(Fault, APrivateDiskFailsTheSaveEvenOnARankThatHasNothingToWrite) {
  const Path path = new_shared_path();
  on_ranks(8, [&](Job& job) {
    Engine engine(
        job.communicator,
        faulty_storage([&](auto /*operation*/, const Path& /*file*/, std::int64_t /*bytes*/) {
          if (job.rank == 2) fail(ErrorCode::kNotFound, "not mounted");
        }),
        kImpatient);
    State state;
    state.set("step", 1);
    EXPECT_TRUE(job.all_fail([&] { engine.save(state, path); }, ErrorCode::kStorage,
                             {"rank 2", "not shared"}));
  });
}

/// Goes dead for good when told to.
class Mortal final : public Communicator {
 public:
  explicit Mortal(std::shared_ptr<Communicator> real) : real_(std::move(real)) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  void minimum(std::span<std::uint64_t> numbers, Duration timeout) override {
    line().minimum(numbers, timeout);
  }
  std::uint64_t sum(std::uint64_t number, Duration timeout) override {
    return line().sum(number, timeout);
  }
  void broadcast(Bytes& bytes, int root, Duration timeout) override {
    line().broadcast(bytes, root, timeout);
  }
  std::vector<Message> exchange(std::vector<Message> outgoing, Duration timeout) override {
    return line().exchange(std::move(outgoing), timeout);
  }

  int ranks_on_host() const override { return real_->ranks_on_host(); }
  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    line().transfer(to, sent, from, received, timeout);
  }

  std::atomic<bool> dead = false;

 private:
  Communicator& line() const {
    if (dead) fail(ErrorCode::kCommunication, "the line is dead");
    return *real_;
  }

  std::shared_ptr<Communicator> real_;
};

TEST(Fault, LostContactIsAnUnknownOutcomeThatDeletesNothingAndEndsTheCheckpointer) {
  const Path path = new_shared_path();
  on_ranks(2, [&](Job& job) {
    const auto line = std::make_shared<Mortal>(job.communicator);
    Engine engine(line,
                  faulty_storage([&](std::string_view operation, const Path& /*file*/,
                                     std::int64_t /*bytes*/) {
                    if (job.rank == 1 && operation == "close") line->dead = true;
                  }),
                  kImpatient);
    const Memory memory = Memory::filled(shards_of(job));
    const auto save = [&] { engine.save(memory.state, path); };
    EXPECT_TRUE(fails(save, ErrorCode::kCommunication, {"outcome is unknown"}));
    job.sum(0);
    EXPECT_EQ(files_in(path, "data").size(), 2);
    EXPECT_TRUE(fails(save, ErrorCode::kCommunication, {"out of use"}));
  });
}

}  // namespace
}  // namespace shardkeep::test
