#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "shardkeep/key.h"
#include "shardkeep/report.h"

namespace shardkeep {

class Transport;  // Opaque. Get one from shardkeep/nccl.h.

struct Options {
  /// A hard cap on the host memory that tensor bytes pass through, of at least 4 MiB. With 0, a
  /// blocking call takes 64 MiB, and save_async as much as the state needs if that is free.
  std::size_t staging_bytes = 0;
  /// Threads that copy, checksum and do I/O during a call; 0 chooses.
  int threads = 0;
  /// How long a call waits for a rank that makes no progress. A slow rank is not cut short.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

struct SaveOptions {
  /// Replace the checkpoint at the path. It stays whole until the new one has been committed.
  bool overwrite = false;
  /// Compress tensors without loss: BF16 weights to about two thirds. It pays where storage is
  /// slower than about 1 GB/s for each core. A load needs no option.
  bool compress = false;
  /// For save_async: return before large tensors are captured. They must then stay as they are
  /// until Saving::wait_staged, and the save fails if a sample of one shows that it did not. See
  /// Placement::changes_early.
  bool lazy = false;
  /// Fail unless the replicas of each tensor and value are equal, buffers apart. Each reads all of
  /// its copy once more, before the call returns, and only checksums travel. Without it, replicas
  /// of more than 64 KiB are compared by a sample.
  bool check_replicas = false;
  Observer observer = {};
  /// For a lazy save: called once, on any thread, when it has read the tensors for the last time
  /// and before Saving::wait_staged returns. If it throws while there is a tensor that was captured
  /// after save_async had returned, the save fails.
  std::function<void()> on_captured = {};
  /// The folder may hold other files, which all stay, even if they look like a model. Only a
  /// checkpoint of Shardkeep or of DCP needs `overwrite`, and is replaced.
  bool keep_others = false;
};

struct LoadOptions {
  /// What becomes of state that was saved for each rank: with State::set_per_rank, or because it
  /// differed between the ranks.
  enum class PerRank : std::uint8_t {
    kOwn,        ///< Each rank gets its own. Another number of ranks is an error.
    kOwnOrSkip,  ///< As kOwn, but with another number of ranks it counts as missing.
    kAll,        ///< Each rank gets a list of every saving rank's value.
    kFirst,      ///< As kOwn, but with another number of ranks all get the first rank's.
  };

  /// How ranks that ask for the same box get it.
  enum class Replicas : std::uint8_t {
    kAuto,      ///< kReadOnce with a transport or on several hosts, and otherwise kReadEach.
    kReadEach,  ///< Each reads all of it.
    kReadOnce,  ///< Each reads a share, and passes that on to the others.
  };

  /// Whether it is an error if a key is asked for but not stored, or if no rank asks for a stored
  /// key although one asks for another with the same first step. If not, the first is left as it
  /// is, and the second is not read.
  bool strict = true;
  /// Whether F16, BF16, F32 and F64 may be loaded as one another, rounding to nearest even.
  bool cast = true;
  PerRank per_rank = PerRank::kOwn;
  Replicas replicas = Replicas::kAuto;
  /// What passes bytes on. Null means the Checkpointer's communicator.
  std::shared_ptr<Transport> transport = {};
  Observer observer = {};
  /// With `strict`: every stored key must be asked for, whatever its first step.
  bool complete = false;
  /// From stored keys to those that they have in this rank's state. The load is then as if they had
  /// been stored so, but errors and the report's lists, `missing` apart, name them as they are
  /// stored.
  std::map<Key, Key> rename = {};
};

struct GatherOptions {
  int dst = 0;  ///< The rank that gets the result.
  Observer observer = {};
};

}  // namespace shardkeep
