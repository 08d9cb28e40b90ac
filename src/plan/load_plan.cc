#include "plan/load_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "plan/layout.h"
#include "tensor/box_index.h"
#include "tensor/cast.h"
#include "tensor/errors.h"
#include "tensor/packing.h"

namespace shardkeep {
namespace {

using PerRank = LoadOptions::PerRank;

/// Why a tensor that is stored as `entry` cannot fill `wanted`, or nothing if it can.
std::string tensor_obstacle(const Entry& entry, const Holding& wanted, const LoadOptions& options) {
  if (entry.shape != wanted.shape) {
    if (!wanted.padded) return "the shapes differ";
    if (entry.shape.size() != wanted.shape.size())
      return "padding cannot change the number of axes";
    if (granule(entry.dtype, entry.shape) != granule(entry.dtype, wanted.shape)) {
      return "the padding would begin inside a byte";
    }
  }
  if (entry.dtype != wanted.dtype) {
    if (!can_cast(entry.dtype) || !can_cast(wanted.dtype)) {
      return "only F16, BF16, F32 and F64 can be cast";
    }
    if (!options.cast) return "casts are turned off";
  }
  return {};
}

class LoadPlanner {
 public:
  LoadPlanner(const Entries& stored, const LoadOptions& options)
      : stored_(stored), options_(options) {}

  void consider(int rank, const Holding& wanted) {
    const auto found = stored_.find(wanted.key);
    asked_.insert(wanted.key);
    if (found == stored_.end()) {
      missing_.insert(wanted.key);
      if (options_.strict)
        refuse(wanted, fmt::format("is not stored, but rank {} asks for it", rank));
    } else if (admit(rank, found->second, wanted)) {
      outbox_.send(rank, answer(found->second, wanted));
    }
  }

  LoadPlan finish() {
    Findings findings;
    findings.missing.assign(missing_.begin(), missing_.end());
    findings.cast.assign(cast_.begin(), cast_.end());
    findings.padded.assign(padded_.begin(), padded_.end());
    for (const auto& [key, entry] : stored_) {
      if (!asked_.contains(key)) findings.unused.push_back(key);
    }
    for (auto& [key, mismatch] : mismatches_) findings.mismatches.push_back(std::move(mismatch));
    return {outbox_.take(), std::move(findings)};
  }

 private:
  bool refuse(const Holding& wanted, const std::string& reason) {
    mismatches_.try_emplace(wanted.key, quote(wanted.key) + " " + reason);
    return false;
  }

  bool admit(int rank, const Entry& entry, const Holding& wanted) {
    const auto contrast = [&] {
      return fmt::format("is stored as {}, but rank {} asks for {}",
                         describe(entry.kind, entry.dtype, entry.shape), rank,
                         describe(wanted.kind, wanted.dtype, wanted.shape));
    };
    if (entry.kind != wanted.kind) return refuse(wanted, contrast());
    if (entry.kind == EntryKind::kTensor) {
      const std::string obstacle = tensor_obstacle(entry, wanted, options_);
      if (!obstacle.empty()) return refuse(wanted, contrast() + ": " + obstacle);
      if (entry.dtype != wanted.dtype) cast_.insert(entry.key);
      if (entry.shape != wanted.shape) padded_.insert(entry.key);
      return true;
    }
    if (entry.shape == wanted.shape || options_.per_rank == PerRank::kAll) return true;
    missing_.insert(entry.key);
    if (options_.per_rank == PerRank::kOwnOrSkip) return false;
    return refuse(wanted, fmt::format("has a value for each of {} ranks, but this job has {}; "
                                      "the per_rank option can skip it or load them all",
                                      entry.shape[0], wanted.shape[0]));
  }

  Answer answer(const Entry& entry, const Holding& wanted) {
    auto index = indexes_.find(&entry);
    if (index == indexes_.end()) index = indexes_.emplace(&entry, boxes_of(entry.pieces)).first;
    const bool all = entry.kind == EntryKind::kPerRankValue && options_.per_rank == PerRank::kAll;
    std::map<std::size_t, std::vector<std::size_t>> shards_by_piece;
    for (std::size_t shard = 0; shard < wanted.boxes.size(); ++shard) {
      for (const std::size_t piece :
           index->second.overlapping(all ? Box::whole(entry.shape) : wanted.boxes[shard])) {
        shards_by_piece[piece].push_back(shard);
      }
    }
    Answer result = {wanted.number, entry.dtype, entry.shape, {}};
    for (auto& [piece, shards] : shards_by_piece) {
      result.reads.push_back({entry.pieces[piece], std::move(shards)});
    }
    return result;
  }

  const Entries& stored_;
  const LoadOptions& options_;
  std::map<const Entry*, BoxIndex> indexes_;
  std::set<Key> asked_, missing_, cast_, padded_;
  std::map<Key, std::string> mismatches_;  ///< The first for each key.
  wire::Outbox outbox_;
};

template <typename T>
void append(std::vector<T>& to, const std::vector<T>& from) {
  to.insert(to.end(), from.begin(), from.end());
}

}  // namespace

void Findings::add(const Findings& other) {
  append(missing, other.missing);
  append(unused, other.unused);
  append(cast, other.cast);
  append(padded, other.padded);
  append(mismatches, other.mismatches);
}

void Findings::conclude() {
  for (auto* keys : {&missing, &unused, &cast, &padded}) sort_by_name(*keys);
  if (mismatches.empty()) return;
  if (mismatches.size() == 1) fail(ErrorCode::kMismatch, "{}", mismatches[0]);
  constexpr std::size_t kShown = 10;
  std::ranges::sort(mismatches);
  std::string text = fmt::format("{} keys do not match:", mismatches.size());
  for (std::size_t i = 0; i < std::min(mismatches.size(), kShown); ++i) {
    text += "\n  " + mismatches[i];
  }
  if (mismatches.size() > kShown)
    text += fmt::format("\n  and {} more", mismatches.size() - kShown);
  fail(ErrorCode::kMismatch, "{}", text);
}

LoadPlan plan_load(const Entries& stored, const std::vector<Message>& requests,
                   const LoadOptions& options) {
  LoadPlanner planner(stored, options);
  wire::for_each<Holding>(requests,
                          [&](int rank, const Holding& wanted) { planner.consider(rank, wanted); });
  return planner.finish();
}

}  // namespace shardkeep
