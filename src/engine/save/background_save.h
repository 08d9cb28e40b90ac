#pragma once

#include <future>
#include <memory>
#include <optional>

#include "engine/process_identity.h"
#include "engine/save/save.h"
#include "engine/save/unreported_failure.h"

namespace shardkeep {

/// The rest of a save that has begun, on a thread of its own. See Saving for the contract. Until
/// `finish` has returned, the group belongs to that thread.
class BackgroundSave {
 public:
  /// Returns once what must be captured at once has been. `start` is when the caller called.
  BackgroundSave(ProcessGroup& group, std::shared_ptr<Save> save, Clock::time_point start);
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;

  /// `finish` must have been called.
  ~BackgroundSave() = default;

  bool done();
  void wait_staged() noexcept;
  Report wait();

  /// Waits, and keeps the result for `wait`.
  void finish() noexcept;

  /// After `finish`, if the save has failed.
  const std::optional<UnreportedFailure>& failure() const { return failure_; }

  /// Whether this is a forked child, where the thread does not exist.
  bool is_orphan() const { return process_.is_forked(); }

 private:
  bool has_ended(Clock::duration patience) const;

  ProcessGroup& group_;
  const ProcessIdentity process_;
  std::shared_ptr<Save> save_;  ///< Null once finished.
  std::future<Report> running_;
  bool staged_ = false;
  Clock::duration blocked_ = {};
  Report report_;
  std::optional<Error> error_;
  std::optional<UnreportedFailure> failure_;
};

}  // namespace shardkeep
