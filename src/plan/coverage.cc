#include "plan/coverage.h"

#include <set>

#include "base/errors.h"
#include "tensor/tiling.h"

namespace shardkeep {
namespace {

/// "ranks 0-3, 6", cut short if it gets long.
std::string describe_holders(const std::vector<Run>& runs) {
  std::set<std::int64_t> ranks;
  for (const Run& run : runs) ranks.insert(static_cast<std::int64_t>(run.first.file));
  std::string text;
  for (const std::int64_t rank : ranks) {
    if (!ranks.contains(rank - 1)) {
      if (text.size() > 60) return "ranks " + text + ", ...";
      text += fmt::format("{}{}", text.empty() ? "" : ", ", rank);
    } else if (!ranks.contains(rank + 1)) {
      text += fmt::format("-{}", rank);
    }
  }
  return ranks.empty() ? "no rank" : (ranks.size() == 1 ? "rank " : "ranks ") + text;
}

}  // namespace

void check_coverage(const Record& record) {
  const Entry& entry = record.entry;
  const std::vector<Box> boxes = hulls_of(entry.runs);
  const auto fault = find_tiling_fault(record.box(), pointers_to(boxes));
  if (!fault) return;
  if (entry.kind == EntryKind::kPerRankValue) {
    fail(ErrorCode::kInvalidArgument,
         "the per-rank value {} is set on some ranks but not on rank {}", quote(entry.key),
         fault->range.offset[0]);
  }
  if (fault->holders.empty()) {
    fail(ErrorCode::kInvalidArgument,
         "{} of shape {} has a gap: no rank holds {} (what is around it comes from {})",
         quote(entry.key), to_string(entry.shape), to_string(fault->range),
         describe_holders(entry.runs));
  }
  const Piece& first = entry.runs[fault->holders[0]].first;
  const Piece& second = entry.runs[fault->holders[1]].first;
  fail(ErrorCode::kInvalidArgument,
       "{} of shape {} has an overlap at {}: rank {} holds {} and rank {} holds {}",
       quote(entry.key), to_string(entry.shape), to_string(fault->range), first.file,
       to_string(first.box), second.file, to_string(second.box));
}

}  // namespace shardkeep
