#pragma once

// Nodes that are folders, and jobs on them.

#include <functional>
#include <vector>

#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/versions.h"

namespace shardkeep::test {

using Steps = std::vector<std::int64_t>;

/// One rank of a job with a local tier. It fails the test if it looks into another node's folder.
class TieredRank {
 public:
  /// `base` has the folders "root" and "node-N".
  TieredRank(const std::shared_ptr<Communicator>& communicator, const Path& base, int node,
             ManagerOptions options, Hook hook = {}, const Options& limits = kSmall);

  /// Saves the version with the number of the step, unless another is given.
  Report save(int step, std::optional<int> number = {}, const SaveOptions& options = {});

  /// Returns the version that was loaded, and keeps the report in `restored`.
  int restore(const RestoreOptions& options = {});

  const int rank;
  const int ranks;
  Engine engine;
  ManagerImpl manager;
  RestoreReport restored;
};

/// Runs jobs of simulated ranks, which talk as Python's do.
class Cluster {
 public:
  /// `nodes` has the node of each rank. The Manager is not closed, so the job ends as by a crash.
  void run(const std::vector<int>& nodes, const std::function<void(TieredRank&)>& body) const;

  /// The version that a new job on `nodes` restores.
  int restore(const std::vector<int>& nodes, const Steps& lost = {}) const;

  Path root() const { return base / "root"; }
  Path node(int number) const { return base / fmt::format("node-{}", number); }
  void lose(int number) const { std::filesystem::remove_all(node(number)); }

  /// The files of a node that are in a step, and whose names start with `prefix`.
  std::vector<Path> files_on(int number, const std::string& prefix) const;

  TempFolder base;
  ManagerOptions options = {.upload_every = 1000};
  Hook hook;
};

/// The steps that a Manager without a local tier finds.
Steps steps_in(const Path& root);

/// Whether one of the warnings has all of `words`.
testing::AssertionResult warns(const Report& report, const std::vector<std::string>& words);

}  // namespace shardkeep::test
