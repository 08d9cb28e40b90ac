#pragma once

// The unit in which the index is planned, stored and looked up.

#include <optional>
#include <vector>

#include "codec/checksum.h"
#include "plan/entry.h"
#include "tensor/grid.h"

namespace shardkeep {

/// What the index says of one zone of one key. The first zone is the whole tensor. A zone with too
/// many pieces for one rank is divided into a grid of smaller ones, each with a record of its own.
struct Record {
  static constexpr std::int64_t kMaxCells = 1 << 12;
  static constexpr int kMaxDivisions = 4;  ///< Between the whole tensor and any zone.

  static auto fields(auto& self) { return std::tie(self.entry, self.zone, self.cell); }
  void merge(Record later);

  Box box() const { return zone ? *zone : Box::whole(entry.shape); }
  bool is_divided() const { return !cell.empty(); }
  Grid cells() const { return {box(), cell}; }

  /// About what it takes in the index.
  std::uint64_t stored_bytes() const;

  Entry entry;                   ///< Its runs tile the zone, unless that is divided or it is tied.
  std::optional<Box> zone = {};  ///< Nothing for the whole tensor.
  Dims cell = {};
};

/// Tells a record from all others of its checkpoint.
class RecordName {
 public:
  explicit RecordName(const Key& key, const std::optional<Box>& zone = {});
  explicit RecordName(const Record& record) : RecordName(record.entry.key, record.zone) {}

  /// Says which part of the index has the record. It is part of the format.
  std::uint64_t route_hash() const { return route_hash_; }
  const Digest& digest() const { return digest_; }

 private:
  std::uint64_t route_hash_;
  Digest digest_;
};

/// Throws kCorrupt unless `record` is there, and can supply pieces for `entry`.
void check_supplier(const Entry& entry, const Record* record, int divisions);

/// Whole entries, from all the records of a checkpoint. Tied ones get the runs of their twins.
/// Throws kCorrupt if the records do not fit together.
Entries join_records(std::vector<Record> records);

}  // namespace shardkeep
