#pragma once

// Reading files that only other nodes have, over the job's own communicator.

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "engine/pipeline/workspace.h"
#include "engine/process_group.h"
#include "storage/file_cache.h"

namespace shardkeep {

/// A load's threads queue their reads here, and the ranks serve them in rounds. Short ranges, and
/// those that many ranks want, travel as messages through the router, so that a rank answers each
/// only once. For the rest, a rank asks one other, which fills the buffer of one that has asked.
class PeerReads final : public Service, public std::enable_shared_from_this<PeerReads> {
 public:
  /// `folder` has this node's files of the step.
  PeerReads(ProcessGroup& group, std::shared_ptr<Workspace> workspace, Path folder)
      : group_(group), workspace_(std::move(workspace)), folder_(std::move(folder)) {}

  /// How much of the start of the pool it uses.
  static std::size_t room_in(const Workspace& workspace);

  /// Collective. Starts to serve.
  void start();

  /// The file `name`, of `length`, which the rank `server` answers for. Thread-safe.
  std::unique_ptr<ReadableFile> open(int server, const std::string& name, std::int64_t length);

  /// Whether something may still write to the pool.
  bool has_spoilt_pool() const { return is_using_pool_; }

  bool has_requests() override;
  Clock::duration pause() override;
  void serve() override;
  void close() noexcept override;

 private:
  class PeerFile;
  class ReadFence;
  struct Range;
  struct Read;
  struct Reply;
  struct Question;
  struct Demand;

  // These are collective.
  void serve_messages();
  void serve_in_bulk();
  std::vector<Message> grant(const std::vector<Message>& questions, ByteSpan& bulk);

  Question next_question();

  /// Returns the failure, if there is one. It throws if the reading is stuck.
  std::optional<Reply> read_for_peer(std::vector<Range> ranges, std::span<std::byte> room);
  void deliver(Read& read, const Reply& reply, ByteSpan bytes) REQUIRES(mutex_);

  ProcessGroup& group_;
  const Router router_{group_};
  const std::shared_ptr<Workspace> workspace_;
  const Path folder_;
  std::int64_t slice_bytes_ = 0;
  FileCache<ReadableFile, std::string> served_{kMaxOpenFiles};
  Clock::time_point last_round_;
  std::size_t rounds_ = 0;
  bool is_using_pool_ = false;
  int refused_by_ = kNoPeer;
  // Partners in bulk stay so until one of them needs another, since a link may be slow to make.
  int to_ = kNoPeer;
  int from_ = kNoPeer;

  Mutex mutex_;
  CondVar changed_;
  std::list<std::shared_ptr<Read>> queue_ GUARDED_BY(mutex_);
  bool is_closed_ GUARDED_BY(mutex_) = false;
};

/// As Storage::open, but a file that has gone is kReplaced: another job may have removed the step.
std::unique_ptr<ReadableFile> open_copy(Storage& storage, const Path& path,
                                        std::int64_t tail_bytes = 0);

}  // namespace shardkeep
