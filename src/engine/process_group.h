#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "engine/task.h"
#include "plan/router.h"

namespace shardkeep {

/// What a rank brings to the start of a collective call.
struct Call {
  std::string action;   ///< Such as "save 'run/step-1'". It must be the same on all ranks,
  std::string options;  ///< and so must this.
  std::optional<Error> error = {};
  bool unchanged = false;  ///< Whether this rank could reuse its plan.
};

struct Agreement {
  bool unchanged = false;  ///< On all ranks.

  std::string id;  ///< Random, and the same on all ranks.
};

/// What the ranks do for each other's work while that runs.
class Service {
 public:
  virtual ~Service() = default;

  /// Whether this rank's work is waiting for another rank.
  virtual bool has_requests() = 0;

  /// How long the other ranks may be left waiting for this one.
  virtual Clock::duration pause() = 0;

  /// Collective. Answers some of the requests.
  virtual void serve() = 0;

  /// Fails all requests, and any that follow.
  virtual void close() noexcept = 0;
};

/// The ranks of a job, taking the steps of a call together. Every step has one outcome: it returns
/// on all ranks, or throws on all the error of the lowest rank that failed.
class ProcessGroup final : public Peers {
 public:
  struct Outcome {
    std::int64_t bytes = 0;  ///< That this rank's work moved.
    int slowest_rank = 0;
  };

  /// Hears, at its start and about ten times a second, how many bytes this rank's work has moved.
  using Watcher = std::function<void(std::int64_t)>;

  ProcessGroup(std::shared_ptr<Communicator> communicator, Duration timeout);

  Communicator& communicator() const { return *communicator_; }

  void set_timeout(Duration timeout);

  int rank() const override { return communicator_->rank(); }
  int size() const override { return communicator_->size(); }

  /// The first step of a call: one reduction of a fixed size.
  Agreement open(const Call& call);

  /// A step of computing, on this thread.
  void attempt(const std::function<void()>& work, Blame blame) override;
  void attempt(const std::function<void()>& work) { attempt(work, Blame::kRank); }

  /// A step that ends in `error`, if there is one. Returns the least of the ranks' numbers.
  std::uint64_t least(std::uint64_t number, const std::optional<Error>& error,
                      Blame blame = Blame::kRank);

  /// The `error` of the lowest rank that has one, as it is, and without ending the call. It names
  /// that rank unless it names another.
  std::optional<Error> first_error(const std::optional<Error>& error);

  /// Ends the call with an error that all ranks have.
  [[noreturn]] void refuse(const Error& error);

  /// The rank with the longest `time`.
  int slowest(Clock::duration time);

  /// A step that may block. While it runs the ranks exchange heartbeats, so a slow rank is waited
  /// for, a failure cancels the others, and a rank that is stuck `doing` it is named.
  Outcome run(const char* doing, Task::Work work, const Watcher& watcher = {});

  /// Sets what goes on beside each `run` for the rest of this call, on all ranks or on none.
  void set_service(const std::shared_ptr<Service>& service) { service_ = service; }

  /// As `run`, but for tidying up: it is less patient, and returns the error.
  std::optional<Error> tidy(const char* doing, Task::Work work);

  /// For steps whose failure cannot change the outcome of the call. Returns the error.
  std::optional<Error> forgive(const std::function<void()>& steps);

  std::vector<Message> exchange(std::vector<Message> outgoing) override;
  std::uint64_t sum(std::uint64_t number) override {
    return communicator_->sum(number, reply_timeout());
  }

  void broadcast_bytes(Bytes& bytes, int root) override {
    communicator_->broadcast(bytes, root, reply_timeout());
  }

  /// See Communicator::transfer.
  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received) {
    communicator_->transfer(to, sent, from, received, reply_timeout());
  }

  /// Makes the next `open`, or `run` that has to wait, fail with kInterrupted; or takes that back.
  /// Thread-safe.
  void interrupt(bool wanted) noexcept { interrupted_ = wanted; }

  /// Whether work that a step gave up on is still running after `patience`.
  bool has_straggler(Clock::duration patience = {});

  /// For the end of a call that threw `error`. If the other ranks may not have thrown it too, the
  /// group is out of step, and the result says so.
  Error account_for(const Error& error);

  /// Puts a group that was out of step back into use, once its communicator has connected afresh.
  void resume();

 private:
  /// A busy rank answers within a heartbeat, and a stuck one says so after the timeout.
  Duration reply_timeout() const { return timeout_ + 4 * heartbeat_; }

  bool watch(const Task& task, const Watcher& watcher, Service* service) const;
  int supervise(const char* doing, Task& task, Duration patience, const Watcher& watcher);
  Outcome run_with(const char* doing, Task::Work work, Duration patience, const Watcher& watcher);
  void fall_out_of_step(const Error& cause);
  void refuse_different_calls(const std::string& description);
  Error share(const std::optional<Error>& own, std::uint64_t failed_rank, Blame blame);

  std::shared_ptr<Communicator> communicator_;
  Duration timeout_ = {};
  Duration heartbeat_ = {};
  std::uint64_t calls_ = 0;
  std::string action_;
  bool error_is_shared_ = false;
  std::atomic<bool> interrupted_ = false;
  std::optional<Error> broken_by_;
  std::weak_ptr<Service> service_;
  std::vector<std::unique_ptr<Task>> stragglers_;
};

}  // namespace shardkeep
