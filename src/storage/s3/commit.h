#pragma once

// A commit is one conditional put.

#include <map>

#include "base/mutex.h"
#include "storage/s3/client.h"

namespace shardkeep::s3 {

/// Thread-safe.
class Committer {
 public:
  explicit Committer(Client& client) : client_(client) {}

  /// Finds out, once for each bucket, whether conditions are enforced. The object `path` exists,
  /// and may be written again with `bytes`.
  void probe(const Path& path, ByteSpan bytes);

  /// True until a probe shows otherwise.
  bool enforces_conditions(const Path& path);

  /// Puts `bytes` at `path` if that still has `version` or, for an empty one, does not exist.
  /// Throws kAlreadyExists only if they are not there, and no request in flight can yet put them
  /// there.
  void put_if(const Path& path, ByteSpan bytes, const std::string& version);

  /// See Storage::commit.
  void commit(const Proposal& proposal);

 private:
  bool exists(const Path& path);
  std::optional<Committed> read(const Path& path);
  void back_out(const Proposal& proposal);

  Client& client_;
  Mutex mutex_;
  std::map<std::string, bool> enforces_ GUARDED_BY(mutex_);  ///< By bucket.
};

}  // namespace shardkeep::s3
