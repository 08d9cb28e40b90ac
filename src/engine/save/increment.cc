#include "engine/save/increment.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

using native::kSlots;

/// What a rank knows of a tensor. An owner that has only its record knows nothing.
struct Sameness {
  static auto fields(auto& self) { return std::tie(self.has_changed, self.old_slot); }
  void merge(const Sameness& later) {
    has_changed = has_changed || later.has_changed;
    old_slot = std::max(old_slot, later.old_slot);
  }

  bool has_changed = false;
  int old_slot = 0;
};

/// Less than this is written with the rest, since it is not worth a file on every rank.
bool is_worth_a_slot(std::uint64_t bytes, std::uint64_t beside) { return 64 * bytes > beside; }

int slot_of(const native::DataFile& file) { return static_cast<int>(file.id >> 32); }

}  // namespace

bool Increment::follows_last(ProcessGroup& group) {
  const bool fits = !last_.save_id.empty() && last_.fingerprint == next_.fingerprint &&
                    last_.compress == next_.compress;
  if (group.least(fits ? 1 : 0, {}) == 0) last_ = {};
  return !last_.save_id.empty();
}

bool Increment::is_as_written(const native::Baseline::File& file) const {
  bool is_same = false;
  error_from([&] {
    const auto found = storage_.open(last_.folder / file.row.name_in(last_.save_id));
    is_same = found->size() == file.row.length && found->stamp() == file.stamp;
  });
  return is_same;
}

void Increment::compare(const Outgoing& outgoing, Source& source, const Staging& staging,
                        Monitor& monitor) {
  std::erase_if(last_.files, [&](const auto& row) { return !is_as_written(row.second); });
  std::vector<const native::PieceDigest*> expected;
  for (const native::NewPiece& piece : outgoing.pieces) {
    const auto old = last_.pieces.find(piece.ordinal);
    const bool is_stored = old != last_.pieces.end() && last_.files.contains(old->second.slot);
    expected.push_back(is_stored ? &old->second.digest : nullptr);
  }
  unchanged_ = find_unchanged(outgoing.pieces, expected, source, staging, monitor);
}

void Increment::choose_slots(const Layout& layout, const RankPlan& plan, const Outgoing& outgoing,
                             const Router& router) {
  Peers& peers = router.peers();
  const std::size_t count = outgoing.pieces.size();
  unchanged_.resize(count);
  piece_slots_.assign(count, 0);
  next_.slot_bytes[0] = job_bytes_ = peers.sum(outgoing.bytes);
  std::uint64_t own = 0;
  for (std::size_t i = 0; i < count; ++i) own += unchanged_[i] ? outgoing.bytes_of(i) : 0;
  if (!is_worth_a_slot(peers.sum(own), job_bytes_)) return;

  std::vector<Packet<Sameness>> packets;
  for (std::size_t i = 0; i < count; ++i) {
    const int old_slot = unchanged_[i] ? last_.pieces.at(outgoing.pieces[i].ordinal).slot : 0;
    const Key& key = layout.entries()[outgoing.parts[i]->local].key;
    packets.push_back({RecordName(key).digest(), {!unchanged_[i], old_slot}});
  }
  for (const Record& record : plan.records)
    packets.push_back({RecordName(record.entry.key).digest(), {}});
  const std::vector<Reduced<Sameness>> tensors = router.reduce_by_key(std::move(packets));

  SlotBytes unchanged = {};
  for (std::size_t i = 0; i < count; ++i) {
    if (!tensors[i].total.has_changed) unchanged[tensors[i].total.old_slot] += outgoing.bytes_of(i);
  }
  for (const auto& [slot, bytes] : last_.slot_bytes) unchanged[slot] = peers.sum(unchanged[slot]);
  const std::array<int, kSlots> new_slots = assign_slots(unchanged);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Sameness& tensor = tensors[i].total;
    const int slot = tensor.has_changed ? 0 : new_slots[tensor.old_slot];
    (i < count ? piece_slots_[i] : record_slots_.emplace_back()) = slot;
  }
}

// The last slot is left free for what is set apart. If the others cannot hold all the old ones, the
// two smallest are merged there, or one would be written again in every save.
std::array<int, kSlots> Increment::assign_slots(const SlotBytes& unchanged) {
  constexpr int kApart = kSlots - 1;
  std::vector<int> taken;
  for (const auto& [old, written] : last_.slot_bytes) {
    if (unchanged[old] > 0 && 2 * unchanged[old] >= written) taken.push_back(old);
  }
  std::ranges::stable_sort(taken, std::greater(), [&](int old) { return unchanged[old]; });
  std::uint64_t rest = std::reduce(unchanged.begin(), unchanged.end());
  const std::uint64_t changed = job_bytes_ - rest;
  if (taken.size() >= kApart)
    taken.resize(is_worth_a_slot(unchanged[taken[kApart - 1]], changed) ? kApart - 2 : kApart - 1);
  std::array<int, kSlots> new_slots = {};
  for (int slot = 0; const int old : taken) {
    new_slots[old] = ++slot;
    taken_from_[slot] = old;
    next_.slot_bytes[slot] = last_.slot_bytes.at(old);
    rest -= unchanged[old];
  }
  next_.slot_bytes[0] = changed + rest;
  if (!is_worth_a_slot(rest, changed)) return new_slots;
  next_.slot_bytes[0] = changed;
  next_.slot_bytes[kApart] = rest;
  apart_.file_id = native::file_id_of(rank_, kApart);
  std::ranges::replace(new_slots, 0, kApart);
  return new_slots;
}

Path Increment::new_path(int slot) const {
  return next_.folder / native::data_name(next_.save_id, native::file_id_of(rank_, slot));
}

bool Increment::take_over(const Share& share) {
  const std::set<int> used(piece_slots_.begin(), piece_slots_.end());
  for (const auto& [slot, old] : taken_from_) {
    if (!used.contains(slot)) continue;
    native::DataFile row = last_.files.at(old).row;
    if (!share(last_.folder / row.name_in(last_.save_id), new_path(slot))) return false;
    row.id = native::file_id_of(rank_, slot);
    next_.files[slot] = {std::move(row)};
  }
  return true;
}

void Increment::forgo() {
  for (const auto& [slot, old] : std::exchange(taken_from_, {})) storage_.remove(new_path(slot));
  next_.files.clear();
  next_.slot_bytes = {{0, job_bytes_}};
  std::ranges::fill(piece_slots_, 0);
  record_slots_.clear();
}

void Increment::narrow(Outgoing& outgoing) {
  std::vector<std::size_t> apart;
  std::vector<std::size_t> others;
  for (std::size_t i = 0; i < outgoing.pieces.size(); ++i) {
    const std::uint64_t ordinal = outgoing.pieces[i].ordinal;
    const int slot = piece_slots_[i];
    if (taken_from_.contains(slot)) {
      next_.pieces[ordinal] = {slot, last_.pieces.at(ordinal).digest};
      continue;
    }
    if (outgoing.is_tensor[i]) next_.pieces[ordinal] = {slot};
    (slot == 0 ? others : apart).push_back(i);
  }
  apart_.pieces = apart.size();
  outgoing.keep_only(apart, others);
  for (const native::NewPiece& piece : outgoing.pieces) written_.push_back(piece.ordinal);
  digests_ = std::make_unique<Digests>(outgoing.pieces);
}

void Increment::note_files(std::vector<native::DataFile>& files, Monitor& monitor) {
  for (std::size_t i = 0; i < written_.size(); ++i) {
    const auto piece = next_.pieces.find(written_[i]);
    if (piece != next_.pieces.end()) piece->second.digest = digests_->of(i);
  }
  for (const native::DataFile& row : std::exchange(files, {})) next_.files[slot_of(row)] = {row};
  for (auto& [slot, file] : next_.files) {
    file.stamp = storage_.open(new_path(slot))->stamp();
    files.push_back(file.row);
    monitor.advance();
  }
}

std::vector<Record> Increment::in_slots(std::vector<Record> records) const {
  for (std::size_t i = 0; i < record_slots_.size(); ++i) {
    for (Run& run : records[i].entry.runs)
      run.first.file += native::file_id_of(0, record_slots_[i]);
  }
  return records;
}

}  // namespace shardkeep
