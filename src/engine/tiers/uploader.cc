#include "engine/tiers/uploader.h"

#include <deque>

#include "base/mutex.h"

namespace shardkeep {

struct Uploader::Queue {
  explicit Queue(UploadWorker::Job job) : worker(std::move(job)) {}

  void work(Monitor& monitor) {
    stand_back();
    const MutexLock lock(mutex);
    while (!waiting.empty()) {
      const std::shared_ptr<Upload> upload = running = std::move(waiting.front());
      waiting.pop_front();
      unlocked(mutex, [&] { upload->promise.set_value(worker.run(*upload, monitor)); });
      if (waiting.empty()) unlocked(mutex, [&] { worker.rest(); });
    }
    running.reset();
    is_working = false;
  }

  UploadWorker worker;
  Mutex mutex;
  std::deque<std::shared_ptr<Upload>> waiting GUARDED_BY(mutex);
  std::shared_ptr<Upload> running GUARDED_BY(mutex);
  bool is_working GUARDED_BY(mutex) = false;
};

Uploader::Uploader(UploadWorker::Job job) : queue_(std::make_shared<Queue>(std::move(job))) {}

Uploader::~Uploader() {
  if (process_.is_forked()) {
    abandon(std::pair(queue_, thread_));
    return;
  }
  {
    const MutexLock lock(queue_->mutex);
    queue_->waiting.clear();
    if (queue_->running) queue_->running->is_cancelled = true;
  }
  if (thread_) thread_->wait_for(std::chrono::seconds(2));
}

void Uploader::add(std::shared_ptr<Upload> upload) {
  const MutexLock lock(queue_->mutex);
  queue_->waiting.push_back(std::move(upload));
  const bool has_died = thread_ && thread_->wait_for({});  // The system may have refused it.
  if (std::exchange(queue_->is_working, true) && !has_died) return;
  if (thread_) thread_->wait_for(std::chrono::seconds(1));
  thread_ = std::make_shared<Task>([queue = queue_](Monitor& monitor) { queue->work(monitor); });
}

bool Uploader::withdraw(const std::shared_ptr<Upload>& upload) {
  const MutexLock lock(queue_->mutex);
  return std::erase(queue_->waiting, upload) > 0;
}

void Uploader::cancel(const std::shared_ptr<Upload>& upload) {
  withdraw(upload);
  upload->is_cancelled = true;
}

Task::Work Uploader::await(std::vector<std::shared_ptr<Upload>> watched) const {
  if (!thread_) return {};
  return [thread = thread_, watched = std::move(watched)](Monitor& monitor) {
    for (bool has_ended = false; !has_ended; monitor.check()) {
      has_ended = thread->wait_for(std::chrono::milliseconds(20));
      if (thread->monitor().idle_time() < monitor.idle_time()) monitor.note_life();
      for (const auto& upload : watched) {
        if (upload->has_ended() && upload->outcome.get().error)
          throw Error(*upload->outcome.get().error);
      }
    }
    if (const auto error = thread->error()) throw Error(*error);
  };
}

}  // namespace shardkeep
