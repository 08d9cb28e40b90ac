#include "plan/directory.h"

#include "tensor/errors.h"

namespace shardkeep {
namespace {

/// Encloses all that some ranks want of a record, so that each stop on the way back is sent little
/// more than the ranks behind it need.
struct Bounds {
  static auto fields(auto& self) { return std::tie(self.box); }
  void merge(const Bounds& later) {
    if (box && later.box && box->axes() == later.box->axes()) box = enclose(*box, *later.box);
  }

  std::optional<Box> box;
};

Record within(const Record& record, const Bounds& bounds) {
  Record part = {record.entry.without_runs(), record.zone, record.cell};
  if (!bounds.box || bounds.box->axes() != record.entry.shape.size()) return part;
  for (const Run& run : record.entry.runs) {
    if (overlap(run.hull(), *bounds.box)) part.entry.runs.push_back(run);
  }
  return part;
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

std::vector<std::optional<Record>> Directory::ask(const std::vector<Question>& questions) {
  std::vector<Letter<Bounds>> letters;
  letters.reserve(questions.size());
  for (const auto& [name, box] : questions) letters.push_back({address_of(name), {box}});
  using Answer = std::optional<Record>;
  return router_.ask(
      letters,
      [&](const Address& address, const Bounds& bounds) -> Answer {
        const auto found = held_.find(address);
        if (found == held_.end()) return std::nullopt;
        found->second.asked = true;
        return within(found->second.record, bounds);
      },
      [](const Answer& all, const Bounds& bounds) {
        return all ? within(*all, bounds) : Answer();
      });
}

std::vector<Key> Directory::unasked() const {
  std::vector<Key> keys;
  for (const auto& [address, held] : held_) {
    if (!held.asked && !held.record.zone) keys.push_back(held.record.entry.key);
  }
  return keys;
}

}  // namespace shardkeep
