#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <vector>

#include "shardkeep/options.h"
#include "shardkeep/report.h"
#include "shardkeep/saving.h"
#include "shardkeep/state.h"

namespace shardkeep {

class Communicator;  // Opaque. Get one from shardkeep/mpi.h.
class Engine;

/// The lists cover the whole job, are the same on every rank, and are sorted by name.
struct LoadReport : Report {
  std::vector<Key> missing;  ///< Asked for, but not stored.
  std::vector<Key> unused;   ///< Stored, but asked for by no rank.
  std::vector<Key> cast;     ///< Loaded as another dtype.
  std::vector<Key> padded;   ///< Loaded into another shape.
};

/// The results of a gather are dense, on the host and own their memory. Only `dst` gets any.
struct GatheredTensors : Report {
  std::map<Key, View> tensors;
};
struct GatheredBatches : Report {
  View tensor;
  Dims lengths;  ///< Of each rank's batch.
};

/// Saves and loads. Keep one for the whole job: it reuses its staging memory and its plan.
///
/// Calls are collective: all ranks make them in the same order with the same path and options, and
/// they succeed on all ranks or throw the same Error on all. After kCommunication a Checkpointer
/// refuses further work; after any other error it can be used again. One thread at a time may call.
///
/// Every call, and the destructor, first lets an earlier save_async finish; its result stays in its
/// Saving. If it failed and nobody has waited for it, the next save throws that error. In a forked
/// child every call throws, and destructors do nothing.
class Checkpointer {
 public:
  /// For a single process.
  explicit Checkpointer(const Options& options = {});
  explicit Checkpointer(const std::shared_ptr<Communicator>& communicator,
                        const Options& options = {});
  Checkpointer(Checkpointer&& other) noexcept;
  Checkpointer& operator=(Checkpointer&& other) noexcept;
  ~Checkpointer();

  /// Writes the folder `path`, which all ranks must share. The checkpoint is durable on return.
  Report save(const State& state, const std::filesystem::path& path,
              const SaveOptions& options = {});

  /// Returns once the state is captured, so it may change at once, and writes in the background.
  /// Bad input and a path that is taken are thrown here. What the pool cannot hold is captured only
  /// as fast as storage takes the rest.
  Saving save_async(const State& state, const std::filesystem::path& path,
                    const SaveOptions& options = {});

  /// Fills the views and replaces the values of `state`, whatever layout was saved. Mismatches are
  /// reported before anything changes; a later error says that destinations were modified.
  LoadReport load(State& state, const std::filesystem::path& path, const LoadOptions& options = {});

  /// Assembles the tensors of `state`, which has no values, on one rank. The others need no memory
  /// beyond their pool.
  GatheredTensors gather(const State& state, const GatherOptions& options = {});

  /// Joins the ranks' batches along axis 0, in the order of the ranks. Their lengths may differ.
  GatheredBatches gather_batches(const View& batch, const GatherOptions& options = {});

  /// Gives the staging pool back until the next call. It is collective only if a save is under way.
  void release();

 private:
  friend class Manager;
  Engine& engine();

  std::unique_ptr<Engine> engine_;
};

}  // namespace shardkeep
