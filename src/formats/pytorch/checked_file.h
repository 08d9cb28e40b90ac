#pragma once

// A zip archive has one CRC for a whole member, however large.

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "base/mutex.h"
#include "storage/derived_files.h"

namespace shardkeep::pytorch {

class CheckedFile;

/// The files that have been read in part, and not yet checked. Thread-safe.
class LateChecks {
 public:
  /// Reads and checks them. The error names neither file nor key.
  void finish();

 private:
  friend class CheckedFile;

  Mutex mutex_;
  std::set<std::shared_ptr<const CheckedFile>> pending_ GUARDED_BY(mutex_);
};

/// `contents`, whose reads throw kCorrupt unless it has the CRC `crc`. The first read goes through
/// all of it. With `late`, the CRC is instead put together from the reads, and the one that
/// completes it throws, or else `late->finish`.
SharedFile with_crc(SharedFile contents, std::string name, std::uint32_t crc, LateChecks* late);

}  // namespace shardkeep::pytorch
