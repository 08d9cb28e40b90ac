#pragma once

#include <map>
#include <set>
#include <string>

#include "comm/communicator.h"
#include "scale/heap.h"
#include "shardkeep/report.h"

namespace shardkeep::scale {

/// What one rank spent on one call. Traffic counts both ways, and a reduction or a broadcast as its
/// payload, once each way.
struct Costs {
  static auto fields(auto& self) {
    return std::tie(self.memory, self.messages, self.message_bytes, self.plan_bytes,
                    self.commit_bytes, self.peers, self.files, self.moved, self.share, self.steps);
  }

  std::int64_t memory = 0;         ///< The peak of its heap, since its engine was made.
  std::int64_t messages = 0;       ///< Between two ranks,
  std::int64_t message_bytes = 0;  ///< and their length.
  std::int64_t plan_bytes = 0;     ///< Of all traffic, until tensor bytes begin to move,
  std::int64_t commit_bytes = 0;   ///< and from then on.
  std::int64_t peers = 0;          ///< That it sent to or heard from, tensor bytes included.
  std::int64_t files = 0;          ///< That it opened to read.
  std::int64_t moved = 0;          ///< Report::bytes.
  std::int64_t share = 0;          ///< Its bytes, each divided by the number of its replicas.
  /// Nanoseconds of CPU time before each call of the communicator, while planning.
  std::vector<std::int64_t> steps = {};
};

/// A communicator that counts what passes through it, and its rank's heap and CPU time in between.
class Meter final : public Communicator {
 public:
  explicit Meter(std::shared_ptr<Communicator> real) : real_(std::move(real)) {}

  /// `call` gets an observer to pass on. What it leaves on the heap counts in later calls too.
  Costs measure(const std::function<Report(const Observer&)>& call);

  void note_peer(int peer);
  void note_file(const std::string& name);

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  int ranks_on_host() const override { return real_->ranks_on_host(); }
  void minimum(std::span<std::uint64_t> numbers, Duration timeout) override;
  std::uint64_t sum(std::uint64_t number, Duration timeout) override;
  void broadcast(Bytes& bytes, int root, Duration timeout) override;
  std::vector<Message> exchange(std::vector<Message> outgoing, Duration timeout) override;
  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override;

 private:
  /// Runs `work` with the clock stopped and the heap uncounted.
  void aside(const std::function<void()>& work);
  void add_traffic(std::size_t bytes);
  void add_messages(const std::vector<Message>& messages);

  std::shared_ptr<Communicator> real_;
  HeapAccount heap_;
  Costs costs_;
  bool planning_ = false;
  std::int64_t resumed_ = 0;
  std::set<int> peers_;
  std::set<std::string> files_;
};

}  // namespace shardkeep::scale
