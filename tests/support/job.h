#pragma once

// Every process of `mpi_tests` runs every test. A test forms jobs of any size from the first ranks.

#include <functional>
#include <memory>

#include "comm/communicator.h"
#include "support/checks.h"

namespace shardkeep::test {

inline constexpr int kWorldSize = 8;

/// One rank of a job.
class Job {
 public:
  explicit Job(std::shared_ptr<Communicator> own, std::shared_ptr<Communicator> side);

  std::int64_t sum(std::int64_t number) const;

  /// Like `fails`, and also that every rank got the very same message.
  testing::AssertionResult all_fail(const std::function<void()>& work, ErrorCode code,
                                    const std::vector<std::string>& words) const;

  const int rank;
  const int size;
  const std::shared_ptr<Communicator> communicator;  ///< For the code under test.

  Checkpointer checkpointer;

 private:
  std::shared_ptr<Communicator> side_;
};

/// Runs `body` on the first `ranks` processes. All return when those have.
void on_ranks(int ranks, const std::function<void(Job&)>& body);

/// Whether `holds` on every process.
bool everywhere(bool holds);

/// A new path that is the same on every process.
Path new_shared_path();

}  // namespace shardkeep::test
