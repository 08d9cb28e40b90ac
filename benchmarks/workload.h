#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>

#include "device/staging_pool.h"
#include "shardkeep/state.h"

namespace shardkeep::bench {

inline constexpr double kMiB = 1 << 20;
inline constexpr double kGiB = 1 << 30;

struct Run {
  int rank;
  int ranks;
  std::filesystem::path folder;  ///< New, and removed at the end.
  double gibibytes;
};

/// This rank's rows of a Llama-shaped model in BF16 and its two Adam moments in F32, with random
/// contents. Layers are added until the whole job has about `gibibytes`: 2 gives 333 tensors.
class Workload {
 public:
  Workload(double gibibytes, int rank, int ranks);

  /// All of this rank's tensors, end to end, in whole pages.
  std::span<std::byte> bytes() const { return memory_.memory(); }

  /// Prints a line on rank 0.
  void describe(const Run& run) const;

  State state;
  std::int64_t job_bytes = 0;

 private:
  StagingPool memory_;
};

/// The whole of a benchmark's `main`, for the arguments FOLDER [GIBIBYTES].
int run_benchmark(int argc, char** argv, const std::function<void(const Run&)>& body);

/// The greatest of the ranks' numbers. It is also a barrier, and does not spin.
double greatest(double number);

}  // namespace shardkeep::bench
