#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "shardkeep/state.h"

namespace shardkeep {

class Communicator;  // Opaque. Get one from shardkeep/mpi.h.
class Engine;

struct Options {
  /// A hard cap on the host memory that tensor bytes pass through. At least 4 MiB; 0 chooses.
  std::size_t staging_bytes = 0;
  /// Threads that copy, checksum and do I/O during a call; 0 chooses.
  int threads = 0;
  /// How long a call waits for a rank that makes no progress. A slow rank is not cut short.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

struct SaveOptions {
  /// Replace the checkpoint at the path. It stays whole until the new one has been committed.
  bool overwrite = false;
};

struct LoadOptions {
  /// What becomes of values that were saved with State::set_per_rank.
  enum class PerRank : std::uint8_t {
    kOwn,        ///< Each rank gets its own. Another number of ranks is an error.
    kOwnOrSkip,  ///< As kOwn, but with another number of ranks they count as missing.
    kAll,        ///< Each rank gets a list of every saving rank's value.
  };

  /// Whether a key that is asked for but not stored is an error. If not, it is left as it is.
  bool strict = true;
  /// Whether F16, BF16, F32 and F64 may be loaded as one another, rounding to nearest even.
  bool cast = true;
  PerRank per_rank = PerRank::kOwn;
};

/// What one rank did during a call.
struct Report {
  std::int64_t bytes = 0;  ///< Of tensors and values, written to or read from storage.
  std::vector<std::string> warnings;
};

/// The lists cover the whole job, are the same on every rank, and are sorted by name.
struct LoadReport : Report {
  std::vector<Key> missing;  ///< Asked for, but not stored.
  std::vector<Key> unused;   ///< Stored, but asked for by no rank.
  std::vector<Key> cast;     ///< Loaded as another dtype.
  std::vector<Key> padded;   ///< Loaded into another shape.
};

/// Saves and loads. Keep one for the whole job: it reuses its staging memory and its plan.
///
/// Calls are collective: all ranks make them in the same order with the same path and options, and
/// they succeed on all ranks or throw the same Error on all. After kCommunication a Checkpointer
/// refuses further work; after any other error it can be used again. One thread at a time may call.
class Checkpointer {
 public:
  /// For a single process.
  explicit Checkpointer(const Options& options = {});
  explicit Checkpointer(std::shared_ptr<Communicator> communicator, const Options& options = {});
  Checkpointer(Checkpointer&& other) noexcept;
  Checkpointer& operator=(Checkpointer&& other) noexcept;
  ~Checkpointer();

  /// Writes the folder `path`, which all ranks must share. The checkpoint is durable on return.
  Report save(const State& state, const std::filesystem::path& path,
              const SaveOptions& options = {});

  /// Fills the views and replaces the values of `state`, whatever layout was saved. Mismatches are
  /// reported before anything changes; a later error says that destinations were modified.
  LoadReport load(State& state, const std::filesystem::path& path, const LoadOptions& options = {});

 private:
  std::unique_ptr<Engine> engine_;
};

}  // namespace shardkeep
