#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/load/chunk_exchange.h"
#include "engine/load/opening.h"
#include "engine/load/own_copies.h"
#include "engine/load/renaming.h"
#include "engine/load/replica_exchange.h"
#include "plan/load_plan.h"
#include "shardkeep/checkpointer.h"

namespace shardkeep {

inline constexpr const char* kModified = "; destinations were modified";

/// One rank's part in one load. docs/architecture.md describes the steps.
class Load final : public Opening {
 public:
  Load(ProcessGroup& group, std::shared_ptr<Workspace> workspace, const LoadOptions& options)
      : Opening(group, std::move(workspace), options.observer), options_(options) {}

  /// With `version`, which is from an Inventory, it loads that checkpoint or none.
  LoadReport run(State& asked, const Path& path, const std::optional<std::string>& version);

  // For when `run` has thrown.
  bool has_modified() const { return modified_; }
  const std::vector<Key>& missing() const { return findings_.missing; }

 private:
  struct IncomingValue {
    const Key* key;
    std::vector<Bytes> pieces;  ///< By saving rank, if all of a per-rank value is wanted.
    bool as_list = false;
    Value value = {};
  };

  // These are collective.
  void open_directory();
  void turn_to_own_copies(const State& state);
  void load_values(State& values, LoadOptions::PerRank per_rank);
  void plan(const LoadOptions& options, const Findings& known);
  void check_findings(const State& asked);
  void fill_destinations();
  void share_chunks();

  void let_go() noexcept override;
  bool is_remote() const;
  void choose_replicas();
  void check_destinations() const;
  void prepare_destinations();
  bool shares_chunks() const;
  bool seems_sole_reader() const;
  Staging choose_access(Scan& scan);
  void add_tensor(const Reading& reading);
  void add_value(const Reading& reading);
  void run_fetches(Monitor& monitor);
  void set_values(State& state);

  // The work of the steps that may block.
  void check_files(Monitor& monitor);
  void read_values(Monitor& monitor);
  void read_data(Monitor& monitor);
  void read_shared_chunks(Monitor& monitor);
  void broadcast_data(Monitor& monitor);

  LoadOptions options_;
  std::optional<Renaming> renaming_;
  std::optional<Directory> directory_;
  std::optional<OwnCopies> own_copies_;

  // Of the last plan.
  LoadOptions::PerRank per_rank_ = {};
  Findings findings_;
  bool has_found_ = false;
  std::vector<Reading> readings_;
  std::vector<Fetch> fetches_;
  std::vector<View> padding_;  ///< The parts of destinations that lie beyond what is stored.
  std::deque<IncomingValue> values_;
  std::unique_ptr<ReplicaExchange> replica_exchange_;
  ChunkExchange chunk_exchange_;

  std::int64_t bytes_to_read_ = 0;
  std::int64_t pool_peak_ = 0;
  bool modified_ = false;
  bool broadcasting_ = false;
};

}  // namespace shardkeep
