#pragma once

#include <set>
#include <string>

#include "comm/network.h"
#include "scale/heap.h"
#include "shardkeep/report.h"

namespace shardkeep::scale {

/// What one rank spent on one call. Traffic counts both ways. On a Network it is every message. On
/// another Communicator, a reduction or a broadcast counts as its payload, once each way.
struct Costs {
  static auto fields(auto& self) {
    return std::tie(self.memory, self.messages, self.message_bytes, self.plan_bytes,
                    self.commit_bytes, self.peers, self.files, self.moved, self.share, self.steps,
                    self.trace);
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
  /// If asked for, three numbers for each message on a Network: sender, receiver and length.
  std::vector<std::int64_t> trace = {};
};

/// Counts what one rank sends, and its heap and CPU time in between. It belongs to the thread that
/// made it.
class Meter {
 public:
  Meter(int rank, bool traces);
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  static Meter& of_this_thread();

  /// These count what passes through them. The meter must outlive them.
  std::shared_ptr<Communicator> watch(std::shared_ptr<Communicator> real);
  std::shared_ptr<Network> watch(std::shared_ptr<Network> real);

  /// `call` gets an observer to pass on. What it leaves on the heap counts in later calls too.
  Costs measure(const std::function<Report(const Observer&)>& call);

  void note_peer(int peer);
  void note_file(const std::string& name);

 private:
  class MeteredCommunicator;
  class MeteredNetwork;

  /// Runs `work` with the clock stopped and the heap uncounted.
  void aside(const std::function<void()>& work);
  void add_traffic(std::size_t bytes);
  void add_message(int sender, int receiver, std::size_t bytes);

  const int rank_;
  const bool traces_;
  HeapAccount heap_;
  Costs costs_;
  bool planning_ = false;
  std::int64_t resumed_ = 0;
  std::int64_t clock_ = 0;
  std::set<int> peers_;
  std::set<std::string> files_;
};

}  // namespace shardkeep::scale
