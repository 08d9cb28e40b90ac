#include "plan/match.h"

#include <algorithm>

#include "tensor/cast.h"
#include "tensor/errors.h"
#include "tensor/packing.h"

namespace shardkeep {
namespace {

using PerRank = LoadOptions::PerRank;

/// What is worth telling about one key.
struct Remark {
  static auto fields(auto& self) {
    return std::tie(self.key, self.missing, self.unused, self.cast, self.padded, self.mismatch);
  }
  void merge(Remark later) {
    missing = missing || later.missing;
    cast = cast || later.cast;
    padded = padded || later.padded;
    if (mismatch.empty()) mismatch = std::move(later.mismatch);
  }

  Key key;
  bool missing = false;
  bool unused = false;
  bool cast = false;
  bool padded = false;
  std::string mismatch = {};
};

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

Remark judge(const Entry* entry, const Holding& wanted, int rank, const LoadOptions& options) {
  Remark remark = {wanted.key};
  const auto contrast = [&] {
    return fmt::format("is stored as {}, but rank {} asks for {}",
                       describe(entry->kind, entry->dtype, entry->shape), rank,
                       describe(wanted.kind, wanted.dtype, wanted.shape));
  };
  if (entry == nullptr) {
    remark.missing = true;
    if (options.strict)
      remark.mismatch = fmt::format("is not stored, but rank {} asks for it", rank);
  } else if (entry->kind != wanted.kind) {
    remark.mismatch = contrast();
  } else if (entry->kind == EntryKind::kTensor) {
    const std::string obstacle = tensor_obstacle(*entry, wanted, options);
    if (!obstacle.empty()) remark.mismatch = contrast() + ": " + obstacle;
    remark.cast = entry->dtype != wanted.dtype;
    remark.padded = entry->shape != wanted.shape;
  } else if (entry->shape != wanted.shape && options.per_rank != PerRank::kAll) {
    remark.missing = true;
    if (options.per_rank == PerRank::kOwn) {
      remark.mismatch = fmt::format(
          "has a value for each of {} ranks, but this job has {}; the per_rank option can skip it "
          "or load them all",
          entry->shape[0], wanted.shape[0]);
    }
  }
  return remark;
}

Match match_of(const Holding& holding, Directory::Answer answer) {
  Entry& entry = answer.record.entry;
  if (entry.tied_to || answer.record.is_divided() || entry.runs.size() < answer.runs) {
    return {holding.number, entry.without_runs()};
  }
  return {holding.number, std::move(entry), true};
}

[[noreturn]] void refuse(std::vector<std::string> mismatches) {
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

Findings conclude(const Mail<Remark>& remarks) {
  Findings findings;
  std::vector<std::string> mismatches;
  for (const auto& [address, remark] : remarks) {
    if (remark.missing) findings.missing.push_back(remark.key);
    if (remark.unused) findings.unused.push_back(remark.key);
    if (remark.cast) findings.cast.push_back(remark.key);
    if (remark.padded) findings.padded.push_back(remark.key);
    if (!remark.mismatch.empty()) mismatches.push_back(quote(remark.key) + " " + remark.mismatch);
  }
  if (!mismatches.empty()) refuse(std::move(mismatches));
  for (auto* keys : {&findings.missing, &findings.unused, &findings.cast, &findings.padded}) {
    sort_by_name(*keys);
  }
  return findings;
}

/// Collective. They are merged by key first, so that the last rank hears of each key once.
Mail<Remark> collect(Mail<Remark> remarks, const Router& router) {
  if (router.peers().sum(remarks.size()) == 0) return {};
  Mail<Remark> merged;
  for (auto& [address, remark] : router.deliver(std::move(remarks))) {
    merged.post(router.address_at(router.peers().size() - 1, address), std::move(remark));
  }
  return router.deliver(std::move(merged));
}

}  // namespace

Matches match_keys(const Layout& layout, const LoadOptions& options, Directory& directory,
                   const Router& router) {
  std::vector<Directory::Question> questions;
  questions.reserve(layout.holdings().size());
  for (const Holding& holding : layout.holdings()) questions.push_back({RecordName(holding.key)});
  auto answers = directory.ask(std::move(questions));

  Matches matches;
  Mail<Remark> remarks;
  matches.own.reserve(answers.size());
  for (const Holding& holding : layout.holdings()) {
    auto& answer = answers[holding.number];
    const Entry* stored = answer ? &answer->record.entry : nullptr;
    Remark remark = judge(stored, holding, router.peers().rank(), options);
    const bool fits = !remark.missing && remark.mismatch.empty();
    if (fits) matches.own.push_back(match_of(holding, std::move(*answer)));
    if (fits && !remark.cast && !remark.padded) continue;
    remarks.post(RecordName(holding.key).digest(), std::move(remark));
  }
  answers = decltype(answers)();
  for (const Key& key : directory.unasked()) {
    remarks.post(RecordName(key).digest(), {.key = key, .unused = true});
  }
  remarks = collect(std::move(remarks), router);
  router.peers().attempt([&] { matches.findings = conclude(remarks); }, Peers::Blame::kNobody);
  return matches;
}

}  // namespace shardkeep
