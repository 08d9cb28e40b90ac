#pragma once

// A small state in numbered versions, so that a test can ask which one a checkpoint holds.

#include <optional>

#include "engine/manager/manager_impl.h"
#include "support/model.h"

namespace shardkeep::test {

inline constexpr int kNothing = 0;
inline constexpr Options kSmall = {.staging_bytes = 4 << 20, .threads = 1};

/// One rank's part of a version, which is positive: the tensors "a", "b" and "c", and the value
/// "version".
Memory version(int number, int rank = 0, int ranks = 1);

/// Places to load that into.
Memory blank_version(int rank = 0, int ranks = 1);

/// Which version was loaded. It throws if that is a mixture.
int version_in(const Memory& loaded, int rank = 0, int ranks = 1);

/// Loads `path` in one process. kNothing if it holds no checkpoint; any other error is thrown.
int version_at(Engine& engine, const Path& path);

inline ManagerImpl manager_of(Engine& engine, const Path& root,
                              const ManagerOptions& options = {}) {
  return {[&]() -> Engine& { return engine; }, root, options};
}

}  // namespace shardkeep::test
