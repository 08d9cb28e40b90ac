#include "plan/load_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "plan/read_once.h"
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

  void consider(int rank, Holding wanted) {
    const auto found = stored_.find(wanted.key);
    asked_.insert(wanted.key);
    if (found == stored_.end()) {
      missing_.insert(wanted.key);
      if (options_.strict)
        refuse(wanted, fmt::format("is not stored, but rank {} asks for it", rank));
    } else if (admit(rank, found->second, wanted)) {
      Answer answer = begin_answer(found->second, wanted);
      Grant grant = {rank, std::move(wanted), std::move(answer)};
      if (options_.replicas == LoadOptions::Replicas::kReadOnce) {
        held_back_.push_back(std::move(grant));
      } else {
        send(grant);
      }
    }
  }

  LoadPlan finish(int owner) {
    share_reads(held_back_, owner);
    for (Grant& grant : held_back_) send(grant);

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

  Answer begin_answer(const Entry& entry, const Holding& wanted) const {
    const bool all = entry.kind == EntryKind::kPerRankValue && options_.per_rank == PerRank::kAll;
    Answer answer = {wanted.number, entry.dtype, entry.shape, entry.tied_to, {}, {}, {}};
    for (std::size_t shard = 0; shard < wanted.boxes.size(); ++shard) {
      answer.targets.push_back({shard, all ? Box::whole(entry.shape) : wanted.boxes[shard]});
    }
    return answer;
  }

  /// Finds the pieces that the targets need.
  void send(Grant& grant) {
    const Entry& entry = stored_.at(grant.wanted.key);
    Answer& answer = grant.answer;
    auto index = indexes_.find(&entry);
    if (index == indexes_.end()) index = indexes_.emplace(&entry, boxes_of(entry.pieces)).first;
    std::map<std::size_t, std::vector<std::size_t>> targets_by_piece;
    for (std::size_t target = 0; target < answer.targets.size(); ++target) {
      for (const std::size_t piece : index->second.overlapping(answer.targets[target].box)) {
        targets_by_piece[piece].push_back(target);
      }
    }
    for (auto& [piece, targets] : targets_by_piece) {
      answer.reads.push_back({entry.pieces[piece], std::move(targets)});
    }
    outbox_.send(grant.rank, answer);
  }

  const Entries& stored_;
  const LoadOptions& options_;
  std::map<const Entry*, BoxIndex> indexes_;
  std::set<Key> asked_, missing_, cast_, padded_;
  std::map<Key, std::string> mismatches_;  ///< The first for each key.
  std::vector<Grant> held_back_;           ///< Until all the replicas are known.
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
                   const LoadOptions& options, int owner) {
  LoadPlanner planner(stored, options);
  wire::for_each<Holding>(
      requests, [&](int rank, Holding wanted) { planner.consider(rank, std::move(wanted)); });
  return planner.finish(owner);
}

}  // namespace shardkeep
