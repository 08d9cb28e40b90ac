#include "plan/record.h"

#include <iterator>

#include "base/errors.h"
#include "tensor/key_codec.h"

namespace shardkeep {
namespace {

/// Each tie has its own copy of the runs that it shares.
constexpr std::int64_t kMaxTiedRuns = 1 << 21;

using Records = std::map<Digest, Record>;

void add_runs(const Records& records, const std::optional<Box>& zone, int divisions, Entry& entry) {
  const auto found = records.find(RecordName(entry.tied_to.value_or(entry.key), zone).digest());
  check_supplier(entry, found == records.end() ? nullptr : &found->second, divisions);
  const Record& record = found->second;
  entry.runs.insert(entry.runs.end(), record.entry.runs.begin(), record.entry.runs.end());
  if (!record.is_divided()) return;
  const Grid cells = record.cells();
  for (std::int64_t i = 0; i < cells.size(); ++i) {
    add_runs(records, cells.cell(i), divisions + 1, entry);
  }
}

}  // namespace

void Record::merge(Record later) {
  std::ranges::move(later.entry.runs, std::back_inserter(entry.runs));
}

std::uint64_t Record::stored_bytes() const {
  const std::uint64_t box_bytes = 16 * entry.shape.size();
  std::uint64_t bytes = 64 + KeyCodec::encode(entry.key).size() + (zone ? 2 : 1) * box_bytes;
  for (const Run& run : entry.runs) bytes += box_bytes + 16 + 32 * run.repeats.size();
  return bytes;
}

RecordName::RecordName(const Key& key, const std::optional<Box>& zone) {
  std::string with_zone;
  if (zone) {
    with_zone = KeyCodec::encode(key) + '\xff';  // No step of a key begins so.
    with_zone += text_of(std::as_bytes(std::span(zone->offset)));
    with_zone += text_of(std::as_bytes(std::span(zone->extent)));
  }
  const ByteSpan name = zone ? bytes_of(with_zone) : bytes_of(KeyCodec::encode(key));
  route_hash_ = checksum(name);
  digest_ = digest_of(name);
}

void check_supplier(const Entry& entry, const Record* record, int divisions) {
  const auto refuse = [&](const char* fault) {
    fail(ErrorCode::kCorrupt, "{} {}", quote(entry.key), fault);
  };
  if (record == nullptr) refuse(divisions == 0 ? "is tied to nothing" : "lacks one of its zones");
  const Entry& other = record->entry;
  if (other.tied_to || other.kind != entry.kind || other.dtype != entry.dtype ||
      other.shape != entry.shape) {
    refuse(divisions == 0 ? "is tied to a tensor that is not like it"
                          : "has a zone that is not like it");
  }
  if (record->is_divided() && divisions == Record::kMaxDivisions) refuse("is divided too often");
}

Entries join_records(std::vector<Record> records) {
  Records by_name;
  for (Record& record : std::exchange(records, {})) {
    const auto [place, is_new] = by_name.emplace(RecordName(record).digest(), std::move(record));
    if (!is_new) fail(ErrorCode::kCorrupt, "{} is listed twice", quote(place->second.entry.key));
  }
  Entries entries;
  std::int64_t tied_runs = 0;
  for (const auto& [name, record] : by_name) {
    if (record.zone) continue;
    Entry& entry = entries[record.entry.key] = record.entry.without_runs();
    add_runs(by_name, std::nullopt, 0, entry);
    about([&] { return quote(entry.key); },
          [&] { check_limit("pieces of one key", count_pieces(entry.runs), kMaxPieces); });
    tied_runs += entry.tied_to ? std::ssize(entry.runs) : 0;
    check_limit("runs of pieces under tied keys", tied_runs, kMaxTiedRuns);
  }
  return entries;
}

}  // namespace shardkeep
