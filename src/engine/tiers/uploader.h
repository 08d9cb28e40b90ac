#pragma once

#include <memory>

#include "engine/process_identity.h"
#include "engine/task.h"
#include "engine/tiers/upload.h"

namespace shardkeep {

/// One rank's queue of uploads, with a thread for as long as there is one to do.
class Uploader {
 public:
  explicit Uploader(UploadWorker::Job job);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;

  /// Calls off what is left, and gives it a moment to tidy up.
  ~Uploader();

  void add(std::shared_ptr<Upload> upload);

  /// Takes `upload` out of the queue, unless it has begun. Returns whether it did.
  bool withdraw(const std::shared_ptr<Upload>& upload);

  /// Likewise, and one that has begun fails soon.
  void cancel(const std::shared_ptr<Upload>& upload);

  /// Work that waits until the queue is empty, and shows life whenever an upload does. It throws as
  /// soon as one of `watched` has failed.
  Task::Work await(std::vector<std::shared_ptr<Upload>> watched) const;

 private:
  struct Queue;

  const ProcessIdentity process_;
  const std::shared_ptr<Queue> queue_;
  std::shared_ptr<Task> thread_;
};

}  // namespace shardkeep
