// Usage: fuzz --list | --seeds
//        SHARDKEEP_FUZZ=TARGET fuzz [LIBFUZZER_OPTION...] CORPUS_FOLDER|INPUT
// scripts/fuzz runs it. Whatever the input, listing, verifying and loading must end, within their
// memory, with success or an Error that is fit to print and does not blame Shardkeep itself.

#include <cstdlib>
#include <fstream>

#include "cli/list.h"
#include "convert/verify.h"
#include "formats/native/index.h"
#include "fuzz/targets.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

void require(bool holds, std::string_view what) {
  if (holds) return;
  fmt::print(stderr, "fuzz: {}\n", printable(what));
  std::abort();
}

void require_printable(std::string text) {
  std::erase(text, '\n');
  require(printable(text) == text, text);
}

/// Any other exception ends the program.
bool succeeds(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    require(code != ErrorCode::kInternal && code != ErrorCode::kCommunication &&
                code != ErrorCode::kOutOfMemory,
            error.what());
    require_printable(error.what());
    return false;
  }
}

class Fuzzer {
 public:
  explicit Fuzzer(FuzzTarget target) : target_(std::move(target)) {}

  /// Returns whether all of it could be read.
  bool run(const std::string& input) {
    disk_->reset(target_.embed(input));
    Checkpoint checkpoint;
    Verdict verdict;
    const bool opens = succeeds([&] { checkpoint = open_checkpoint(*disk_, kFuzzPath); });
    if (opens) {
      succeeds([&] { require_printable(cli::list_as_table(checkpoint)); });
      succeeds([&] { verdict = verify(checkpoint); });
      for (const std::string& fault : verdict.faults) require_printable(fault);
    }
    // A load finds its way through an index by itself, and stops at other faults than a tool does.
    // It is slow, and shares its reader of data files with the tools, so it gets only some of
    // those.
    const bool is_chosen = target_.name == "index" || target_.name == "manifest" ||
                           std::hash<std::string>()(input) % 8 == 0;
    if (is_chosen && (opens ? checkpoint.format == Format::kShardkeep : has_index(input))) {
      Memory memory = blank_version();
      memory.state.set_per_rank("own", nullptr);
      succeeds([&] {
        engine_.load(memory.state, kFuzzPath,
                     {.strict = false, .per_rank = LoadOptions::PerRank::kAll});
      });
    }
    return opens && verdict.damaged.empty();
  }

  void check_seeds() {
    require(!target_.seeds.empty(), "there is no seed");
    for (const std::string& seed : target_.seeds) require(run(seed), "a seed is not sound");
  }

  void plant_seeds(const Path& corpus) {
    check_seeds();
    for (std::size_t i = 0; i < target_.seeds.size(); ++i) {
      std::ofstream(corpus / fmt::format("seed-{}", i), std::ios::binary) << target_.seeds[i];
    }
  }

 private:
  bool has_index(const std::string& input) const {
    const Bytes aligned(bytes_of(input).begin(), bytes_of(input).end());
    return target_.name == "index" && !error_from([&] { native::decode_index(aligned); });
  }

  const FuzzTarget target_;
  const std::shared_ptr<SimulatedDisk> disk_ = std::make_shared<SimulatedDisk>();
  Engine engine_ = {single_process(), disk_, kSmall};
};

Fuzzer* fuzzer = nullptr;

void start(const std::string& last_argument) {
  const char* wanted = std::getenv("SHARDKEEP_FUZZ");  // NOLINT(concurrency-mt-unsafe)
  for (const FuzzTarget& target : fuzz_targets()) {
    if (last_argument == "--list") fmt::print("{}\n", target.name);
    if (last_argument == "--seeds") Fuzzer(target).check_seeds();
    if (wanted != nullptr && target.name == wanted) fuzzer = new Fuzzer(target);
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (last_argument == "--list" || last_argument == "--seeds") std::exit(0);
  require(fuzzer != nullptr, "set SHARDKEEP_FUZZ to one of the targets of --list");
  if (std::filesystem::is_directory(last_argument)) fuzzer->plant_seeds(last_argument);
}

}  // namespace
}  // namespace shardkeep::test

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  shardkeep::test::start((*argv)[*argc - 1]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shardkeep::test::fuzzer->run({reinterpret_cast<const char*>(data), size});
  return 0;
}
