#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/errors.h"
#include "base/mutex.h"
#include "comm/communicator.h"
#include "comm/relay.h"
#include "shardkeep/mpi.h"

namespace shardkeep::mpi {
namespace {

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::kCommunication, "{} failed: {}", call, std::string_view(text.data(), length));
}

int count_of(std::size_t size) {
  if (size > static_cast<std::size_t>(std::numeric_limits<int>::max())) {
    fail(ErrorCode::kCommunication, "a message of {} bytes is too long for MPI", size);
  }
  return static_cast<int>(size);
}

bool is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

bool all_done(std::vector<MPI_Request>& requests) {
  int done = 0;
  check(MPI_Testall(count_of(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        "MPI_Testall");
  return done != 0;
}

/// The buffers and requests of one call. Collectives cannot be cancelled, so after a failure MPI
/// may still write to them at any time, and they have to stay for the life of the process.
struct InFlight {
  std::vector<std::uint64_t> numbers;
  Bytes bytes;
  std::vector<Message> outgoing;
  std::vector<Message> incoming;
  std::vector<MPI_Request> requests;
  std::vector<MPI_Request> sends;
};

void keep_forever(std::unique_ptr<InFlight> call) {
  struct Kept {
    Mutex mutex;
    std::vector<std::unique_ptr<InFlight>> calls GUARDED_BY(mutex);
  };
  static auto* const kept = new Kept;
  const MutexLock lock(kept->mutex);
  kept->calls.push_back(std::move(call));
}

/// Only non-blocking calls are used: MPI's own waits spin on a core, and never time out.
class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(MPI_Comm parent) {
    if (!is_running() || parent == MPI_COMM_NULL) {
      fail(ErrorCode::kInvalidArgument,
           "shardkeep::mpi::communicator needs a communicator between MPI_Init and MPI_Finalize");
    }
    check(MPI_Comm_dup(parent, &comm_), "MPI_Comm_dup");
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(comm_, &size_), "MPI_Comm_size");
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
          "MPI_Comm_split_type");
    check(MPI_Comm_size(host, &ranks_on_host_), "MPI_Comm_size");
    check(MPI_Comm_free(&host), "MPI_Comm_free");
    check(MPI_Query_thread(&thread_level_), "MPI_Query_thread");
  }
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;

  ~MpiCommunicator() override {
    if (call_) {
      keep_forever(std::move(call_));
    } else if (is_running() && ::getpid() == process_) {
      MPI_Comm_free(&comm_);
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  int ranks_on_host() const override { return ranks_on_host_; }

  void minimum(std::span<std::uint64_t> numbers, Duration timeout) override {
    begin_call();
    // Some MPI libraries order unsigned numbers as if they were signed. With the top bit flipped,
    // the signed order is the one that is wanted, everywhere.
    const auto flip = [](std::uint64_t number) { return number ^ (std::uint64_t{1} << 63); };
    call_->numbers.resize(numbers.size());
    std::ranges::transform(numbers, call_->numbers.begin(), flip);
    reduce(MPI_INT64_T, MPI_MIN, timeout);
    std::ranges::transform(call_->numbers, numbers.begin(), flip);
    call_.reset();
  }

  // MPI does not say what a sum that overflows is, so the halves are added apart.
  std::uint64_t sum(std::uint64_t number, Duration timeout) override {
    begin_call();
    call_->numbers = {number >> 32, number & 0xffffffff};
    reduce(MPI_UINT64_T, MPI_SUM, timeout);
    number = (call_->numbers[0] << 32) + call_->numbers[1];
    call_.reset();
    return number;
  }

  void broadcast(Bytes& bytes, int root, Duration timeout) override {
    const auto broadcast_raw = [&](void* data, std::size_t size) {
      complete(timeout, [&] {
        check(MPI_Ibcast(data, count_of(size), MPI_BYTE, root, comm_, new_request()), "MPI_Ibcast");
      });
    };
    begin_call();
    call_->numbers = {bytes.size()};
    broadcast_raw(call_->numbers.data(), sizeof(std::uint64_t));
    call_->bytes = std::move(bytes);
    call_->bytes.resize(call_->numbers[0]);
    broadcast_raw(call_->bytes.data(), call_->bytes.size());
    bytes = std::move(call_->bytes);
    call_.reset();
  }

  // A synchronous send finishes only when it is being received. Each rank joins a barrier once its
  // own sends have, so when the barrier ends no message is still to be found.
  std::vector<Message> exchange(std::vector<Message> outgoing, Duration timeout) override {
    begin_call();
    tag_ = 1 - tag_;  // A quick rank may be one exchange ahead, but never two.
    call_->outgoing = std::move(outgoing);
    const auto send_all = [&] {
      for (const Message& message : call_->outgoing) {
        check(MPI_Issend(message.bytes.data(), count_of(message.bytes.size()), MPI_BYTE,
                         message.peer, tag_, comm_, &call_->sends.emplace_back()),
              "MPI_Issend");
      }
    };
    bool in_barrier = false;
    poll(timeout, kLongestPause, send_all, [&] {
      while (receive_one()) {
      }
      if (!in_barrier && all_done(call_->sends)) {
        check(MPI_Ibarrier(comm_, new_request()), "MPI_Ibarrier");
        in_barrier = true;
      }
      return in_barrier && all_done(call_->requests);
    });
    std::vector<Message> incoming = std::move(call_->incoming);
    call_.reset();
    std::ranges::sort(incoming, {}, &Message::peer);
    return incoming;
  }

  // MPI may move a long message a fragment at each poll, and the peers are known to be ready, so
  // this wait yields but does not sleep.
  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    begin_call();
    const auto start = [&] {
      check(MPI_Irecv(received.data(), count_of(received.size()), MPI_BYTE,
                      received.empty() ? MPI_PROC_NULL : from, kTransferTag, comm_, new_request()),
            "MPI_Irecv");
      check(MPI_Isend(sent.data(), count_of(sent.size()), MPI_BYTE,
                      sent.empty() ? MPI_PROC_NULL : to, kTransferTag, comm_, new_request()),
            "MPI_Isend");
    };
    poll(timeout, {}, start, [&] { return all_done(call_->requests); });
    call_.reset();
  }

  std::shared_ptr<Communicator> duplicate() override {
    if (call_) fail(ErrorCode::kCommunication, "an earlier MPI call failed");
    return communicator(comm_);
  }

  void set_background(bool background) override {
    relaying_ = background && thread_level_ < MPI_THREAD_MULTIPLE;
  }
  bool needs_serving() const override { return relaying_; }
  bool serve() override { return relay_.serve(); }

 private:
  void begin_call() {
    if (call_) fail(ErrorCode::kCommunication, "an earlier MPI call failed");
    call_ = std::make_unique<InFlight>();
  }

  MPI_Request* new_request() { return &call_->requests.emplace_back(); }

  void reduce(MPI_Datatype type, MPI_Op operation, Duration timeout) {
    complete(timeout, [&] {
      check(MPI_Iallreduce(MPI_IN_PLACE, call_->numbers.data(), count_of(call_->numbers.size()),
                           type, operation, comm_, new_request()),
            "MPI_Iallreduce");
    });
  }

  bool receive_one() {
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status = {};
    check(MPI_Improbe(MPI_ANY_SOURCE, tag_, comm_, &found, &handle, &status), "MPI_Improbe");
    if (found == 0) return false;
    int count = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &count), "MPI_Get_count");
    call_->incoming.push_back({status.MPI_SOURCE, Bytes(count)});
    check(MPI_Imrecv(call_->incoming.back().bytes.data(), count, MPI_BYTE, &handle, new_request()),
          "MPI_Imrecv");
    return true;
  }

  void complete(Duration timeout, const std::function<void()>& start) {
    poll(timeout, kLongestPause, start, [&] { return all_done(call_->requests); });
  }

  /// All use of MPI during a call is within `start` and `done`, so they can run on another thread.
  void poll(Duration timeout, Clock::duration longest_pause, const std::function<void()>& start,
            const std::function<bool()>& done) {
    const std::function<bool()> step = [&, started = false]() mutable {
      if (!is_running()) fail(ErrorCode::kCommunication, "MPI has been finalized");
      if (!std::exchange(started, true)) start();
      return done();
    };
    bool in_time = !relaying_ || relay_.run(step, timeout);
    for (const Backoff backoff(timeout, longest_pause); in_time && !relaying_ && !step();)
      in_time = backoff.pause();
    if (!in_time) {
      fail(ErrorCode::kCommunication, "another rank has not answered in {:g} s", seconds(timeout));
    }
  }

  static constexpr int kTransferTag = 2;  ///< Exchanges use 0 and 1.
  static constexpr Clock::duration kLongestPause = std::chrono::milliseconds(1);

  const pid_t process_ = ::getpid();
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int ranks_on_host_ = 1;
  int thread_level_ = MPI_THREAD_SINGLE;
  int tag_ = 0;
  bool relaying_ = false;
  Relay relay_;
  std::unique_ptr<InFlight> call_;  ///< Set during a call, and for good after one that failed.
};

}  // namespace

std::shared_ptr<Communicator> communicator(MPI_Comm comm) {
  return std::make_shared<MpiCommunicator>(comm);
}

}  // namespace shardkeep::mpi
