#pragma once

// A sanitizer makes a test ten times as slow. So scripts/test gives it a sample of the cases that
// the release build runs in full, and scripts/soak gives it all of them.

#include <cstdint>
#include <random>

namespace shardkeep::test {

/// SHARDKEEP_TEST_SEED, or 1.
std::uint64_t test_seed();

/// One case in so many is run: SHARDKEEP_TEST_SAMPLE, or 1.
int sample_interval();

/// Chooses the cases of a sweep. The choice depends only on the seed.
class Sampler {
 public:
  explicit Sampler(int interval = sample_interval()) : interval_(interval) {}

  /// How far it is to the next case to run: `interval` on average, and at least 1.
  int step() { return 1 + static_cast<int>(random_() % (2 * interval_ - 1)); }

  /// The number of the first case to run, counting from 0.
  int first() { return static_cast<int>(random_() % interval_); }

  /// Whether to run a case.
  bool takes() { return first() == 0; }

 private:
  int interval_;
  std::mt19937_64 random_{test_seed()};
};

}  // namespace shardkeep::test
