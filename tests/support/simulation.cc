#include "support/simulation.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/errors.h"

namespace shardkeep::test {
namespace {

/// What the ranks have put into one call. Each adds to it in turn, and reads it a round later.
struct Round {
  std::string_view call;
  bool out_of_step = false;
  std::vector<std::uint64_t> numbers;
  Bytes bytes;
  std::vector<std::vector<Message>> inboxes;
};

class Job {
 public:
  explicit Job(int ranks) : size(ranks), turns_(ranks), left_(ranks) {}

  void await_turn(int rank) {
    std::unique_lock lock(mutex_);
    turns_[rank].wait(lock, [&] { return running_ == rank; });
  }

  /// Calls `put` on this round, lets all other ranks do so too, and returns the round.
  Round& meet(int rank, std::string_view call, const std::function<void(Round&)>& put) {
    if (filling_.call.empty()) filling_.call = call;
    filling_.out_of_step = filling_.out_of_step || filling_.call != call;
    if (!filling_.out_of_step) put(filling_);
    pass_turn(rank);
    await_turn(rank);
    if (full_.out_of_step) fail(ErrorCode::kCommunication, "another rank did not call {}", call);
    return full_;
  }

  void leave(int rank) {
    left_[rank] = true;
    ++leavers_;
    if (leavers_ < size) pass_turn(rank);
  }

  const int size;

 private:
  void pass_turn(int rank) {
    do {
      rank = (rank + 1) % size;
      if (rank != 0) continue;
      full_ = std::exchange(filling_, {});
      full_.out_of_step = full_.out_of_step || leavers_ > 0;
    } while (left_[rank]);
    {
      const std::lock_guard lock(mutex_);
      running_ = rank;
    }
    turns_[rank].notify_one();
  }

  std::mutex mutex_;  // Guards running_. The rest belongs to the rank that is running.
  int running_ = 0;
  std::deque<std::condition_variable> turns_;
  std::vector<bool> left_;
  int leavers_ = 0;
  Round filling_;
  Round full_;
};

/// While it lives, new threads get no guard page. With one, each stack is two mappings of the
/// 65,530 that Linux allows a process.
class UnguardedStacks {
 public:
  UnguardedStacks() { set_guard(0); }
  UnguardedStacks(const UnguardedStacks&) = delete;
  UnguardedStacks& operator=(const UnguardedStacks&) = delete;
  ~UnguardedStacks() { set_guard(4096); }

 private:
  static void set_guard(std::size_t bytes) {
    pthread_attr_t attributes;
    pthread_getattr_default_np(&attributes);
    pthread_attr_setguardsize(&attributes, bytes);
    pthread_setattr_default_np(&attributes);
    pthread_attr_destroy(&attributes);
  }
};

class Member final : public Communicator {
 public:
  Member(Job& job, int rank) : job_(job), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return job_.size; }
  int ranks_on_host() const override { return std::min(job_.size, 8); }

  void minimum(std::span<std::uint64_t> numbers, Duration /*timeout*/) override {
    const Round& round = job_.meet(rank_, "minimum", [&](Round& all) {
      all.numbers.resize(numbers.size(), ~std::uint64_t{0});
      for (std::size_t i = 0; i < numbers.size(); ++i) {
        all.numbers[i] = std::min(all.numbers[i], numbers[i]);
      }
    });
    std::copy_n(round.numbers.begin(), std::min(numbers.size(), round.numbers.size()),
                numbers.begin());
  }

  std::uint64_t sum(std::uint64_t number, Duration /*timeout*/) override {
    const auto add = [&](Round& all) {
      all.numbers.resize(1);
      all.numbers[0] += number;
    };
    return job_.meet(rank_, "sum", add).numbers[0];
  }

  void broadcast(Bytes& bytes, int root, Duration /*timeout*/) override {
    const auto offer = [&](Round& all) {
      if (rank_ == root) all.bytes = bytes;
    };
    bytes = job_.meet(rank_, "broadcast", offer).bytes;
  }

  std::vector<Message> exchange(std::vector<Message> outgoing, Duration /*timeout*/) override {
    const auto post = [&](Round& all) {
      all.inboxes.resize(job_.size);
      for (Message& message : outgoing) {
        all.inboxes.at(message.peer).push_back({rank_, std::move(message.bytes)});
      }
    };
    return std::move(job_.meet(rank_, "exchange", post).inboxes[rank_]);
  }

  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    std::vector<Message> outgoing;
    if (!sent.empty()) outgoing.push_back({to, Bytes(sent.begin(), sent.end())});
    const std::vector<Message> incoming = exchange(std::move(outgoing), timeout);
    if (incoming.empty() && received.empty()) return;
    if (incoming.size() != 1 || incoming[0].peer != from ||
        incoming[0].bytes.size() != received.size()) {
      fail(ErrorCode::kCommunication, "the two ends of a transfer do not match");
    }
    std::ranges::copy(incoming[0].bytes, received.begin());
  }

 private:
  Job& job_;
  const int rank_;
};

}  // namespace

void simulate(int ranks, const std::function<void(const std::shared_ptr<Communicator>&)>& body) {
  Job job(ranks);
  std::vector<std::optional<Error>> errors(ranks);
  {
    const UnguardedStacks unguarded;
    std::vector<std::jthread> threads(ranks);
    for (int rank = ranks; rank-- > 0;) {  // Rank 0 is last, since it starts at once.
      threads[rank] = std::jthread([&, rank] {
        job.await_turn(rank);
        errors[rank] = error_from([&] { body(std::make_shared<Member>(job, rank)); });
        job.leave(rank);
      });
    }
  }
  for (const std::optional<Error>& error : errors) {
    if (error) throw Error(*error);
  }
}

}  // namespace shardkeep::test
