#include "engine/load/peer_reads.h"

#include <algorithm>

#include "base/copy_bytes.h"

namespace shardkeep {
namespace {

/// Up to so much for one rank travels as a message, and up to so much for all of them in a round.
constexpr std::int64_t kMostInMessage = 64 << 10;
constexpr std::int64_t kMostInMessages = 1 << 20;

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
  int server = 0;
  Range rest;
  std::byte* destination = nullptr;
  bool is_queued = true;
  std::optional<Error> error = {};
};

struct PeerReads::Question {
  int server = kNoPeer;
  std::vector<Range> ranges;
  std::vector<std::shared_ptr<Read>> reads;  ///< One for each of those.
  std::int64_t bytes = 0;
};

struct PeerReads::Reply {
  enum class Kind : std::uint8_t { kParting, kMessage, kBulk, kFailure };
  static auto fields(auto& self) { return std::tie(self.kind, self.text, self.range, self.code); }

  Kind kind = Kind::kParting;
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
    if (std::exchange(read_->is_queued, false)) owner_.queue_.remove(read_);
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
  const Question asked = next_question();
  wire::Outbox outbox;
  if (asked.server != kNoPeer) {
    if (from_ != kNoPeer && from_ != asked.server)  // An empty question says goodbye.
      outbox.send(std::exchange(from_, kNoPeer), std::vector<Range>());
    outbox.send(asked.server, asked.ranges);
  }
  is_using_pool_ = true;
  ByteSpan sent;
  std::vector<Message> replies = answer(group_.exchange(outbox.take()), sent);
  Reply reply;
  wire::for_each<Reply>(group_.exchange(std::move(replies)), [&](int /*peer*/, Reply one) {
    if (one.kind != Reply::Kind::kParting) {
      reply = std::move(one);
    } else {
      from_ = kNoPeer;
    }
  });
  const bool is_bulk = reply.kind == Reply::Kind::kBulk;
  if (is_bulk) from_ = asked.server;
  const std::span received =
      workspace_->staging(false).memory.subspan(slice_bytes_, is_bulk ? asked.bytes : 0);
  group_.transfer(to_, sent, from_, received);
  is_using_pool_ = false;

  refused_by_ = reply.kind == Reply::Kind::kParting ? asked.server : kNoPeer;
  if (refused_by_ != asked.server) deliver(asked, reply, is_bulk ? received : bytes_of(reply.text));
  last_round_ = Clock::now();
}

PeerReads::Question PeerReads::next_question() {
  const MutexLock lock(mutex_);
  if (queue_.empty()) return {};
  const auto other =
      std::ranges::find_if(queue_, [&](const auto& read) { return read->server != refused_by_; });
  Question question;
  question.server = other == queue_.end() ? refused_by_ : (*other)->server;
  for (const std::shared_ptr<Read>& read : queue_) {
    if (question.bytes == slice_bytes_ || question.ranges.size() == kMostRanges) break;
    if (read->server != question.server) continue;
    Range& range = question.ranges.emplace_back(read->rest);
    range.length = std::min(range.length, slice_bytes_ - question.bytes);
    question.bytes += range.length;
    question.reads.push_back(read);
  }
  return question;
}

std::vector<Message> PeerReads::answer(const std::vector<Message>& questions, ByteSpan& bulk) {
  struct Answer {
    int peer;
    std::vector<Range> ranges;
    std::int64_t bytes;
    Reply reply;
  };
  const auto answers = std::make_shared<std::vector<Answer>>();
  std::int64_t in_messages = 0;
  bool has_bulk = false;
  ++rounds_;
  for (std::size_t i = 0; i < questions.size(); ++i) {  // Each round begins with another rank.
    const auto& [peer, message] = questions[(i + rounds_) % questions.size()];
    auto ranges = wire::decode<std::vector<Range>>(message);
    std::int64_t bytes = 0;
    for (const Range& range : ranges) bytes += range.length;
    if (ranges.empty()) {
      to_ = kNoPeer;
    } else if (bytes <= kMostInMessage && in_messages + bytes <= kMostInMessages) {
      in_messages += bytes;
      answers->push_back({peer, std::move(ranges), bytes, {Reply::Kind::kMessage}});
    } else if (!std::exchange(has_bulk, true)) {
      answers->push_back({peer, std::move(ranges), bytes, {Reply::Kind::kBulk}});
    }
  }
  if (answers->empty()) return {};

  const std::span pool = workspace_->staging(false).memory;
  const Task reading([self = shared_from_this(), answers, pool](Monitor& /*monitor*/) {
    for (auto& [peer, ranges, bytes, reply] : *answers) {
      const bool is_bulk = reply.kind == Reply::Kind::kBulk;
      reply.text.resize(is_bulk ? 0 : bytes);
      self->read_for_peer(ranges, is_bulk ? pool : std::as_writable_bytes(std::span(reply.text)),
                          reply);
    }
  });
  if (!reading.wait_for(workspace_->timeout()))
    fail(ErrorCode::kTimeout, "no progress while reading {} for other ranks", quote(folder_));
  if (const auto error = reading.error()) throw Error(*error);

  wire::Outbox outbox;
  for (const Answer& each : *answers) {
    outbox.send(each.peer, each.reply);
    if (each.reply.kind != Reply::Kind::kBulk) continue;
    if (to_ != kNoPeer && to_ != each.peer) outbox.send(to_, Reply());
    to_ = each.peer;
    bulk = pool.first(each.bytes);
  }
  return outbox.take();
}

void PeerReads::read_for_peer(const std::vector<Range>& ranges, std::span<std::byte> room,
                              Reply& reply) {
  std::size_t position = 0;
  const auto error = error_from([&] {
    for (; position < ranges.size(); room = room.subspan(ranges[position++].length)) {
      const Range& range = ranges[position];
      const Path path = folder_ / range.name;
      const auto file =
          served_.get(range.name, 1, [&] { return open_copy(workspace_->storage(), path); });
      if (file->size() != range.file_length) {
        fail(ErrorCode::kCorrupt, "{} is damaged: it has {} bytes, and should have {}", quote(path),
             file->size(), range.file_length);
      }
      file->read(range.offset, room.first(range.length));
    }
  });
  if (error) reply = {Reply::Kind::kFailure, error->what(), position, error->code()};
}

void PeerReads::deliver(const Question& asked, const Reply& reply, ByteSpan bytes) {
  const MutexLock lock(mutex_);
  if (reply.kind == Reply::Kind::kFailure) {
    Read& read = *asked.reads.at(reply.range);
    read.error = Error(reply.code, fmt::format("on rank {}, {}", asked.server, reply.text),
                       {.file = folder_ / read.rest.name});
    read.is_queued = false;
  }
  for (std::size_t i = 0; reply.kind != Reply::Kind::kFailure && i < asked.reads.size(); ++i) {
    Read& read = *asked.reads[i];
    const std::int64_t length = asked.ranges[i].length;
    if (read.is_queued) copy_bytes(bytes.first(length), read.destination);
    bytes = bytes.subspan(length);
    read.destination += length;
    read.rest.offset += length;
    read.rest.length -= length;
    read.is_queued = read.is_queued && read.rest.length > 0;
  }
  queue_.remove_if([](const auto& read) { return !read->is_queued; });
  changed_.notify_all();
}

}  // namespace shardkeep
