#include <algorithm>
#include <deque>

#include "base/errors.h"
#include "support/simulation.h"
#include "support/turns.h"

namespace shardkeep::test {
namespace {

/// Matches the ranks' sends and receives, and runs whichever rank can go on.
class Switch {
 public:
  struct Transfer {
    bool is_pending() const { return !sent.empty() || !received.empty(); }

    int to = 0;
    ByteSpan sent;
    int from = 0;
    std::span<std::byte> received;
    bool is_blocked = false;
  };

  explicit Switch(int ranks) : turns(ranks), transfers_(ranks) {
    for (int rank = 1; rank < ranks; ++rank) ready_.push_back(rank);
  }

  int size() const { return static_cast<int>(transfers_.size()); }

  void run(int rank, const Transfer& wanted) {
    Transfer& own = transfers_[rank] = wanted;
    if (!own.sent.empty()) match(rank, own.to);
    if (!own.received.empty()) match(own.from, rank);
    if (!own.is_pending()) return;
    own.is_blocked = true;
    run_next();
    turns.await(rank);
    if (std::exchange(own, {}).is_pending())
      fail(ErrorCode::kCommunication, "rank {} would wait for ever", rank);
  }

  /// If no rank can go on, one that is blocked wakes up to fail.
  void run_next() {
    if (ready_.empty()) {
      const auto blocked = std::ranges::find_if(transfers_, &Transfer::is_blocked);
      if (blocked == transfers_.end()) return;
      ready_.push_back(static_cast<int>(blocked - transfers_.begin()));
    }
    const int rank = ready_.front();
    ready_.pop_front();
    turns.give_to(rank);
  }

  Turns turns;

 private:
  void match(int sender, int receiver) {
    Transfer& out = transfers_.at(sender);
    Transfer& in = transfers_.at(receiver);
    if (out.to != receiver || in.from != sender) return;
    if (out.sent.empty() || out.sent.size() != in.received.size()) return;
    std::ranges::copy(std::exchange(out.sent, {}), std::exchange(in.received, {}).begin());
    for (const int rank : {sender, receiver}) {
      Transfer& transfer = transfers_[rank];
      if (!transfer.is_pending() && std::exchange(transfer.is_blocked, false))
        ready_.push_back(rank);
    }
  }

  std::vector<Transfer> transfers_;
  std::deque<int> ready_;
};

class Port final : public Network {
 public:
  Port(Switch& all, int rank) : switch_(all), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return switch_.size(); }
  int ranks_on_host() const override { return std::min(size(), 8); }

  void connect(int peer, Duration timeout) override {
    if (std::ranges::count(links_, peer) > 0) return;
    links_.push_back(peer);
    std::byte greeting = {};
    std::byte answer = {};
    transfer(peer, {&greeting, 1}, peer, {&answer, 1}, timeout);
  }
  void disconnect(int peer) override { std::erase(links_, peer); }

  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration /*timeout*/) override {
    if (!sent.empty()) require_link(to);
    if (!received.empty()) require_link(from);
    switch_.run(rank_, {to, sent, from, received});
  }

  std::shared_ptr<Network> duplicate() override { return std::make_shared<Port>(*this); }
  void abandon(const Error& /*reason*/) noexcept override {}

 private:
  void require_link(int peer) const {
    if (std::ranges::count(links_, peer) == 0)
      fail(ErrorCode::kCommunication, "rank {} has no link to rank {}", rank_, peer);
  }

  Switch& switch_;
  const int rank_;
  std::vector<int> links_;
};

}  // namespace

void simulate_network(int ranks, const std::function<void(const std::shared_ptr<Network>&)>& body) {
  Switch all(ranks);
  const auto run_rank = [&](int rank) {
    const auto port = std::make_shared<Port>(all, rank);
    for (const int peer : neighbours(rank, ranks)) port->connect(peer, {});
    body(port);
  };
  all.turns.run(run_rank, [&](int /*rank*/) { all.run_next(); });
}

}  // namespace shardkeep::test
