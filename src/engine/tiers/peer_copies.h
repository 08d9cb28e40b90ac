#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "engine/pipeline/workspace.h"
#include "engine/process_group.h"
#include "engine/tiers/earlier_copies.h"

namespace shardkeep {

/// One rank's part in copying the files of one save to other nodes, through the pool.
class PeerCopies : public std::enable_shared_from_this<PeerCopies> {
 public:
  /// `earlier` is null unless the save is incremental.
  PeerCopies(ProcessGroup& group, std::shared_ptr<Workspace> workspace, Path folder,
             std::string save_id, std::shared_ptr<const EarlierCopies> earlier)
      : group_(group),
        workspace_(std::move(workspace)),
        folder_(std::move(folder)),
        save_id_(std::move(save_id)),
        earlier_(std::move(earlier)) {}

  /// Collective. Sends `files` to the rank `holder`, and stores those that other ranks send here.
  /// `moved` hears of the bytes that have been sent in all.
  void copy(const std::vector<native::StepFile>& files, int holder,
            const ProcessGroup::Watcher& moved);

  const std::vector<native::StepFile>& received() const { return received_; }

  /// For the next save.
  std::shared_ptr<const EarlierCopies> copies() const { return copies_; }

 private:
  /// Files that travel as one stream, and how far that has come in the first.
  struct Stream {
    std::int64_t bytes_left() const;

    std::deque<native::StepFile> files;
    std::int64_t offset = 0;
  };

  void take_turn(int to, int from, const ProcessGroup::Watcher& moved);

  // The work of the steps that may block.
  void leave_out_shared(std::vector<native::StepFile>& offered);
  void read(std::span<std::byte> buffer);
  void write(ByteSpan bytes);

  Path path_of(const native::StepFile& file) const { return folder_ / file.name_in(save_id_); }

  ProcessGroup& group_;
  const std::shared_ptr<Workspace> workspace_;
  const Path folder_;
  const std::string save_id_;
  const std::shared_ptr<const EarlierCopies> earlier_;
  const std::shared_ptr<EarlierCopies> copies_ = std::make_shared<EarlierCopies>();
  std::vector<native::StepFile> received_;
  std::int64_t sent_bytes_ = 0;
  Stream outgoing_;
  Stream incoming_;
  std::unique_ptr<ReadableFile> reading_;
  std::unique_ptr<WritableFile> writing_;
};

}  // namespace shardkeep
