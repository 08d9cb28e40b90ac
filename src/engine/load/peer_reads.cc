#include "engine/load/peer_reads.h"

#include <algorithm>
#include <iterator>

#include "base/copy_bytes.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kShortRange = 64 << 10;
constexpr int kManyRanks = 3;

/// A rank asks for about so much in the messages of a round, and answers with about so much.
constexpr std::int64_t kMostAsked = 256 << 10;
constexpr std::int64_t kMostAnswered = 1 << 20;

constexpr std::size_t kMostRanges = 256;

}  // namespace

struct PeerReads::Range {
  static auto fields(auto& self) {
    return std::tie(self.name, self.file_length, self.offset, self.length);
  }

  std::string name;
  std::int64_t file_length = 0;
  std::int64_t offset = 0;
  std::int64_t length = 0;
};

/// It is in the queue until it is done, has failed or is cancelled.
struct PeerReads::Read {
  bool wants_message() const { return rest.length <= kShortRange || is_contested; }

  int server = 0;
  Range rest;
  std::byte* destination = nullptr;
  bool is_queued = true;
  bool is_contested = false;  ///< Its server has been busy, perhaps with the same range.
  std::optional<Error> error = {};
};

struct PeerReads::Question {
  int server = kNoPeer;
  std::vector<Range> ranges;
  std::vector<std::shared_ptr<Read>> reads;  ///< One for each of those.
  std::int64_t bytes = 0;
};

struct PeerReads::Demand {
  static auto fields(auto& self) { return std::tie(self.range, self.ranks); }
  void merge(const Demand& later) { ranks += later.ranks; }

  Range range;
  int ranks = 1;
};

struct PeerReads::Reply {
  enum class Kind : std::uint8_t { kNotNow, kMessage, kBulk, kFailure };
  static auto fields(auto& self) { return std::tie(self.kind, self.text, self.range, self.code); }

  Kind kind = Kind::kNotNow;
  std::string text = {};  ///< The bytes, or why `range` could not be read.
  std::size_t range = 0;
  ErrorCode code = ErrorCode::kInternal;
};

class PeerReads::ReadFence final : public Fence {
 public:
  ReadFence(PeerReads& owner, Read read)
      : owner_(owner), read_(std::make_shared<Read>(std::move(read))) {
    const MutexLock lock(owner_.mutex_);
    owner_.queue_.push_back(read_);
  }
  ~ReadFence() override {
    const MutexLock lock(owner_.mutex_);
    read_->is_queued = false;
    owner_.queue_.remove(read_);
  }

  void wait() override {
    const MutexLock lock(owner_.mutex_);
    while (read_->is_queued && !owner_.is_closed_) owner_.changed_.wait(owner_.mutex_);
    if (read_->is_queued) fail(ErrorCode::kInternal, "interrupted");
    if (read_->error) throw Error(*read_->error);
  }

 private:
  PeerReads& owner_;
  const std::shared_ptr<Read> read_;
};

class PeerReads::PeerFile final : public ReadableFile {
 public:
  PeerFile(std::shared_ptr<PeerReads> owner, int server, std::string name, std::int64_t length)
      : owner_(std::move(owner)), server_(server), name_(std::move(name)), length_(length) {}

  std::int64_t size() const override { return length_; }
  std::uint64_t stamp() const override { return 0; }
  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    read_direct(offset, buffer)->wait();
  }
  std::unique_ptr<Fence> read_direct(std::int64_t offset,
                                     std::span<std::byte> buffer) const override {
    return std::make_unique<ReadFence>(
        *owner_, Read{server_, {name_, length_, offset, std::ssize(buffer)}, buffer.data()});
  }

 private:
  const std::shared_ptr<PeerReads> owner_;
  const int server_;
  const std::string name_;
  const std::int64_t length_;
};

std::unique_ptr<ReadableFile> open_copy(Storage& storage, const Path& path,
                                        std::int64_t tail_bytes) {
  try {
    return storage.open(path, tail_bytes);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    fail(ErrorCode::kReplaced, "{} was removed while it was being read", quote(path));
  }
}

// Even the smallest pool must be left with what a load needs beside its shared chunks.
std::size_t PeerReads::room_in(const Workspace& workspace) {
  const std::int64_t size = std::ssize(workspace.staging(false).memory);
  return std::max(size < 16 * kMaxBlockBytes ? 1 : size / 4 / kMaxBlockBytes, std::int64_t{1}) *
         kMaxBlockBytes;
}

void PeerReads::start() {
  slice_bytes_ = static_cast<std::int64_t>(group_.least(room_in(*workspace_) / 2, {}));
  last_round_ = Clock::now();
  group_.set_service(shared_from_this());
}

std::unique_ptr<ReadableFile> PeerReads::open(int server, const std::string& name,
                                              std::int64_t length) {
  return std::make_unique<PeerFile>(shared_from_this(), server, name, length);
}

bool PeerReads::has_requests() {
  const MutexLock lock(mutex_);
  return !queue_.empty() && !is_closed_;
}

// One round is usually followed by another, but while all ranks read their own files there is none.
Clock::duration PeerReads::pause() {
  if (has_requests()) return {};
  return std::clamp<Clock::duration>((Clock::now() - last_round_) / 2,
                                     std::chrono::microseconds(200), std::chrono::milliseconds(20));
}

void PeerReads::close() noexcept {
  const MutexLock lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

void PeerReads::serve() {
  std::uint64_t for_messages = 0;
  std::uint64_t for_bulk = 0;
  {
    const MutexLock lock(mutex_);
    for (const auto& read : queue_) (read->wants_message() ? for_messages : for_bulk) = 1;
  }
  const std::uint64_t counts = group_.sum(for_bulk << 32 | for_messages);
  if (counts << 32 > 0) serve_messages();
  if (counts >> 32 > 0) serve_in_bulk();
  last_round_ = Clock::now();
  const MutexLock lock(mutex_);
  queue_.remove_if([](const auto& read) { return !read->is_queued; });
  changed_.notify_all();
}

void PeerReads::serve_messages() {
  std::vector<std::shared_ptr<Read>> reads;
  std::vector<Packet<Demand>> demands;
  {
    const MutexLock lock(mutex_);
    std::int64_t asked = 0;
    for (const std::shared_ptr<Read>& read : queue_) {
      if (asked >= kMostAsked || reads.size() == kMostRanges) break;
      if (!read->wants_message()) continue;
      Range range = read->rest;
      asked += range.length = std::min(range.length, kMostAsked);
      demands.push_back({router_.address_at(read->server, wire::digest(range)), {range}});
      reads.push_back(read);
    }
  }
  std::int64_t answered = 0;
  const auto respond = [&](const Address& /*address*/, const Demand& demand) {
    const std::int64_t length = demand.range.length;
    if (answered >= kMostAnswered || (length > kShortRange && demand.ranks < kManyRanks))
      return Reply();
    answered += length;
    const std::span room = workspace_->staging(false).memory.first(length);
    return read_for_peer({demand.range}, room)
        .value_or(Reply{Reply::Kind::kMessage, std::string(text_of(room))});
  };
  const std::vector<Reply> replies =
      router_.ask(demands, respond, [](const Reply& reply, const Demand&) { return reply; });
  const MutexLock lock(mutex_);
  for (std::size_t i = 0; i < reads.size(); ++i) {
    reads[i]->is_contested &= replies[i].kind == Reply::Kind::kMessage;
    if (replies[i].kind != Reply::Kind::kNotNow)
      deliver(*reads[i], replies[i], bytes_of(replies[i].text));
  }
}

void PeerReads::serve_in_bulk() {
  const Question asked = next_question();
  wire::Outbox outbox;
  if (asked.server != kNoPeer) {
    if (from_ != kNoPeer && from_ != asked.server)  // An empty question says goodbye.
      outbox.send(std::exchange(from_, kNoPeer), std::vector<Range>());
    outbox.send(asked.server, asked.ranges);
  }
  ByteSpan sent;
  std::vector<Message> replies = grant(group_.exchange(outbox.take()), sent);
  Reply reply;
  wire::for_each<Reply>(group_.exchange(std::move(replies)), [&](int /*peer*/, Reply one) {
    if (one.kind == Reply::Kind::kNotNow) from_ = kNoPeer;
    reply = std::move(one);
  });
  const bool is_granted = reply.kind == Reply::Kind::kBulk;
  if (is_granted) from_ = asked.server;
  const std::span received =
      workspace_->staging(false).memory.subspan(slice_bytes_, is_granted ? asked.bytes : 0);
  is_using_pool_ = true;
  group_.transfer(to_, sent, from_, received);
  is_using_pool_ = false;

  const bool is_refused = reply.kind == Reply::Kind::kNotNow && asked.server != kNoPeer;
  refused_by_ = is_refused ? asked.server : kNoPeer;
  const MutexLock lock(mutex_);
  if (is_refused) asked.reads[0]->is_contested = true;
  if (reply.kind == Reply::Kind::kFailure) deliver(*asked.reads.at(reply.range), reply, {});
  for (std::size_t i = 0, at = 0; is_granted && i < asked.reads.size();
       at += asked.ranges[i++].length)
    deliver(*asked.reads[i], reply, received.subspan(at, asked.ranges[i].length));
}

PeerReads::Question PeerReads::next_question() {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Read>> reads;
  std::ranges::copy_if(queue_, std::back_inserter(reads),
                       [](const auto& read) { return read->is_queued && !read->wants_message(); });
  if (reads.empty()) return {};
  const auto other =
      std::ranges::find_if(reads, [&](const auto& read) { return read->server != refused_by_; });
  Question question;
  question.server = other == reads.end() ? refused_by_ : (*other)->server;
  for (const std::shared_ptr<Read>& read : reads) {
    if (question.bytes == slice_bytes_ || question.ranges.size() == kMostRanges) break;
    if (read->server != question.server) continue;
    Range& range = question.ranges.emplace_back(read->rest);
    range.length = std::min(range.length, slice_bytes_ - question.bytes);
    question.bytes += range.length;
    question.reads.push_back(read);
  }
  return question;
}

// Each round prefers another rank. The last one that was served is told if it no longer is.
std::vector<Message> PeerReads::grant(const std::vector<Message>& questions, ByteSpan& bulk) {
  int chosen = kNoPeer;
  std::vector<Range> ranges;
  ++rounds_;
  for (std::size_t i = 0; i < questions.size(); ++i) {
    const auto& [peer, message] = questions[(i + rounds_) % questions.size()];
    auto wanted = wire::decode<std::vector<Range>>(message);
    if (wanted.empty()) to_ = kNoPeer;
    if (wanted.empty() || chosen != kNoPeer) continue;
    chosen = peer;
    ranges = std::move(wanted);
  }
  if (chosen == kNoPeer) return {};

  std::int64_t bytes = 0;
  for (const Range& range : ranges) bytes += range.length;
  const std::span room = workspace_->staging(false).memory.first(bytes);
  const std::optional<Reply> failure = read_for_peer(std::move(ranges), room);
  wire::Outbox outbox;
  outbox.send(chosen, failure.value_or(Reply{Reply::Kind::kBulk}));
  if (failure) return outbox.take();
  if (to_ != kNoPeer && to_ != chosen) outbox.send(to_, Reply());
  to_ = chosen;
  bulk = room;
  return outbox.take();
}

std::optional<PeerReads::Reply> PeerReads::read_for_peer(std::vector<Range> ranges,
                                                         std::span<std::byte> room) {
  const auto position = std::make_shared<std::size_t>(0);
  is_using_pool_ = true;
  const Task reading([self = shared_from_this(), ranges = std::move(ranges), room,
                      position](Monitor& /*monitor*/) mutable {
    for (; *position < ranges.size(); room = room.subspan(ranges[(*position)++].length)) {
      const Range& range = ranges[*position];
      const Path path = self->folder_ / range.name;
      const auto file = self->served_.get(
          range.name, 1, [&] { return open_copy(self->workspace_->storage(), path); });
      if (file->size() != range.file_length) {
        fail(ErrorCode::kCorrupt, "{} is damaged: it has {} bytes, and should have {}", quote(path),
             file->size(), range.file_length);
      }
      file->read(range.offset, room.first(range.length));
    }
  });
  if (!reading.wait_for(workspace_->timeout()))
    fail(ErrorCode::kTimeout, "no progress while reading {} for other ranks", quote(folder_));
  is_using_pool_ = false;
  const auto error = reading.error();
  if (!error) return std::nullopt;
  return Reply{Reply::Kind::kFailure, error->what(), *position, error->code()};
}

void PeerReads::deliver(Read& read, const Reply& reply, ByteSpan bytes) {
  if (reply.kind == Reply::Kind::kFailure) {
    read.error = Error(reply.code, fmt::format("on rank {}, {}", read.server, reply.text),
                       {.file = folder_ / read.rest.name});
    read.is_queued = false;
  }
  if (!read.is_queued) return;
  copy_bytes(bytes, read.destination);
  read.destination += bytes.size();
  read.rest.offset += std::ssize(bytes);
  read.rest.length -= std::ssize(bytes);
  read.is_queued = read.rest.length > 0;
}

}  // namespace shardkeep
