#include "plan/directory.h"

#include <iterator>
#include <numeric>

#include "base/errors.h"
#include "plan/reserved_keys.h"

namespace shardkeep {
namespace {

/// So few are sent unasked, which spares a regular layout a second question.
constexpr std::size_t kFewRuns = 2;

/// Covers all that some ranks want of a record, so that each stop on the way back is sent little
/// more than the ranks behind it need. It never gets longer than the record itself.
struct Wanted {
  static auto fields(auto& self) { return std::tie(self.boxes, self.runs); }
  void merge(Wanted later) {
    std::ranges::move(later.boxes, std::back_inserter(boxes));
    runs = std::max(runs, later.runs);
    shorten();
  }

  void shorten() {
    if (boxes.size() <= runs) return;
    std::ranges::sort(boxes);
    boxes.erase(std::unique(boxes.begin(), boxes.end()), boxes.end());
    if (boxes.size() <= runs / 2) return;
    boxes = {std::accumulate(boxes.begin(), boxes.end(), boxes[0], enclose)};
  }

  std::vector<Box> boxes;
  std::size_t runs = 0;
};

Directory::Answer narrow(const Record& record, std::size_t runs, const Wanted& wanted) {
  if (runs <= kFewRuns) return {record, runs};
  Record part = {record.entry.without_runs(), record.zone, record.cell};
  if (!wanted.boxes.empty()) {
    const BoxIndex index(pointers_to(wanted.boxes));
    std::ranges::copy_if(record.entry.runs, std::back_inserter(part.entry.runs),
                         [&](const Run& run) { return !index.overlapping(run.hull()).empty(); });
  }
  return {std::move(part), runs};
}

}  // namespace

Directory::Directory(const Router& router, const Owners& owners, std::vector<Record> records)
    : router_(router), owners_(owners) {
  for (Record& record : records) {
    const Address address = address_of(RecordName(record));
    const auto [place, is_new] = held_.emplace(address, Held{std::move(record)});
    if (!is_new) {
      fail(ErrorCode::kCorrupt, "{} is listed twice", quote(place->second.record.entry.key));
    }
  }
}

Address Directory::address_of(const RecordName& name) const {
  return router_.address_at(owners_.rank_for(name.route_hash()), name.digest());
}

std::vector<std::optional<Directory::Answer>> Directory::ask(std::vector<Question> questions) {
  std::vector<Packet<Wanted>> packets;
  packets.reserve(questions.size());
  for (auto& [name, boxes, runs] : std::exchange(questions, {})) {
    packets.push_back({address_of(name), {std::move(boxes), runs}});
    packets.back().body.shorten();
  }
  return router_.ask(
      packets,
      [&](const Address& address, const Wanted& wanted) -> std::optional<Answer> {
        const auto found = held_.find(address);
        if (found == held_.end()) return std::nullopt;
        auto& [record, asked] = found->second;
        asked = true;
        return narrow(record, record.entry.runs.size(), wanted);
      },
      [](const std::optional<Answer>& all, const Wanted& wanted) {
        return all ? narrow(all->record, all->runs, wanted) : all;
      });
}

std::vector<Entry> Directory::rank_copies() const {
  std::vector<Entry> entries;
  for (const auto& [address, held] : held_) {
    const Entry& entry = held.record.entry;
    if (!held.record.zone && !entry.shape.empty() && RankCopiesKey::parse(entry.key)) {
      entries.push_back(entry.without_runs());
    }
  }
  return entries;
}

std::vector<Key> Directory::unasked() const {
  std::vector<Key> keys;
  for (const auto& [address, held] : held_) {
    if (!held.asked && !held.record.zone) keys.push_back(held.record.entry.key);
  }
  return keys;
}

}  // namespace shardkeep
