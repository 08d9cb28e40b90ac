#include "support/simulation.h"

#include <algorithm>

#include "base/errors.h"
#include "support/turns.h"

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
  explicit Job(int ranks) : size(ranks), turns(ranks), left_(ranks) {}

  /// Calls `put` on this round, lets all other ranks do so too, and returns the round.
  Round& meet(int rank, std::string_view call, const std::function<void(Round&)>& put) {
    if (filling_.call.empty()) filling_.call = call;
    filling_.out_of_step = filling_.out_of_step || filling_.call != call;
    if (!filling_.out_of_step) put(filling_);
    pass_turn(rank);
    turns.await(rank);
    if (full_.out_of_step) fail(ErrorCode::kCommunication, "another rank did not call {}", call);
    return full_;
  }

  void leave(int rank) {
    left_[rank] = true;
    ++leavers_;
    if (leavers_ < size) pass_turn(rank);
  }

  const int size;
  Turns turns;

 private:
  void pass_turn(int rank) {
    do {
      rank = (rank + 1) % size;
      if (rank != 0) continue;
      full_ = std::exchange(filling_, {});
      full_.out_of_step = full_.out_of_step || leavers_ > 0;
    } while (left_[rank]);
    turns.give_to(rank);
  }

  std::vector<bool> left_;
  int leavers_ = 0;
  Round filling_;
  Round full_;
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
  job.turns.run([&](int rank) { body(std::make_shared<Member>(job, rank)); },
                [&](int rank) { job.leave(rank); });
}

}  // namespace shardkeep::test
