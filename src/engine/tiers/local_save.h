#pragma once

#include <memory>

#include "engine/save/save.h"
#include "engine/tiers/peer_copies.h"
#include "engine/tiers/tiers.h"

namespace shardkeep {

/// A save into the nodes' own folders. Each node gets the files of its ranks, copies of some other
/// nodes' files, and the manifest. The step is committed once any node has that.
class LocalSave final : public Save {
 public:
  LocalSave(ProcessGroup& group, std::shared_ptr<Workspace> workspace, const SaveOptions& options,
            Mode mode, const native::Retention& retention, std::shared_ptr<Tiers> tiers)
      : Save(group, std::move(workspace), options, mode, retention),
        tiers_(std::move(tiers)),
        node_(tiers_->node()),
        run_folder_(tiers_->run_folder()),
        known_(tiers_->known_save_ids()),
        number_(retention.step) {}

 private:
  bool shares_folder() const override { return false; }
  bool leads_folder() const override { return node_.leads(); }
  void choose_folder() override;
  void prepare() override;
  void write() override;
  void complete_manifest() override;
  void collect() override;
  void undo() override;

  /// Nothing else is in its folders, so it can always be undone.
  bool may_have_published(const Error& /*error*/) override { return false; }

  // The work of the steps that may block.
  void clear_folder(Monitor& monitor);
  void measure_room(Monitor& monitor);
  void withdraw_manifest(Monitor& monitor);

  const std::shared_ptr<Tiers> tiers_;  ///< Not for the work of a step.
  const Node node_;
  const Path run_folder_;
  const std::vector<std::string> known_;
  const std::int64_t number_;
  std::shared_ptr<PeerCopies> peer_copies_;
  std::vector<native::StepFile> written_;
  bool may_have_manifest_ = false;
  std::int64_t held_bytes_ = 0;
  bool lacks_room_ = false;
};

}  // namespace shardkeep
