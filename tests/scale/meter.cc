#include "scale/meter.h"

#include <ctime>

namespace shardkeep::scale {
namespace {

std::int64_t cpu_nanoseconds() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

Costs Meter::measure(const std::function<Report(const Observer&)>& call) {
  costs_ = {};
  planning_ = true;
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
  if (peer != rank()) peers_.insert(peer);
}

void Meter::note_file(const std::string& name) {
  const Charge none(nullptr);
  files_.insert(name);
}

void Meter::add_traffic(std::size_t bytes) {
  (planning_ ? costs_.plan_bytes : costs_.commit_bytes) += static_cast<std::int64_t>(bytes);
}

void Meter::add_messages(const std::vector<Message>& messages) {
  for (const Message& message : messages) {
    if (message.peer == rank()) continue;
    note_peer(message.peer);
    add_traffic(message.bytes.size());
    ++costs_.messages;
    costs_.message_bytes += std::ssize(message.bytes);
  }
}

void Meter::minimum(std::span<std::uint64_t> numbers, Duration timeout) {
  aside([&] { real_->minimum(numbers, timeout); });
  add_traffic(2 * numbers.size_bytes());
}

std::uint64_t Meter::sum(std::uint64_t number, Duration timeout) {
  aside([&] { number = real_->sum(number, timeout); });
  add_traffic(2 * sizeof number);
  return number;
}

// What crosses between ranks is copied on both sides, so that each rank frees what it allocated.
void Meter::broadcast(Bytes& bytes, int root, Duration timeout) {
  Bytes passing;
  aside([&] { real_->broadcast(passing = bytes, root, timeout); });
  bytes = passing;
  add_traffic(2 * bytes.size());
  const Charge none(nullptr);
  passing = Bytes();
}

std::vector<Message> Meter::exchange(std::vector<Message> outgoing, Duration timeout) {
  std::vector<Message> passing;
  aside([&] {
    passing = real_->exchange(outgoing, timeout);
    add_messages(outgoing);
    add_messages(passing);
  });
  std::vector<Message> incoming = passing;
  const Charge none(nullptr);
  passing = std::vector<Message>();
  return incoming;
}

void Meter::transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                     Duration timeout) {
  aside([&] { real_->transfer(to, sent, from, received, timeout); });
}

}  // namespace shardkeep::scale
