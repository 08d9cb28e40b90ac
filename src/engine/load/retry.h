#pragma once

#include <cstdint>

#include "shardkeep/error.h"

namespace shardkeep {

/// Decides whether a load starts again after another job has replaced or removed its checkpoint.
class LoadRetry {
 public:
  enum class Source : std::uint8_t {
    kPath,  ///< It is read afresh, unless a destination has changed already.
    kRun,   ///< A step is chosen afresh. The restore keeps account of what has changed.
  };

  explicit LoadRetry(Source source) : source_(source) {}

  /// Follows each attempt that failed with `code`.
  bool allows(ErrorCode code, bool has_modified) {
    const bool may_help = source_ == Source::kPath
                              ? code == ErrorCode::kReplaced && !has_modified
                              : code == ErrorCode::kReplaced || code == ErrorCode::kNotFound;
    return may_help && ++retries_ <= kMostRetries;
  }

 private:
  static constexpr int kMostRetries = 3;

  Source source_;
  int retries_ = 0;
};

}  // namespace shardkeep
