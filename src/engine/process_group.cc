#include "engine/process_group.h"

#include <algorithm>
#include <array>
#include <limits>
#include <random>

namespace shardkeep {
namespace {

constexpr std::uint64_t kNoRank = std::numeric_limits<std::uint64_t>::max();

/// How long work gets to stop once it is cancelled, and how long tidying may stand still.
constexpr Duration kGrace = std::chrono::seconds(10);

struct SharedError {
  static auto fields(auto& self) {
    return std::tie(self.code, self.message, self.context.rank, self.context.key,
                    self.context.file);
  }

  ErrorCode code = ErrorCode::kInternal;
  std::string message;
  ErrorContext context;
};

constexpr int kRankBits = 24;

/// A number that is least for the longest time, and has the rank in it.
std::uint64_t slowness(Clock::duration time, int rank) {
  const std::uint64_t microseconds = time / std::chrono::microseconds(1);
  return ~microseconds << kRankBits | static_cast<std::uint64_t>(rank);
}

int rank_in(std::uint64_t slowness) { return static_cast<int>(slowness % (1 << kRankBits)); }

std::uint64_t random_number() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>()(random);
}

}  // namespace

ProcessGroup::ProcessGroup(std::shared_ptr<Communicator> communicator, Duration timeout)
    : communicator_(std::move(communicator)) {
  set_timeout(timeout);
}

void ProcessGroup::set_timeout(Duration timeout) {
  timeout_ = timeout;
  heartbeat_ = std::clamp<Duration>(timeout / 4, Duration(1), std::chrono::seconds(1));
}

Agreement ProcessGroup::open(const Call& call) {
  action_ = call.action;
  error_is_shared_ = false;
  service_.reset();
  if (broken_by_) {
    error_is_shared_ = true;
    fail(ErrorCode::kCommunication, "cannot {}: this Checkpointer is out of use since: {}", action_,
         *broken_by_);
  }
  const std::string description =
      fmt::format("call {} is to {}{}", ++calls_, action_, call.options);
  const std::uint64_t hash = checksum(bytes_of(description));
  std::optional<Error> error = call.error;
  if (interrupted_.exchange(false) && !error) error = Error(ErrorCode::kInterrupted, "interrupted");
  const auto from_rank_0 = [&] { return rank() == 0 ? random_number() : kNoRank; };
  // The least complement is the complement of the greatest.
  std::array<std::uint64_t, 6> numbers = {
      hash,          ~hash,        error ? rank() : kNoRank, call.unchanged ? 1U : 0U,

      from_rank_0(), from_rank_0()};
  communicator_->minimum(numbers, reply_timeout());
  const auto [least_hash, not_greatest_hash, failed_rank, unchanged, high, low] = numbers;
  if (least_hash != ~not_greatest_hash) refuse_different_calls(description);
  if (failed_rank != kNoRank) throw share(error, failed_rank, Blame::kRank);
  return {unchanged == 1, fmt::format("{:016x}{:016x}", high, low)};
}

void ProcessGroup::refuse_different_calls(const std::string& description) {
  const std::string first = broadcast(description, 0);
  std::array<std::uint64_t, 1> other = {description == first ? kNoRank : rank()};
  communicator_->minimum(other, reply_timeout());
  const std::string second = broadcast(description, static_cast<int>(other[0]));
  error_is_shared_ = true;
  fail(ErrorCode::kInvalidArgument,
       "the ranks made different calls: on rank 0 {}, but on rank {} {}", first, other[0], second);
}

Error ProcessGroup::share(const std::optional<Error>& own, std::uint64_t failed_rank, Blame blame) {
  SharedError error;
  if (own) {
    const bool named = blame == Blame::kRank && size() > 1;
    error = {own->code(),
             fmt::format("cannot {}: {}{}", action_, named ? fmt::format("rank {}: ", rank()) : "",
                         *own),
             own->context()};
    if (blame == Blame::kRank) error.context.rank = rank();
  }
  error = broadcast(error, static_cast<int>(failed_rank));
  error_is_shared_ = true;
  return {error.code, error.message, error.context};
}

std::uint64_t ProcessGroup::least(std::uint64_t number, const std::optional<Error>& error,
                                  Blame blame) {
  std::array<std::uint64_t, 2> numbers = {number, error ? rank() : kNoRank};
  communicator_->minimum(numbers, reply_timeout());
  if (numbers[1] != kNoRank) throw share(error, numbers[1], blame);
  return numbers[0];
}

void ProcessGroup::attempt(const std::function<void()>& work, Blame blame) {
  least(0, error_from(work), blame);
}

std::optional<Error> ProcessGroup::first_error(const std::optional<Error>& error) {
  const std::uint64_t failed_rank = least(error ? rank() : kNoRank, {});
  if (failed_rank == kNoRank) return std::nullopt;
  SharedError own;
  if (error) own = {error->code(), error->what(), error->context()};
  own.context.rank = own.context.rank.value_or(rank());
  const SharedError first = broadcast(own, static_cast<int>(failed_rank));
  return Error(first.code, first.message, first.context);
}

void ProcessGroup::refuse(const Error& error) {
  error_is_shared_ = true;
  throw Error(error);
}

int ProcessGroup::slowest(Clock::duration time) {
  return rank_in(least(slowness(time, rank()), {}));
}

/// Whether the task ends within a heartbeat, or before the service needs this rank.
bool ProcessGroup::watch(const Task& task, const Watcher& watcher, Service* service) const {
  constexpr Duration kGlance = std::chrono::milliseconds(100);
  bool ended = false;
  for (Duration left = heartbeat_; !ended && left.count() > 0; left -= kGlance) {
    ended = task.wait_for(service != nullptr ? service->pause() : std::min(left, kGlance));
    if (watcher) watcher(task.monitor().bytes());
    if (interrupted_ || service != nullptr) break;
  }
  return ended;
}

int ProcessGroup::supervise(const char* doing, Task& task, Duration patience,
                            const Watcher& watcher) {
  std::optional<Error> own;
  std::optional<Error> outcome;
  Clock::time_point give_up = Clock::time_point::max();
  const std::shared_ptr<Service> service = service_.lock();
  std::array<std::uint64_t, 4> numbers = {};
  Clock::duration time = {};
  for (bool ended = false, waited = false; numbers[1] == 0; waited = true) {
    if (!ended && watch(task, watcher, service.get())) {
      if (!own) own = task.error();
      time = task.run_time();
      ended = true;
    } else if (!ended && task.monitor().idle_time() > patience) {
      own = Error(ErrorCode::kTimeout,
                  fmt::format("no progress for {:g} s while {}", seconds(patience), doing));
      ended = true;
    }
    if ((!ended || waited) && interrupted_.exchange(false) && !own) {
      own = Error(ErrorCode::kInterrupted, fmt::format("interrupted while {}", doing));
    }
    ended = ended || Clock::now() > give_up;
    numbers = {own ? rank() : kNoRank, ended ? 1U : 0U, slowness(time, rank()),
               service && service->has_requests() ? 0U : 1U};
    communicator_->minimum(std::span(numbers).first(service ? 4 : 3), reply_timeout());

    if (numbers[0] != kNoRank && !outcome) {
      task.monitor().cancel();
      if (service) service->close();
      give_up = Clock::now() + kGrace;
      outcome = share(own, numbers[0], Blame::kRank);
    }
    if (numbers[3] == 0 && !outcome) service->serve();
  }
  if (outcome) throw Error(*outcome);
  return rank_in(numbers[2]);
}

ProcessGroup::Outcome ProcessGroup::run_with(const char* doing, Task::Work work, Duration patience,
                                             const Watcher& watcher) {
  auto task = std::make_unique<Task>(std::move(work));
  try {
    if (watcher) watcher(0);
    const int slowest_rank = supervise(doing, *task, patience, watcher);
    return {task->monitor().bytes(), slowest_rank};
  } catch (...) {
    task->monitor().cancel();
    if (const auto service = service_.lock()) service->close();
    if (!task->wait_for(heartbeat_)) stragglers_.push_back(std::move(task));
    throw;
  }
}

ProcessGroup::Outcome ProcessGroup::run(const char* doing, Task::Work work,
                                        const Watcher& watcher) {
  return run_with(doing, std::move(work), timeout_, watcher);
}

std::optional<Error> ProcessGroup::tidy(const char* doing, Task::Work work) {
  return forgive([&] { run_with(doing, std::move(work), std::min(timeout_, kGrace), {}); });
}

std::optional<Error> ProcessGroup::forgive(const std::function<void()>& steps) {
  if (broken_by_) return broken_by_;
  auto error = error_from(steps);
  if (error && error->code() == ErrorCode::kCommunication) fall_out_of_step(*error);
  return error;
}

std::vector<Message> ProcessGroup::exchange(std::vector<Message> outgoing) {
  return communicator_->exchange(std::move(outgoing), reply_timeout());
}

bool ProcessGroup::has_straggler(Clock::duration patience) {
  const Clock::time_point deadline = Clock::now() + patience;
  std::erase_if(stragglers_,
                [&](const auto& task) { return task->wait_for(deadline - Clock::now()); });
  return !stragglers_.empty();
}

Error ProcessGroup::account_for(const Error& error) {
  const bool lost = error.code() == ErrorCode::kCommunication && !broken_by_;
  if (error_is_shared_ && !lost) return error;
  Error cause = error;
  if (error.code() != ErrorCode::kCommunication) {
    cause = {error.code(),
             fmt::format("rank {} has left the call: {}", rank(), error),
             {rank(), error.key(), error.file()}};
  }
  fall_out_of_step(cause);
  return make_error(
      ErrorCode::kCommunication,
      "cannot {}: the ranks lost contact, so the outcome is unknown and nothing was deleted: {}",
      action_, cause);
}

void ProcessGroup::fall_out_of_step(const Error& cause) {
  broken_by_ = cause;
  communicator_->abandon(cause);
}

void ProcessGroup::resume() {
  broken_by_.reset();
  calls_ = 0;
}

}  // namespace shardkeep
