#pragma once

#include <cstdint>
#include <optional>

#include "shardkeep/error.h"

namespace shardkeep {

/// The error of a background save, until the caller has been told of it. If that never happens,
/// the error is printed when the process exits, and an exit status of 0 becomes 1.
class UnreportedFailure {
 public:
  explicit UnreportedFailure(const Error& error);

  /// The error, if this is the first call on it or any copy. Thread-safe.
  std::optional<Error> report() const;

  /// Prints all that this process has not reported, and returns whether there were any. It is for
  /// a process that ends without running its exit handlers.
  static bool print_all();

 private:
  std::uint64_t number_;
};

}  // namespace shardkeep
