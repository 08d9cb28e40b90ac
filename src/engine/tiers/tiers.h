#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/tiers/local_steps.h"
#include "engine/tiers/upload_queue.h"

namespace shardkeep {

/// What a Manager knows of its run in all tiers.
struct TierSurvey : native::Survey {
  std::vector<std::int64_t> lost = {};  ///< Steps that were committed, but are no longer whole.
  std::vector<std::string> warnings = {};
};

/// The local tier of a Manager's run, and its uploads. docs/architecture.md describes them.
///
/// Calls with an Engine or a ProcessGroup are collective. None may overlap a background save.
class Tiers final : public ScatteredRun, public std::enable_shared_from_this<Tiers> {
 public:
  enum class Purpose : std::uint8_t { kRead, kSave };

  /// `retention` is for the root.
  Tiers(Path root, const ManagerOptions& options, native::Retention retention);

  /// `survey_root` is collective. If it finds the root out of reach, the nodes' steps have to do.
  TierSurvey survey(Engine& engine, Purpose purpose,
                    const std::function<native::Survey()>& survey_root);

  /// The job goes on from `step`, or from nothing. See ManagerImpl::note_restore for the rest.
  void note_restore(Engine& engine, std::optional<std::int64_t> step,
                    std::vector<native::StepId> higher, const std::vector<native::StepId>& damaged);

  /// Whether a save of `step` must follow a survey. Most need none, and never touch the root.
  bool needs_survey(Engine& engine, std::int64_t step) const;

  /// Readies a save of `step`, or returns why there can be none.
  std::optional<Error> prepare_save(Engine& engine, std::int64_t step, bool overwrite);

  // For a LocalSave.

  const Node& node() const { return node_; }
  const Path& run_folder() const { return run_folder_; }
  std::vector<std::string> known_save_ids() const;
  std::shared_ptr<const EarlierCopies> earlier_copies() const { return earlier_copies_; }

  /// Gives the coordinator's manifest what it needs beyond the index.
  void complete(native::Manifest& manifest, std::int64_t step, std::int64_t files) const;

  /// Follows the commit of `step`: sends it on if it is due, and removes what the nodes need no
  /// longer keep. Returns the warnings and the removed steps since the last call.
  Report add(const std::shared_ptr<LocalStep>& step, std::shared_ptr<const EarlierCopies> copies,
             bool lacks_room, ProcessGroup& group);

  /// The next step goes to the root before any other that waits. A save may be running.
  void hurry() { is_hurried_ = true; }

  void upload_latest(Engine& engine);
  Report wait_uploaded(Engine& engine);

  /// Removes the steps of earlier runs at the root's path, and what crashes have left.
  void sweep(Engine& engine, SweepReport& swept);

  /// For the end of the Manager. With `finishes`, see UploadQueue::close.
  void close(bool finishes, const native::Tick& tick);

  std::shared_ptr<ScatteredStep> find(const std::string& name) override;
  void give_way() override { latest_.reset(); }

 private:
  std::optional<Error> survey_nodes(ProcessGroup& group, const std::string& call_id,
                                    Duration timeout, Purpose purpose,
                                    const std::optional<Error>& root_error, TierSurvey& found);
  void warn_of(TierSurvey& found, const std::optional<Error>& root_error) const;
  void adopt(Engine& engine);
  bool is_left_behind(const native::Step& step) const;
  bool is_damaged(const LocalStep& step) const;
  bool is_good(const LocalStep& step) const;
  bool is_needed(std::int64_t step, const std::map<std::int64_t, double>& metrics) const;
  void settle_uploads(ProcessGroup& group);
  void queue_upload(const std::shared_ptr<LocalStep>& step, bool lacks_room, ProcessGroup& group);
  void expire(ProcessGroup& group);
  Report take_news();

  const Path root_;
  const Path local_;
  const int copies_;
  const std::int64_t upload_every_;
  const bool is_incremental_;
  native::Retention retention_;  ///< For the root, with what the last restore has found.
  std::shared_ptr<Storage> storage_;
  int times_resumed_ = 0;

  // As of the last survey.
  Node node_;
  std::string run_id_;  ///< Empty until the run has one.
  std::vector<std::string> other_runs_;
  Path run_folder_;
  TierSurvey found_;
  bool is_adopted_ = false;
  std::int64_t surveyed_at_ = 0;  ///< Greater than the sequence of any step that it saw.

  LocalSteps steps_;
  std::shared_ptr<LocalStep> latest_;  ///< For the root, at the end.
  native::TierInfo next_;              ///< All but what is particular to a step.
  std::vector<native::StepId> replaced_;
  std::int64_t highest_saved_ = -1;
  std::int64_t last_due_ = 0;
  std::map<std::int64_t, double> best_;  ///< The metrics of the steps that `keep_best` keeps.
  bool is_rolled_back_ = false;
  bool is_hurried_ = false;  ///< Only the caller's thread uses it.
  bool is_urgent_ = false;   ///< The same, once a save has taken it over.
  bool is_saving_ = false;   ///< Whether the job has tried to. If not, it must remove nothing.
  bool is_tidy_ = false;     ///< Whether its last save went through.
  Report news_;
  std::shared_ptr<const EarlierCopies> earlier_copies_;
  std::unique_ptr<UploadQueue> uploads_;  ///< Null until the run has an id.
};

}  // namespace shardkeep
