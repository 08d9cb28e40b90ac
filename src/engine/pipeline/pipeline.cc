#include "engine/pipeline/pipeline.h"

#include <sched.h>

#include <algorithm>
#include <deque>
#include <thread>
#include <vector>

#include "base/mutex.h"

namespace shardkeep {
namespace {

/// One append takes no more than this, so that a slow disk still shows progress.
constexpr std::int64_t kMaxAppendBytes = 32 << 20;

/// There is no thread for each stage. Any worker does whatever is most urgent, and carries a batch
/// through as many stages as it can, so the bytes tend to stay on one core.
class Pipeline {
 public:
  Pipeline(Batcher& batcher, Source& source, Sink& sink, const Staging& staging, Monitor& monitor)
      : batcher_(batcher), source_(source), sink_(sink), staging_(staging), monitor_(monitor) {
    const std::int64_t buffer_bytes = std::max(staging.batch_bytes, kMaxBlockBytes);
    const std::int64_t room = std::ssize(staging.memory);
    threads_ =
        std::clamp<std::int64_t>(room / (buffer_bytes + staging.scratch_bytes), 1, staging.threads);
    const std::span buffers = staging.memory.subspan(threads_ * staging.scratch_bytes);
    const std::int64_t count =
        staging.pace == Staging::Pace::kCached ? threads_ : std::ssize(buffers) / buffer_bytes;
    for (std::int64_t i = count; i-- > 0;) {
      free_.push_back(buffers.subspan(i * buffer_bytes, buffer_bytes));
    }
    // While one half is being written, the other is being filled.
    max_append_ = std::clamp<std::int64_t>(kMaxAppendBytes / buffer_bytes, 1, divide_up(count, 2));
  }

  std::int64_t run() {
    {
      std::vector<std::jthread> helpers;
      // If the system has no more threads, those that did start do all the work.
      error_from([&] {
        for (std::int64_t i = 1; i < threads_; ++i) helpers.emplace_back([this, i] { work(i); });
      });
      work(0);
    }
    const MutexLock lock(mutex_);
    if (error_) throw Error(*error_);
    return peak_bytes_;
  }

 private:
  /// A batch in flight, whose fences end any reads into it when they are destroyed. It waits in
  /// filled_, or waits to be appended, or one worker has it.
  struct Slot {
    std::span<std::byte> buffer;
    Batch batch = {};
    Fences fences = {};  ///< To be passed before the next stage.
    bool to_append = false;
  };

  void work(std::int64_t thread) {
    const std::span scratch =
        staging_.memory.subspan(thread * staging_.scratch_bytes, staging_.scratch_bytes);
    auto error = error_from([&] {
      const MutexLock lock(mutex_);
      while (!error_ && !(exhausted_ && slots_.empty())) {
        const bool only_fill = fill_first() && !exhausted_ && !free_.empty();
        if (only_fill ? try_fill(scratch)
                      : try_append() || try_fill(scratch) || try_take(scratch)) {
          changed_.notify_all();
        } else {
          changed_.wait(mutex_);
        }
      }
    });
    const MutexLock lock(mutex_);
    if (!error_) error_ = std::move(error);
    changed_.notify_all();
  }

  bool fill_first() const { return staging_.pace == Staging::Pace::kFillFirst; }

  bool try_fill(std::span<std::byte> scratch) REQUIRES(mutex_) {
    if (exhausted_ || batching_ || free_.empty()) return false;
    Slot& slot = slots_.emplace_back(Slot{free_.back()});
    free_.pop_back();
    batching_ = true;
    unlocked(mutex_, [&] { slot.batch = batcher_.next(staging_.batch_bytes); });
    batching_ = false;
    if (slot.batch.blocks.empty()) {
      exhausted_ = true;
      slots_.pop_back();
      return true;
    }
    peak_bytes_ = std::max(peak_bytes_, bytes_in_use_ += slot.batch.size);
    changed_.notify_one();
    bool ready = false;
    unlocked(mutex_, [&] {
      if (slot.batch.size > std::ssize(slot.buffer))
        fail(ErrorCode::kInternal, "a batch exceeds its buffer");
      slot.batch.buffer = slot.buffer.first(slot.batch.size);
      slot.fences = source_.fill(slot.batch, scratch);
      monitor_.advance();
      ready = slot.fences.empty() && !fill_first();
      if (ready) slot.fences = sink_.take(slot.batch, scratch);
    });
    slot.to_append = ready;
    if (!ready) filled_.push_back(&slot);
    return true;
  }

  bool try_take(std::span<std::byte> scratch) REQUIRES(mutex_) {
    if (filled_.empty()) return false;
    Slot& slot = *filled_.front();
    filled_.pop_front();
    unlocked(mutex_, [&] {
      if (!slot.fences.empty()) {
        wait_for(slot.fences);
        source_.complete(slot.batch, scratch);
      }
      slot.fences = sink_.take(slot.batch, scratch);
    });
    slot.to_append = true;
    return true;
  }

  bool try_append() REQUIRES(mutex_) {
    std::vector<Slot*> run;
    for (Slot& slot : slots_) {
      if (!slot.to_append || std::ssize(run) == max_append_) break;
      slot.to_append = false;
      run.push_back(&slot);
    }
    if (run.empty()) return false;
    unlocked(mutex_, [&] {
      std::vector<const Batch*> batches;
      std::int64_t bytes = 0;
      for (Slot* slot : run) {
        wait_for(slot->fences);
        batches.push_back(&slot->batch);
        bytes += slot->batch.payload();
      }
      sink_.append(batches);
      monitor_.advance(bytes);
    });
    for (std::size_t i = 0; i < run.size(); ++i, slots_.pop_front()) {
      free_.push_back(slots_.front().buffer);
      bytes_in_use_ -= slots_.front().batch.size;
    }
    return true;
  }

  Batcher& batcher_;
  Source& source_;
  Sink& sink_;
  const Staging& staging_;
  Monitor& monitor_;
  std::int64_t threads_ = 1;
  std::int64_t max_append_ = 1;  ///< In batches.

  Mutex mutex_;
  CondVar changed_;
  std::vector<std::span<std::byte>> free_
      GUARDED_BY(mutex_);                      ///< The last one was used last, and may be in cache.
  std::deque<Slot> slots_ GUARDED_BY(mutex_);  ///< In the order of the batcher.
  std::deque<Slot*> filled_ GUARDED_BY(mutex_);
  std::int64_t bytes_in_use_ GUARDED_BY(mutex_) = 0;
  std::int64_t peak_bytes_ GUARDED_BY(mutex_) = 0;
  bool batching_ GUARDED_BY(mutex_) = false;
  bool exhausted_ GUARDED_BY(mutex_) = false;
  std::optional<Error> error_ GUARDED_BY(mutex_);
};

}  // namespace

// Two even on one core, so that one can compute while the other waits for storage.
int choose_threads(int requested) {
  if (requested > 0) return requested;
  cpu_set_t cores;
  return std::clamp(::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 4, 2,
                    4);
}

std::int64_t run_pipeline(Batcher& batcher, Source& source, Sink& sink, const Staging& staging,
                          Monitor& monitor) {
  return Pipeline(batcher, source, sink, staging, monitor).run();
}

}  // namespace shardkeep
