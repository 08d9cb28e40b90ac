#include "plan/match.h"

#include <algorithm>

#include "base/errors.h"
#include "plan/nearest.h"
#include "plan/reserved_keys.h"
#include "tensor/cast.h"
#include "tensor/packing.h"

namespace shardkeep {
namespace {

using PerRank = LoadOptions::PerRank;

constexpr std::size_t kShown = 10;  ///< Of the keys that do not match.

/// What is worth telling about one key.
struct Remark {
  static auto fields(auto& self) {
    return std::tie(self.key, self.missing, self.unused, self.cast, self.padded, self.mismatch,
                    self.is_absent);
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
  bool is_absent = false;  ///< Whether it is asked for, and nothing is stored under it.
};

Remark judge(const Entry* entry, const LocalEntry& wanted, int rank, const LoadOptions& options) {
  Remark remark;
  const auto contrast = [&] {
    return fmt::format("is stored as {}, but rank {} asks for {}",
                       describe(entry->kind, entry->dtype, entry->shape), rank,
                       describe(wanted.kind, wanted.dtype, wanted.shape));
  };
  if (entry == nullptr) {
    remark.missing = true;
    const bool renamed = parse_vacated_key(wanted.key).has_value();
    remark.is_absent = !renamed;
    if (options.strict) {
      remark.mismatch =
          renamed ? fmt::format("is renamed to something else, but rank {} asks for it", rank)
                  : fmt::format("is not stored, but rank {} asks for it", rank);
    }
  } else if (entry->kind != wanted.kind) {
    remark.mismatch = contrast();
  } else if (entry->kind == EntryKind::kTensor) {
    const std::string obstacle = tensor_obstacle(*entry, wanted, options);
    if (!obstacle.empty()) remark.mismatch = contrast() + ": " + obstacle;
    remark.cast = entry->dtype != wanted.dtype;
    remark.padded = entry->shape != wanted.shape;
  } else if (entry->shape != wanted.shape && options.per_rank != PerRank::kAll &&
             options.per_rank != PerRank::kFirst) {
    remark.missing = true;
    if (options.per_rank == PerRank::kOwn) {
      remark.mismatch = fmt::format(
          "has a value for each of {} ranks, but this job has {}; the per_rank option can skip it "
          "(own_or_skip), take the first (first) or load them all (all)",
          entry->shape[0], wanted.shape[0]);
    }
  }
  return remark;
}

Match match_of(const LocalEntry& local, Directory::Answer answer) {
  Entry& entry = answer.record.entry;
  if (entry.tied_to || answer.record.is_divided() || entry.runs.size() < answer.runs) {
    return {local.number, entry.without_runs()};
  }
  return {local.number, std::move(entry), true};
}

[[noreturn]] void refuse(std::vector<Quoted> mismatches, std::string_view advice = {}) {
  if (mismatches.size() == 1)
    fail(ErrorCode::kMismatch, "{}{}{}", mismatches[0], advice.empty() ? "" : "; ", advice);
  std::ranges::sort(mismatches, std::less<std::string>());
  Quoted text = {fmt::format("{} keys do not match:", mismatches.size()), mismatches[0].context};
  for (std::size_t i = 0; i < std::min(mismatches.size(), kShown); ++i) {
    text += "\n  " + mismatches[i];
  }
  if (mismatches.size() > kShown)
    text += fmt::format("\n  and {} more", mismatches.size() - kShown);
  fail(ErrorCode::kMismatch, "{}{}{}", text, advice.empty() ? "" : "\n", advice);
}

/// A key that another rank or tensor asks for is unlikely to be the one that was meant.
std::string suggestion_for(const Key& absent, const Findings& findings) {
  const std::optional<Key> nearest = nearest_key(absent.to_string(), findings.unused);
  if (!nearest) return "";
  return fmt::format("; the nearest stored key is {}{}", quote(*nearest),
                     nearest->to_string() == absent.to_string() ? ", which has other steps" : "");
}

Findings conclude(const PacketMap<Remark>& remarks) {
  Findings findings;
  std::vector<std::pair<Quoted, const Remark*>> faults;
  for (const auto& [address, remark] : remarks) {
    if (remark.missing) findings.missing.push_back(remark.key);
    if (remark.unused) findings.unused.push_back(remark.key);
    if (remark.cast) findings.cast.push_back(remark.key);
    if (remark.padded) findings.padded.push_back(remark.key);
    if (remark.mismatch.empty()) continue;
    const Key key = parse_vacated_key(remark.key).value_or(remark.key);
    faults.emplace_back(phrase("", quote(key), " " + remark.mismatch), &remark);
  }
  for (auto* keys : {&findings.missing, &findings.unused, &findings.cast, &findings.padded}) {
    sort_by_name(*keys);
  }
  if (faults.empty()) return findings;
  std::ranges::sort(faults, std::less<std::string>(), &std::pair<Quoted, const Remark*>::first);
  std::vector<Quoted> mismatches;
  for (auto& [text, remark] : faults) {
    if (remark->is_absent && mismatches.size() < kShown)
      text += suggestion_for(remark->key, findings);
    mismatches.push_back(std::move(text));
  }
  refuse(std::move(mismatches));
}

}  // namespace

std::string tensor_obstacle(const Entry& entry, const LocalEntry& wanted,
                            const LoadOptions& options) {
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

void refuse_unused(const Findings& findings, const std::set<Key>& tops,
                   const LoadOptions& options) {
  std::vector<Quoted> mismatches;
  for (const Key& key : findings.unused) {
    const auto renamed = options.rename.find(key);
    const Key top = top_of(renamed == options.rename.end() ? key : renamed->second);
    if (is_note(key) || !(options.complete || tops.contains(top))) continue;
    mismatches.push_back(phrase("", quote(key), " is stored, but no rank asks for it"));
  }
  if (!mismatches.empty())
    refuse(std::move(mismatches), "a load that is not strict leaves such keys out");
}

void refuse_for_nothing_found(const Findings& findings) {
  const auto stored = std::ranges::find_if_not(findings.unused, is_note);
  fail(ErrorCode::kMismatch,
       "nothing that is asked for is stored, such as {}; the checkpoint has {}{}",
       quote(findings.missing.at(0)),
       stored == findings.unused.end() ? "no keys" : "keys such as " + quote(*stored),
       suggestion_for(findings.missing[0], findings));
}

Matches match_keys(const Layout& layout, const LoadOptions& options, const Findings& known,
                   Directory& directory, const Router& router) {
  std::vector<Directory::Question> questions;
  questions.reserve(layout.entries().size());
  for (const LocalEntry& local : layout.entries()) questions.push_back({RecordName(local.key)});
  auto answers = directory.ask(std::move(questions));

  Matches matches;
  PacketMap<Remark> remarks;
  matches.own.reserve(answers.size());
  for (const LocalEntry& local : layout.entries()) {
    auto& answer = answers[local.number];
    const Entry* stored = answer ? &answer->record.entry : nullptr;
    Remark remark = judge(stored, local, router.peers().rank(), options);
    const bool fits = !remark.missing && remark.mismatch.empty();
    matches.has_found = matches.has_found || (stored != nullptr && !is_note(local.key));
    if (fits) matches.own.push_back(match_of(local, std::move(*answer)));
    if (fits && !remark.cast && !remark.padded) continue;
    remark.key = local.key;
    remarks.post(RecordName(local.key).digest(), std::move(remark));
  }
  answers = decltype(answers)();
  for (const Key& key : directory.unasked()) {
    if (RankCopiesKey::parse(key)) continue;
    remarks.post(RecordName(key).digest(), {.key = key, .unused = true});
  }
  for (const Key& key : known.missing) {
    remarks.post(RecordName(key).digest(), {.key = key, .missing = true});
  }
  for (const Key& key : known.cast)
    remarks.post(RecordName(key).digest(), {.key = key, .cast = true});
  remarks = router.collect(std::move(remarks)).value_or(PacketMap<Remark>());
  router.peers().attempt([&] { matches.findings = conclude(remarks); }, Peers::Blame::kNobody);
  return matches;
}

}  // namespace shardkeep
