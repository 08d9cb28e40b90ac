#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "engine/operation.h"
#include "formats/native/commit.h"
#include "formats/native/data_writer.h"
#include "plan/save_plan.h"

namespace shardkeep {

/// One rank's part of the plan of a save. It has no addresses, so it serves every later save in
/// which no rank's layout has changed.
struct RankPlan {
  Bytes fingerprint;
  Owners owners;
  std::vector<Assignment> assignments = {};  ///< By ascending ordinal.
  std::vector<Entry> entries = {};           ///< If this rank is an owner.
};

/// One rank's part in one save. docs/architecture.md describes the steps.
class Save final : public Operation {
 public:
  Save(Team& team, std::shared_ptr<Workspace> workspace, const SaveOptions& options)
      : Operation(team, std::move(workspace)), options_(options) {}

  /// `plan` is that of the last save, or null, and becomes that of this one.
  Report run(const State& state, const Path& path, std::shared_ptr<const RankPlan>& plan);

 private:
  // These are collective.
  std::shared_ptr<const RankPlan> make_plan(Bytes fingerprint, const Owners& owners);
  void write_and_stage();
  void publish();
  void undo();

  void collect_pieces(const State& state);
  std::vector<int> witnesses_of(int rank) const;
  void await_visible(const Path& path, std::optional<std::int64_t> size, int writer,
                     Monitor& monitor) const;

  // The work of the steps that may block.
  void prepare_folder(Monitor& monitor);
  void write_data(Monitor& monitor);
  void witness_and_index(Monitor& monitor);
  void stage_manifest(Monitor& monitor);
  void publish_manifest(Monitor& monitor);
  void retire_replaced(Monitor& monitor);
  void remove_own_files(Monitor& monitor);
  void remove_remains(Monitor& monitor);

  const SaveOptions options_;
  std::string id_;
  std::shared_ptr<const RankPlan> plan_;
  std::optional<int> owner_;
  std::unique_ptr<native::Commit> commit_;  ///< Only the coordinator uses it.

  std::deque<Bytes> encoded_values_;
  std::vector<native::NewPiece> pieces_;
  std::vector<Window> windows_;  ///< The memory of each piece.
  std::int64_t bytes_written_ = 0;
  native::DataFile own_file_;
  std::vector<native::DataFile> announced_files_;  ///< Those that this rank witnesses or indexes.
  native::IndexPart own_part_;
  native::Manifest manifest_;
  std::vector<std::string> retire_warnings_;
};

}  // namespace shardkeep
