#include "scale/meter.h"

#include <algorithm>
#include <ctime>
#include <map>

namespace shardkeep::scale {
namespace {

std::int64_t cpu_nanoseconds() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

thread_local Meter* own_meter = nullptr;

/// By sender and receiver. Simulated ranks take turns, so it needs no lock.
std::multimap<std::pair<int, int>, std::int64_t> clocks_in_flight;

}  // namespace

Meter::Meter(int rank, bool traces) : rank_(rank), traces_(traces) { own_meter = this; }

Meter& Meter::of_this_thread() { return *own_meter; }

Costs Meter::measure(const std::function<Report(const Observer&)>& call) {
  costs_ = {};
  planning_ = true;
  clock_ = 0;
  const Observer observer = {.progress = [&](const Progress& progress) {
    if (!planning_ || progress.phase == "plan") return;
    aside([] {});
    planning_ = false;
  }};
  heap_.peak = heap_.held.load();
  resumed_ = cpu_nanoseconds();
  {
    const Charge charge(&heap_);
    costs_.moved = call(observer).bytes;
  }
  costs_.memory = heap_.peak;
  costs_.peers = std::ssize(std::exchange(peers_, {}));
  costs_.files = std::ssize(std::exchange(files_, {}));
  return costs_;
}

void Meter::aside(const std::function<void()>& work) {
  const std::int64_t spent = cpu_nanoseconds() - resumed_;
  const Charge none(nullptr);
  if (planning_) costs_.steps.push_back(spent);
  work();
  resumed_ = cpu_nanoseconds();
}

void Meter::note_peer(int peer) {
  const Charge none(nullptr);
  if (peer != rank_) peers_.insert(peer);
}

void Meter::note_file(const std::string& name) {
  const Charge none(nullptr);
  files_.insert(name);
}

void Meter::add_traffic(std::size_t bytes) {
  (planning_ ? costs_.plan_bytes : costs_.commit_bytes) += static_cast<std::int64_t>(bytes);
}

void Meter::add_message(int sender, int receiver, std::size_t bytes) {
  if (sender == receiver) return;
  note_peer(sender == rank_ ? receiver : sender);
  add_traffic(bytes);
  ++costs_.messages;
  const auto length = static_cast<std::int64_t>(bytes);
  costs_.message_bytes += length;
  if (traces_) costs_.trace.insert(costs_.trace.end(), {sender, receiver, length});
}

// What crosses between ranks is copied on both sides, so that each rank frees what it allocated.
class Meter::MeteredCommunicator final : public Communicator {
 public:
  MeteredCommunicator(Meter& meter, std::shared_ptr<Communicator> real)
      : meter_(meter), real_(std::move(real)) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  int ranks_on_host() const override { return real_->ranks_on_host(); }

  void minimum(std::span<std::uint64_t> numbers, Duration timeout) override {
    meter_.aside([&] { real_->minimum(numbers, timeout); });
    meter_.add_traffic(2 * numbers.size_bytes());
  }

  std::uint64_t sum(std::uint64_t number, Duration timeout) override {
    meter_.aside([&] { number = real_->sum(number, timeout); });
    meter_.add_traffic(2 * sizeof number);
    return number;
  }

  void broadcast(Bytes& bytes, int root, Duration timeout) override {
    Bytes passing;
    meter_.aside([&] { real_->broadcast(passing = bytes, root, timeout); });
    bytes = passing;
    meter_.add_traffic(2 * bytes.size());
    const Charge none(nullptr);
    passing = Bytes();
  }

  std::vector<Message> exchange(std::vector<Message> outgoing, Duration timeout) override {
    std::vector<Message> passing;
    meter_.aside([&] {
      passing = real_->exchange(outgoing, timeout);
      for (const auto& [peer, bytes] : outgoing) meter_.add_message(rank(), peer, bytes.size());
      for (const auto& [peer, bytes] : passing) meter_.add_message(peer, rank(), bytes.size());
    });
    std::vector<Message> incoming = passing;
    const Charge none(nullptr);
    passing = std::vector<Message>();
    return incoming;
  }

  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    meter_.aside([&] { real_->transfer(to, sent, from, received, timeout); });
  }

 private:
  Meter& meter_;
  const std::shared_ptr<Communicator> real_;
};

// The ranks of a tree take different numbers of steps. So each keeps a clock of CPU time, which a
// message puts forward to its sender's, and planning is one step as long as that clock shows.
class Meter::MeteredNetwork final : public Network {
 public:
  MeteredNetwork(Meter& meter, std::shared_ptr<Network> real)
      : meter_(meter), real_(std::move(real)) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  int ranks_on_host() const override { return real_->ranks_on_host(); }

  void connect(int peer, Duration timeout) override {
    const Charge none(nullptr);
    real_->connect(peer, timeout);
  }

  void disconnect(int peer) override { real_->disconnect(peer); }

  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    const Charge none(nullptr);
    if (!received.empty()) meter_.add_message(from, rank(), received.size());
    if (!sent.empty()) meter_.add_message(rank(), to, sent.size());
    meter_.clock_ += cpu_nanoseconds() - meter_.resumed_;
    if (!sent.empty()) clocks_in_flight.emplace(std::pair(rank(), to), meter_.clock_);
    real_->transfer(to, sent, from, received, timeout);
    if (!received.empty()) {
      const auto oldest = clocks_in_flight.lower_bound({from, rank()});
      meter_.clock_ = std::max(meter_.clock_, clocks_in_flight.extract(oldest).mapped());
    }
    if (meter_.planning_) meter_.costs_.steps = {meter_.clock_};
    meter_.resumed_ = cpu_nanoseconds();
  }

  std::shared_ptr<Network> duplicate() override { return meter_.watch(real_->duplicate()); }
  void abandon(const Error& reason) noexcept override { real_->abandon(reason); }

 private:
  Meter& meter_;
  const std::shared_ptr<Network> real_;
};

std::shared_ptr<Communicator> Meter::watch(std::shared_ptr<Communicator> real) {
  return std::make_shared<MeteredCommunicator>(*this, std::move(real));
}

std::shared_ptr<Network> Meter::watch(std::shared_ptr<Network> real) {
  return std::make_shared<MeteredNetwork>(*this, std::move(real));
}

}  // namespace shardkeep::scale
