#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/load/peer_reads.h"
#include "engine/load/scattered_step.h"

namespace shardkeep {

/// Shows one load a scattered step as if all of it were in this node's folder. Each file comes from
/// the nearest place that has it: this node, another one, or the root. It can only be read.
class ScatteredStorage final : public Storage {
 public:
  struct Wanted {
    native::StepFile file;
    std::int64_t weight = 0;  ///< Roughly how much of it will be read, in any unit.
  };

  ScatteredStorage(std::shared_ptr<ScatteredStep> step, ProcessGroup& group,
                   const std::shared_ptr<Workspace>& workspace);

  /// Not for the work of a step, which may outlive the call.
  const ScatteredStep& step() const { return *step_; }

  /// Collective. Chooses where the files come from that are read next.
  void locate(const std::vector<Wanted>& wanted, const Router& router, ProcessGroup& group);

  /// Collective. If the rank that failed with `error` could have read the file from another place,
  /// it marks the copy that it did read as damaged, and returns true.
  bool pass_over(const Error& error, ProcessGroup& group);

  bool has_spoilt_pool() const { return peer_reads_->has_spoilt_pool(); }

  StorageProfile profile(const Path& /*path*/) override { return profile_; }
  std::unique_ptr<ReadableFile> open(const Path& path, std::int64_t tail_bytes) override;
  bool has_committed(const Path& /*path*/) override { return true; }
  Committed read_committed(const Path& path, std::int64_t /*max_bytes*/) override {
    return {path, manifest_};
  }

  std::unique_ptr<WritableFile> create(const Path&, const NewFile&) override { refuse(); }
  void create_marker(const Path&) override { refuse(); }
  std::optional<FileStatus> status(const Path&) override { refuse(); }
  void list(const Path&, const std::function<void(const std::string&)>&) override { refuse(); }
  std::vector<Path> make_folders(const Path&) override { refuse(); }
  void remove(const Path&) override { refuse(); }
  void erase(const std::vector<Path>&) override { refuse(); }
  void stage(const Proposal&) override { refuse(); }
  void commit(const Proposal&) override { refuse(); }
  void withdraw(const Path&) override { refuse(); }
  bool settle(const Path&) override { refuse(); }
  void move(const Path&, const Path&, bool) override { refuse(); }
  bool share(const Path&, const Path&) override { refuse(); }

 private:
  struct Place {
    int holder = kNoPeer;
    Path path = {};  ///< Empty if only the holder can read it.
    std::int64_t length = 0;
    bool has_other = false;
  };

  [[noreturn]] static void refuse();

  const std::shared_ptr<ScatteredStep> step_;
  Storage& storage_;
  const Bytes manifest_;
  const std::shared_ptr<PeerReads> peer_reads_;
  std::map<std::string, Place> places_;  ///< By the file's name.
  StorageProfile profile_;
};

}  // namespace shardkeep
