#include "support/sampler.h"

#include <algorithm>
#include <cstdlib>
#include <string>

namespace shardkeep::test {
namespace {

std::uint64_t number_or_one(const char* variable) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return text == nullptr ? 1 : std::stoull(text);
}

}  // namespace

std::uint64_t test_seed() { return number_or_one("SHARDKEEP_TEST_SEED"); }

int sample_interval() {
  return std::max(static_cast<int>(number_or_one("SHARDKEEP_TEST_SAMPLE")), 1);
}

}  // namespace shardkeep::test
