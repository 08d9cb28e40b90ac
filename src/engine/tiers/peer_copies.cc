#include "engine/tiers/peer_copies.h"

#include "storage/files.h"

namespace shardkeep {
namespace {

/// All ranks meet after each slice, which a longer one makes rarer but pushes out of the cache.
constexpr std::int64_t kLargestCopySlice = 8 << 20;

/// A holder takes its senders one after another.
struct Acceptance {
  static auto fields(auto& self) { return std::tie(self.turn, self.files); }

  std::size_t turn = 0;
  std::vector<native::StepFile> files;  ///< Those that it does not have already.
};

}  // namespace

std::int64_t PeerCopies::Stream::bytes_left() const {
  std::int64_t bytes = -offset;
  for (const native::StepFile& file : files) bytes += file.length;
  return bytes;
}

void PeerCopies::copy(const std::vector<native::StepFile>& files, int holder,
                      const ProcessGroup::Watcher& moved) {
  using Files = std::vector<native::StepFile>;
  wire::Outbox outbox;
  if (!files.empty()) outbox.send(holder, files);
  const auto offers = std::make_shared<std::vector<std::pair<int, Files>>>();
  wire::for_each<Files>(group_.exchange(outbox.take()), [&](int sender, Files offered) {
    received_.insert(received_.end(), offered.begin(), offered.end());
    offers->emplace_back(sender, std::move(offered));
  });
  if (earlier_) {
    group_.run("linking unchanged copies", [self = shared_from_this(), offers](Monitor&) {
      for (auto& [sender, offered] : *offers) self->leave_out_shared(offered);
    });
  }

  wire::Outbox replies;
  for (std::size_t turn = 0; turn < offers->size(); ++turn)
    replies.send((*offers)[turn].first, Acceptance{turn, (*offers)[turn].second});
  const auto accepted = wire::decode_all<Acceptance>(group_.exchange(replies.take()));
  const std::size_t turns = ~group_.least(~offers->size(), {});
  for (std::size_t turn = 0; turn < turns; ++turn) {
    const bool sends = !accepted.empty() && accepted[0].turn == turn;
    const bool receives = turn < offers->size();
    if (sends) outgoing_.files.assign(accepted[0].files.begin(), accepted[0].files.end());
    if (receives)
      incoming_.files.assign((*offers)[turn].second.begin(), (*offers)[turn].second.end());
    take_turn(sends ? holder : kNoPeer, receives ? (*offers)[turn].first : kNoPeer, moved);
  }
}

void PeerCopies::take_turn(int to, int from, const ProcessGroup::Watcher& moved) {
  const std::span pool = workspace_->staging(false).memory;
  const auto slice = static_cast<std::int64_t>(group_.least(
      std::min(std::ssize(pool) / 2 / kAlignment * kAlignment, kLargestCopySlice), {}));
  const std::uint64_t own_slices = divide_up(outgoing_.bytes_left(), slice);
  std::span<std::byte> received;
  for (std::uint64_t left = ~group_.least(~own_slices, {});; --left) {
    const std::span sent = pool.first(std::min(outgoing_.bytes_left(), slice));
    group_.run("copying files between nodes",
               [self = shared_from_this(), received, sent](Monitor&) {
                 self->write(received);
                 self->read(sent);
               });
    if (left == 0) return;
    received = pool.subspan(slice, std::min(incoming_.bytes_left(), slice));
    try {
      group_.transfer(to, sent, from, received);
    } catch (...) {
      workspace_->abandon_pool();
      throw;
    }
    sent_bytes_ += std::ssize(sent);
    if (moved) moved(sent_bytes_);
  }
}

void PeerCopies::leave_out_shared(std::vector<native::StepFile>& offered) {
  Storage& storage = workspace_->storage();
  std::erase_if(offered, [&](const native::StepFile& file) {
    const bool is_shared = earlier_->share(storage, file, path_of(file));
    if (is_shared) copies_->add(storage, file, path_of(file));
    return is_shared;
  });
}

void PeerCopies::read(std::span<std::byte> buffer) {
  auto& [files, offset] = outgoing_;
  while (!buffer.empty()) {
    if (offset == 0) reading_ = workspace_->storage().open(path_of(files.front()));
    const std::int64_t length = std::min(std::ssize(buffer), files.front().length - offset);
    reading_->read(offset, buffer.first(length));
    buffer = buffer.subspan(length);
    offset = (offset + length) % files.front().length;
    if (offset > 0) return;
    reading_.reset();
    files.pop_front();
  }
}

void PeerCopies::write(ByteSpan bytes) {
  Storage& storage = workspace_->storage();
  auto& [files, offset] = incoming_;
  while (!bytes.empty()) {
    const native::StepFile file = files.front();
    if (offset == 0) writing_ = storage.create(path_of(file), {file.length});
    const std::int64_t length = std::min(std::ssize(bytes), file.length - offset);
    append_bytes(*writing_, bytes.first(length));
    bytes = bytes.subspan(length);
    offset = (offset + length) % file.length;
    if (offset > 0) return;
    std::exchange(writing_, nullptr)->finish();
    if (earlier_) copies_->add(storage, file, path_of(file));
    files.pop_front();
  }
}

}  // namespace shardkeep
