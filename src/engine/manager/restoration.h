#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/load/retry.h"
#include "engine/manager/manager_impl.h"

namespace shardkeep {

/// Decides which steps one restore tries. The caller does the loading: it calls `next`, loads that
/// step, and calls `failed` and starts again, or else `finish`. `next` and `finish` are collective.
class Restoration {
 public:
  /// `manager` must outlive it.
  Restoration(ManagerImpl& manager, RestoreOptions options)
      : manager_(manager), options_(std::move(options)) {}

  /// Nothing if the run has no step yet. Throws if none is left to try.
  std::optional<std::int64_t> next();

  /// The folder of the step that `next` gave.
  Path path() const { return manager_.root() / folder_; }

  /// Throws unless it is worth calling `next` again.
  void failed(const Error& error, const LoadAttempt& attempt);

  RestoreReport finish(LoadReport loaded);

 private:
  [[noreturn]] void give_up(const Error& error) const;
  const native::Step* choose() const;
  void note_history();
  void refuse_mixture() const;
  void warn_of_unusable();

  ManagerImpl& manager_;
  const RestoreOptions options_;
  TierSurvey found_;
  std::string folder_;
  RestoreReport report_;
  std::vector<std::string> reasons_;   ///< Why steps were passed over.
  std::vector<LoadAttempt> spoilers_;  ///< The attempts that changed destinations.
  LoadRetry retry_{LoadRetry::Source::kRun};
};

}  // namespace shardkeep
