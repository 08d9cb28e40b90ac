#include <nvtx3/nvToolsExt.h>

#include <thread>

#include "engine/engine.h"
#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/model.h"

namespace {

thread_local std::vector<std::string>
    nvtx_marks;  // Blocking calls make them on the calling thread.

nvtxRangeId_t start_range(const char* name) {
  nvtx_marks.emplace_back(name);
  return 1;
}
void end_range(nvtxRangeId_t /*id*/) { nvtx_marks.emplace_back("end"); }

int attach(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangeStartA] = reinterpret_cast<NvtxFunctionPointer>(start_range);
  *table[NVTX_CBID_CORE_RangeEnd] = reinterpret_cast<NvtxFunctionPointer>(end_range);
  return 1;
}

}  // namespace

// This is how a profiler that is linked into a program attaches to NVTX.
[[maybe_unused]] const bool attached = (InitializeInjectionNvtx2_fnptr = attach) != nullptr;

namespace shardkeep::test {
namespace {

class Observing : public testing::Test {
 protected:
  static std::vector<std::string> phases_of(const Report& report) {
    std::vector<std::string> names;
    for (const Report::Phase& phase : report.phases) {
      EXPECT_TRUE(phase.time.count() > 0 && phase.time < report.blocked);
      names.push_back(phase.name);
    }
    return names;
  }

  TempFolder folder_;
  Path path_ = folder_ / "checkpoint";
  Memory memory_ = Memory::filled({whole({"w", DType::kF64, {1024, 1024}})});
  Checkpointer checkpointer_{{.staging_bytes = 4 << 20}};
};

TEST_F(Observing, EveryCallReportsItsBytesPhasesAndPool) {
  const Report saved = checkpointer_.save(memory_.state, path_);
  const Report loaded = checkpointer_.load(memory_.state, path_);
  const Report gathered = checkpointer_.gather(memory_.state);
  EXPECT_EQ(phases_of(saved), (std::vector<std::string>{"plan", "write", "commit"}));
  EXPECT_EQ(phases_of(loaded), (std::vector<std::string>{"plan", "read"}));
  EXPECT_EQ(phases_of(gathered), (std::vector<std::string>{"plan", "transfer"}));
  for (const Report& report : {saved, loaded, gathered}) {
    EXPECT_EQ(report.bytes, 8 << 20);
    EXPECT_TRUE(report.pool_peak >= 512 << 10 && report.pool_peak <= 4 << 20) << report.pool_peak;
  }
}

TEST_F(Observing, ProgressRisesToItsTotalWhileBytesMove) {
  Engine engine(single_process(),
                faulty_storage([](auto /*operation*/, const Path& /*path*/, std::int64_t bytes) {
                  std::this_thread::sleep_for(std::chrono::milliseconds(bytes >> 14));
                }),
                {.staging_bytes = 4 << 20});
  Dims bytes;
  const auto note = [&](const Progress& progress) {
    if (progress.phase != "write") return;
    EXPECT_EQ(progress.total_bytes, 8 << 20);
    bytes.push_back(progress.bytes);
  };
  engine.save(memory_.state, path_, {.observer = {.progress = note}});
  ASSERT_GE(bytes.size(), 3);
  EXPECT_TRUE(std::ranges::is_sorted(bytes) && bytes.front() == 0 && bytes.back() == 8 << 20);
}

TEST_F(Observing, TheLogHearsOfFailuresAndOfACallbackThatThrew) {
  std::map<LogLevel, std::vector<std::string>> log;
  const Observer observer = {
      [](const Progress& /*progress*/) { throw std::runtime_error("oops"); },
      [&](LogLevel level, std::string_view line) { log[level].emplace_back(line); }};
  const Report report = checkpointer_.save(memory_.state, path_, {.observer = observer});
  ASSERT_EQ(report.warnings.size(), 1);
  EXPECT_EQ(log[LogLevel::kWarning], report.warnings);
  EXPECT_EQ(log[LogLevel::kInfo].size(), 3);
  const auto error =
      error_from([&] { checkpointer_.save(memory_.state, path_, {.observer = observer}); });
  EXPECT_EQ(log[LogLevel::kError], std::vector<std::string>{error->what()});
}

TEST_F(Observing, AProfilerSeesEachPhaseAsAnNvtxRange) {
  nvtx_marks.clear();
  checkpointer_.save(memory_.state, path_);
  EXPECT_EQ(nvtx_marks,
            (std::vector<std::string>{"shardkeep save: plan", "end", "shardkeep save: write", "end",
                                      "shardkeep save: commit", "end"}));
}

}  // namespace
}  // namespace shardkeep::test
