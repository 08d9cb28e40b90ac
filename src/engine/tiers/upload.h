#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/staging_pool.h"
#include "engine/pipeline/monitor.h"
#include "engine/tiers/earlier_copies.h"
#include "engine/tiers/upload_markers.h"
#include "formats/native/commit.h"
#include "formats/native/retention.h"

namespace shardkeep {

/// What became of one try at an upload on one rank. Only rank 0 knows more than its own error.
struct UploadOutcome {
  static auto fields(auto& self) {
    return std::tie(self.root_id, self.warnings, self.removed_steps);
  }

  std::optional<Error> error = {};
  std::string root_id = {};  ///< Of the step in the root. Empty if a later save has ruled it out.
  std::vector<std::string> warnings = {};
  std::vector<std::int64_t> removed_steps = {};
};

/// One try at sending a local step to the root. All ranks make the same ones in the same order.
struct Upload {
  bool has_ended() const { return outcome.wait_for(Duration(0)) == std::future_status::ready; }

  int number = 0;  ///< In the job, from 1.
  Path source;
  native::Manifest manifest;
  std::vector<native::StepFile> files;  ///< That this rank sends.
  native::Retention retention;
  bool overwrite = false;
  bool keep_others = true;
  /// The ranks then do their parts without waiting for rank 0, which may end much later than they.
  bool is_at_exit = false;

  std::atomic<bool> is_cancelled = false;
  std::promise<UploadOutcome> promise;
  std::shared_future<UploadOutcome> outcome = promise.get_future();
};

/// Carries out one rank's uploads, one at a time. In the root a step is an ordinary checkpoint,
/// with the same files under a save id of its own, so no two tries get in each other's way.
class UploadWorker {
 public:
  struct Job {
    std::shared_ptr<Storage> storage;
    Path root;
    std::string run_id;
    std::string id;
    int rank = 0;
    int ranks = 1;
    Duration timeout = {};
    bool is_incremental = false;
  };

  explicit UploadWorker(Job job);

  /// It does not throw.
  UploadOutcome run(const Upload& upload, Monitor& monitor);

  /// Call it when no upload is waiting.
  void rest();

 private:
  void confirm_root();
  void lead(const Upload& upload, UploadOutcome& outcome);
  void follow(const Upload& upload);
  bool is_wanted(const Upload& upload, native::Retention& retention, UploadOutcome& outcome);
  void send_files(const Upload& upload);
  void count_files(const Upload& upload);
  void remove(const native::Leftovers& leftovers, UploadOutcome& outcome);
  Error blame(const Error& error) const;

  const Job job_;
  Storage& storage_;
  UploadMarkers markers_;
  StagingPool buffer_;  ///< Its own, since a save may need all of the job's pool meanwhile.
  EarlierCopies earlier_;
  bool has_seen_root_ = false;

  // Of the current upload.
  native::Tick tick_;
  Path folder_;
  std::string id_;
};

}  // namespace shardkeep
