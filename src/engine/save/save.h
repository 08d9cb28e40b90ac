#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/coordinator.h"
#include "engine/operation.h"
#include "engine/save/capture.h"
#include "engine/save/change_check.h"
#include "engine/save/increment.h"
#include "engine/save/outgoing.h"
#include "engine/save/rank_plan.h"
#include "engine/save/replica_check.h"
#include "formats/native/commit.h"
#include "formats/native/retention.h"

namespace shardkeep {

/// One rank's part in one save. docs/architecture.md describes the steps.
class Save : public Operation, private Transaction {
 public:
  enum class Mode : std::uint8_t { kBlocking, kAsync };

  Save(ProcessGroup& group, std::shared_ptr<Workspace> workspace, const SaveOptions& options,
       Mode mode, std::optional<native::Retention> retention)
      : Operation("save", group, std::move(workspace), options.observer),
        overwrite_(options.overwrite),
        keep_others_(options.keep_others),
        compress_(options.compress),
        async_(mode == Mode::kAsync),
        lazy_(async_ && options.lazy),
        check_replicas_(options.check_replicas),
        on_captured_(options.on_captured),
        retention_(std::move(retention)) {}

  /// All that needs `state` or the caller's thread, and all that refuses bad input. `plans` are
  /// those of the last save, and become those of this one. With `refusal`, it fails on all ranks.
  void begin(const State& state, const Path& path, RankPlans& plans,
             const std::optional<Error>& refusal);

  /// Writes and commits.
  Report finish();

  // For the caller's thread, in this order, while another is in `finish`. If they cannot capture,
  // they let go of the caller's memory, and the save fails.

  /// Returns whether that was everything.
  bool capture_early() noexcept;
  void capture_rest() noexcept;

 protected:
  void prepare() override;
  void write() override;
  void collect() override;
  bool may_have_published(const Error& error) override;
  void undo() override;

  /// Whether all ranks write into one folder. If not, each folder gets the manifest.
  virtual bool shares_folder() const { return true; }

  /// Whether this rank is the one that claims its folder and commits there.
  virtual bool leads_folder() const { return is_coordinator(); }

  /// May change the folder, once the save has its id.
  virtual void choose_folder() {}

  /// Collective. Comes between the index and the manifest, which only the coordinator has so far.
  virtual void complete_manifest() {}

  const bool overwrite_;
  const bool keep_others_;
  std::string id_;
  std::optional<int> owner_;
  std::vector<native::DataFile> own_files_;
  native::IndexPart own_part_;
  std::optional<double> metric_;  ///< Of the whole job, on the coordinator.
  native::Manifest manifest_;

 private:
  void let_go() noexcept override;
  void capture(Capture::Part part) noexcept;

  void confirm() override;
  void publish() override;

  // These are collective.
  void use_plan(std::shared_ptr<const RankPlan>& plan, bool unchanged, Bytes fingerprint);
  bool replicas_differ();
  void keep_own_copies(const State& state, std::shared_ptr<const RankPlan>& plan);
  void leave_out_unchanged();
  void announce_files();
  void collect_index_parts();
  void clear_after_crashes();
  void remove_leftovers();

  void prepare_outgoing(const State& state);
  void provide_pool_for_outgoing(bool to_hold);
  ViewReader view_reader(Monitor& monitor);
  void confirm_unchanged(std::span<std::byte> scratch);
  bool has_file() const;
  bool is_incremental() const { return retention_ && retention_->baseline; }
  bool is_remote() const { return storage().profile(folder_).is_remote; }
  void await_file(const Awaited& file, Monitor& monitor) const;

  // The work of the steps that may block.
  void read_replicas(Monitor& monitor);
  void read_own_copies(Monitor& monitor);
  void sample_late_tensors(Monitor& monitor);
  void find_crash_leftovers(Monitor& monitor);
  void prepare_folder(Monitor& monitor);
  void compare_with_last(Monitor& monitor);
  void link_unchanged(Monitor& monitor);
  void copy_unchanged(Monitor& monitor);
  void write_data(Monitor& monitor);
  void witness_and_index(Monitor& monitor);
  void stage_manifest(Monitor& monitor);
  void publish_manifest(Monitor& monitor);
  void find_leftovers(Monitor& monitor);
  void remove_share(Monitor& monitor);
  void remove_rest(Monitor& monitor);
  void remove_own_files(Monitor& monitor);
  void remove_remains(Monitor& monitor);

  const bool compress_;
  const bool async_;
  const bool lazy_;
  const bool check_replicas_;
  const std::function<void()> on_captured_;
  const std::optional<native::Retention> retention_;  ///< If this is a step of a run.
  const Router router_{group_};
  Coordinator coordinator_{group_, *this};
  std::shared_ptr<const RankPlan> plan_;
  std::unique_ptr<native::Commit> commit_;  ///< Only a folder's leader uses it,
  std::optional<native::RunUpdate> run_;    ///< and this, which is for a step of a run.

  std::unique_ptr<ReplicaCheck> replica_check_;
  std::unique_ptr<ChangeCheck> change_check_;  ///< If lazy.
  std::unique_ptr<Outgoing> outgoing_;
  std::unique_ptr<Increment> increment_;  ///< If incremental.
  std::unique_ptr<MemorySource> source_;
  std::unique_ptr<Capture> capture_;  ///< If async.
  std::int64_t pool_peak_ = 0;
  bool has_begun_writing_ = false;
  bool has_linked_ = true;
  std::optional<Error> copy_refusal_;
  std::vector<native::DataFile> witnessed_files_;
  std::vector<native::DataFile> indexed_files_;
  native::Leftovers leftovers_;
  std::vector<std::string> commit_warnings_;
};

}  // namespace shardkeep
