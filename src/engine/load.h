#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/operation.h"
#include "formats/native/catalog.h"
#include "plan/load_plan.h"

namespace shardkeep {

/// One rank's part in one load. docs/architecture.md describes the steps.
class Load final : public Operation {
 public:
  Load(Team& team, std::shared_ptr<Workspace> workspace, const LoadOptions& options)
      : Operation(team, std::move(workspace)), options_(options) {}

  LoadReport run(State& state, const Path& path);

 private:
  struct IncomingValue {
    const Holding* holding;
    std::vector<Bytes> pieces;  ///< By saving rank, if all of a per-rank value is wanted.
    Value value = {};
  };

  // These are collective.
  Findings plan();
  void fetch_file_table();

  void check_destinations() const;
  void add_tensor(const Answer& answer);
  void add_value(const Answer& answer);
  void decode(IncomingValue& incoming) const;

  // The work of the steps that may block.
  void read_manifest(Monitor& monitor);
  void read_index(Monitor& monitor);
  void check_files(Monitor& monitor);
  void read_data(Monitor& monitor);

  const LoadOptions options_;
  native::Manifest manifest_;
  Owners owners_ = {1, 0};
  native::Catalog catalog_;  ///< If this rank is an owner.
  std::vector<Answer> answers_;
  std::unique_ptr<Reader> reader_;
  std::vector<Fetch> fetches_;
  std::vector<View> padding_;  ///< The parts of destinations that lie beyond what is stored.
  std::deque<IncomingValue> values_;
  std::int64_t bytes_read_ = 0;
};

}  // namespace shardkeep
