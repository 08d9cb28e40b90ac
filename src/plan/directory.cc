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

/// An Answer on its way. Most pass unchanged, so the record stays encoded.
struct Reply {
  static auto fields(auto& self) { return std::tie(self.record, self.runs); }

  static Reply of(const Record& record, std::size_t runs) {
    return {std::string(text_of(wire::encode(record))), runs};
  }
  Record decoded() const { return wire::decode<Record>(bytes_of(record)); }

  std::string record;  ///< Empty if there is none.
  std::size_t runs = 0;
};

Reply narrow(const Record& record, std::size_t runs, const Wanted& wanted) {
  if (runs <= kFewRuns) return Reply::of(record, runs);
  Record part = {record.entry.without_runs(), record.zone, record.cell};
  if (!wanted.boxes.empty()) {
    const BoxIndex index(pointers_to(wanted.boxes));
    std::ranges::copy_if(record.entry.runs, std::back_inserter(part.entry.runs),
                         [&](const Run& run) { return !index.overlapping(run.hull()).empty(); });
  }
  return Reply::of(part, runs);
}

}  // namespace

Directory::Directory(const Router& router, const Owners& owners, std::vector<Record> records)
    : router_(router), owners_(owners), records_(std::move(records)) {
  held_.reserve(records_.size());
  for (const Record& record : records_)
    held_.push_back({address_of(RecordName(record)), held_.size()});
  std::ranges::sort(held_, {}, &Held::address);
  const auto twice = std::ranges::adjacent_find(held_, {}, &Held::address);
  if (twice != held_.end())
    fail(ErrorCode::kCorrupt, "{} is listed twice", quote(records_[twice->record].entry.key));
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
  const std::vector<Reply> replies = router_.ask(
      packets,
      [&](const Address& address, const Wanted& wanted) {
        const auto found = std::ranges::lower_bound(held_, address, {}, &Held::address);
        if (found == held_.end() || found->address != address) return Reply();
        found->asked = true;
        const Record& record = records_[found->record];
        return narrow(record, record.entry.runs.size(), wanted);
      },
      [](const Reply& all, const Wanted& wanted) {
        return all.runs <= kFewRuns ? all : narrow(all.decoded(), all.runs, wanted);
      });
  packets = decltype(packets)();
  std::vector<std::optional<Answer>> answers(replies.size());
  for (std::size_t i = 0; i < replies.size(); ++i) {
    if (!replies[i].record.empty()) answers[i] = {replies[i].decoded(), replies[i].runs};
  }
  return answers;
}

std::vector<Entry> Directory::rank_copies() const {
  std::vector<Entry> entries;
  for (const Record& record : records_) {
    const Entry& entry = record.entry;
    if (!record.zone && !entry.shape.empty() && RankCopiesKey::parse(entry.key)) {
      entries.push_back(entry.without_runs());
    }
  }
  return entries;
}

std::vector<Key> Directory::unasked() const {
  std::vector<Key> keys;
  for (const Held& held : held_) {
    const Record& record = records_[held.record];
    if (!held.asked && !record.zone) keys.push_back(record.entry.key);
  }
  return keys;
}

}  // namespace shardkeep
