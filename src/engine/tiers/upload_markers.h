#pragma once

// How the ranks of an upload talk. The job's communicator belongs to its saves, and may be gone by
// the time of the last upload, so they leave small files in the folder `uploads` of the root.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/backoff.h"
#include "formats/native/removal.h"
#include "shardkeep/error.h"

namespace shardkeep {

/// Rank 0 announces an upload. Each rank then reports to its parent in a tree, once it has heard
/// from its own children. A rank that is waited for shows now and then that it is alive.
class UploadMarkers {
 public:
  /// `job` is an id that all ranks have.
  UploadMarkers(std::shared_ptr<Storage> storage, const Path& root, std::string job, int rank,
                int ranks, Duration timeout);

  // `upload` is the number of one in the job, and `tick` is called while they wait.

  void announce(int upload, bool is_wanted);

  /// Returns whether it is wanted.
  bool await_announcement(int upload, const native::Tick& tick);

  /// Returns the first failure below this rank.
  std::optional<Error> await_children(int upload, const native::Tick& tick);

  void report(int upload, const std::optional<Error>& error);

  /// Call it often. It does not throw.
  void show_life(int upload);

  /// For a rank that has no more to do. It does not throw.
  void rest();

  /// For rank 0. Removes what this job's uploads have left, up to `upload`, and what is a day old.
  /// It does not throw.
  void clear(int upload);

 private:
  Path marker(int upload, int rank, std::string_view kind) const;
  Path life_of(int rank) const;
  void await(int upload, int rank, const std::function<bool()>& has_come, const native::Tick& tick);

  const std::shared_ptr<Storage> storage_;
  const Path folder_;
  const std::string job_;
  const int rank_;
  const int ranks_;
  const Duration timeout_;
  std::optional<Clock::time_point> busy_since_;  ///< Or since it last showed life.
  std::int64_t signs_of_life_ = 0;
  bool has_shown_life_ = false;
};

}  // namespace shardkeep
