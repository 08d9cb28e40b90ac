#pragma once

#include <optional>
#include <vector>

#include "plan/owners.h"
#include "plan/record.h"
#include "plan/router.h"

namespace shardkeep {

/// The records of a checkpoint, of which each owner has its bucket and any rank can ask for any.
class Directory {
 public:
  struct Question {
    RecordName name;
    std::vector<Box> boxes = {};  ///< Asks for the runs that overlap them. It needs `runs`.
    std::size_t runs = 0;         ///< As an earlier answer gave it.
  };

  struct Answer {
    Record record;         ///< With at least the runs that were asked for, and all if they are few.
    std::size_t runs = 0;  ///< How many it has in all.
  };

  /// `records` are those of this rank's bucket. Throws kCorrupt if one is there twice.
  Directory(const Router& router, const Owners& owners, std::vector<Record> records);

  /// Collective.
  std::vector<std::optional<Answer>> ask(std::vector<Question> questions);

  /// The entries of this rank's bucket that have a RankCopiesKey, without their runs.
  std::vector<Entry> rank_copies() const;

  /// The keys of this rank's bucket that nobody has asked about.
  std::vector<Key> unasked() const;

 private:
  struct Held {
    Address address;
    std::size_t record = 0;  ///< A position in `records_`.
    bool asked = false;
  };

  Address address_of(const RecordName& name) const;

  const Router& router_;
  const Owners owners_;
  const std::vector<Record> records_;
  std::vector<Held> held_;  ///< By address.
};

}  // namespace shardkeep
