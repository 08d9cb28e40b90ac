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
    std::optional<Box> within = {};  ///< Without it, the answer has no runs.
  };

  /// `records` are those of this rank's bucket. Throws kCorrupt if one is there twice.
  Directory(const Router& router, const Owners& owners, std::vector<Record> records);

  /// Collective. An answer has at least those runs of its record that overlap the box.
  std::vector<std::optional<Record>> ask(const std::vector<Question>& questions);

  /// The keys of this rank's bucket that nobody has asked about.
  std::vector<Key> unasked() const;

 private:
  struct Held {
    Record record;
    bool asked = false;
  };

  Address address_of(const RecordName& name) const;

  const Router& router_;
  const Owners owners_;
  std::map<Address, Held> held_;
};

}  // namespace shardkeep
