#include "convert/average.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/errors.h"
#include "convert/float_arrays.h"
#include "convert/sizes.h"
#include "plan/reserved_keys.h"
#include "storage/paths.h"
#include "tensor/cast.h"

namespace shardkeep {
namespace {

/// The same for all the paths that lead to one checkpoint, such as a folder and the file in it.
std::set<Path> real_files(const Path& path, const Checkpoint& checkpoint) {
  std::set<Path> files;
  for (const Path& file : checkpoint.data_files) {
    std::error_code error;
    const Path real = is_url(file) ? normal_path(file) : std::filesystem::canonical(file, error);
    files.insert(error ? file : real);
  }
  return files.empty() ? std::set{normal_path(path)} : files;
}

/// "a.b" and "c" for "a.b.c".
std::pair<std::string, std::string> split_last_part(const std::string& name) {
  const std::size_t dot = name.rfind('.');
  if (dot == std::string::npos) return {"", name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

enum class Role : std::uint8_t {
  kWeights,  ///< They have a mean.
  kCodes,    ///< Quantized weights, indices or a mask, which the weights around them depend on.
  kState,    ///< A counter or the state of a generator, which no weight depends on.
};

/// Tells what a tensor is from its dtype, its shape and the names around it.
class Roles {
 public:
  explicit Roles(const Entries& entries) {
    for (const auto& [key, entry] : entries) {
      const auto [owner, last] = split_last_part(key.to_string());
      if (entry.kind != EntryKind::kTensor || !is_scale(last)) continue;
      scaled_.insert(owner);
      if (last == "absmax") packed_.insert(owner);
    }
  }

  Role of(const Entry& tensor) const {
    const std::string name = tensor.key.to_string();
    const auto [owner, last] = split_last_part(name);
    if (tensor.dtype >= DType::kF8E4M3 || packed_.contains(name)) return Role::kCodes;
    const bool is_single = volume(tensor.shape) == 1;
    if (tensor.dtype >= DType::kF16)
      return is_single && last == "step" ? Role::kState : Role::kWeights;
    if (tensor.dtype == DType::kBool) return is_single ? Role::kState : Role::kCodes;
    const bool has_scales = scaled_.contains(name) || scaled_.contains(owner);
    const bool is_flat_state = tensor.shape.size() == 1 && (!has_scales || last == "_extra_state");
    return is_single || is_flat_state ? Role::kState : Role::kCodes;
  }

 private:
  std::set<std::string> scaled_;  ///< The modules and tensors that have scales.
  std::set<std::string> packed_;  ///< By bitsandbytes, which may call its bytes any dtype.
};

/// The entries of one input by their dotted names, since formats differ in how they nest keys.
class DottedNames {
 public:
  explicit DottedNames(const Input& input) : input_(input) {
    for (const auto& [key, entry] : input.checkpoint.entries) {
      if (!RankCopiesKey::parse(key)) by_name_.emplace(key.to_string(), &entry);
    }
  }

  /// Null if there is none.
  const Entry* find(const Key& key) const {
    const auto [first, end] = by_name_.equal_range(key.to_string());
    if (first == end) return nullptr;
    if (std::next(first) == end) return first->second;
    const auto exact = input_.checkpoint.entries.find(key);
    if (exact != input_.checkpoint.entries.end()) return &exact->second;
    fail(ErrorCode::kMismatch, "two keys of {} become the one name {} when joined by dots",
         quote(input_.path), quote(key));
  }

 private:
  const Input& input_;
  std::multimap<std::string, const Entry*> by_name_;
};

/// Gives a MeanReader its tensors and values, and makes their entries.
class MeanPlanner {
 public:
  explicit MeanPlanner(MeanReader& reader)
      : reader_(reader), inputs_(reader.inputs()), roles_(source()) {
    for (const auto& [key, entry] : source()) {
      if (entry.kind == EntryKind::kTensor && !RankCopiesKey::parse(key)) terms_[key] = {&entry};
    }
    for (const Input& other : std::span(inputs_).subspan(1)) match(other);
  }

  Entries plan() {
    // A tensor that holds its own bytes comes first, so that a tie keeps its direction.
    for (const bool tied : {false, true}) {
      for (const auto& [key, terms] : terms_) {
        if (terms[0]->tied_to.has_value() == tied) add_tensor(terms);
      }
    }
    for (const auto& [key, entry] : source()) {
      if (!terms_.contains(key)) add_other(entry);
    }
    if (averaged_ == 0)
      fail(ErrorCode::kInvalidArgument, "--average finds no floating tensors to average");
    return std::move(entries_);
  }

  void add_notes(std::vector<std::string>& notes) const {
    notes.push_back(fmt::format("averaging {} over {} checkpoints", count_of(averaged_, "tensor"),
                                inputs_.size()));
    if (!mixed_.empty()) {
      notes.push_back(fmt::format(
          "tensors whose dtype differs between the checkpoints get that of {}, or --dtype: {}, "
          "such as {}",
          quote(inputs_[0].path), mixed_.size(), quote(mixed_[0])));
    }
    if (!taken_.empty()) {
      notes.push_back(fmt::format(
          "counters, vectors of integers and values are not averaged, but taken from {}: {}, such "
          "as {}",
          quote(inputs_[0].path), taken_.size(), quote(taken_[0])));
    }
  }

 private:
  using Terms = std::vector<const Entry*>;

  const Entries& source() const { return inputs_[0].checkpoint.entries; }

  [[noreturn]] static void refuse_missing(const Key& key, const Input& has, const Input& lacks) {
    fail(ErrorCode::kMismatch,
         "the tensor {} is in {}, but not in {}; to average the rest, leave it out with --exclude",
         quote(key), quote(has.path), quote(lacks.path));
  }

  void match(const Input& other) {
    const DottedNames names(other);
    std::set<const Entry*> matched;
    for (auto& [key, terms] : terms_) {
      const Entry* term = names.find(key);
      if (term == nullptr || term->kind != EntryKind::kTensor)
        refuse_missing(key, inputs_[0], other);
      check_alike(*terms[0], *term, other);
      terms.push_back(term);
      matched.insert(term);
    }
    for (const auto& [key, entry] : other.checkpoint.entries) {
      if (entry.kind == EntryKind::kTensor && !matched.contains(&entry) &&
          !RankCopiesKey::parse(key)) {
        refuse_missing(key, other, inputs_[0]);
      }
    }
  }

  void check_alike(const Entry& first, const Entry& term, const Input& other) const {
    const bool may_mix =
        can_cast(first.dtype) && can_cast(term.dtype) && roles_.of(first) != Role::kCodes;
    if (term.shape == first.shape && (term.dtype == first.dtype || may_mix)) return;
    fail(ErrorCode::kMismatch, "{} is {} in {}, but {} in {}", quote(first.key),
         describe(first.kind, first.dtype, first.shape), quote(inputs_[0].path),
         describe(term.kind, term.dtype, term.shape), quote(other.path));
  }

  /// The average has one copy of a tensor, so the first rank's must do for all.
  void check_rank_copies(const Terms& terms) const {
    for (std::size_t i = 0; i < terms.size(); ++i) {
      if (!inputs_[i].checkpoint.entries.contains(RankCopiesKey{terms[i]->key}.key())) continue;
      fail(ErrorCode::kMismatch,
           "{} differed between the ranks that saved {}, so it has no one mean; leave it out with "
           "--exclude",
           quote(terms[i]->key), quote(inputs_[i].path));
    }
  }

  void add_tensor(Terms terms) {
    const Entry& first = *terms[0];
    const Role role = roles_.of(first);
    if (role == Role::kState) {
      taken_.push_back(first.key);
      terms.resize(1);
    } else {
      check_rank_copies(terms);
    }
    if (role == Role::kWeights) ++averaged_;
    if (std::ranges::any_of(terms, [&](const Entry* term) { return term->dtype != first.dtype; }))
      mixed_.push_back(first.key);
    add_entry(role == Role::kWeights ? MeanReader::Rule::kMean : MeanReader::Rule::kEqual,
              std::move(terms));
  }

  /// Two tensors are tied if each of their terms is.
  void add_entry(MeanReader::Rule rule, Terms terms) {
    Entry entry = terms[0]->without_runs();
    Terms holders;
    for (std::size_t i = 0; i < terms.size(); ++i) {
      const Entries& entries = inputs_[i].checkpoint.entries;
      holders.push_back(terms[i]->tied_to ? &entries.at(*terms[i]->tied_to) : terms[i]);
    }
    const auto [twin, is_new] = by_holders_.emplace(std::move(holders), entry.key);
    entry.tied_to = is_new ? std::nullopt : std::optional(twin->second);
    entry.runs =
        is_new ? reader_.add_tensor(rule, std::move(terms)) : entries_.at(twin->second).runs;
    entries_[entry.key] = entry;
  }

  /// A value, or the ranks' copies of a key. A load would prefer those to the mean of a buffer.
  void add_other(const Entry& entry) {
    if (const auto copies = RankCopiesKey::parse(entry.key)) {
      const auto original = terms_.find(copies->original);
      if (original != terms_.end() && roles_.of(*original->second[0]) != Role::kState) return;
    } else if (!is_bookkeeping(entry)) {
      check_no_weights(entry);
      taken_.push_back(entry.key);
    }
    if (entry.kind == EntryKind::kTensor) return add_entry(MeanReader::Rule::kEqual, {&entry});
    (entries_[entry.key] = entry.without_runs()).runs = reader_.add_value(entry);
  }

  /// Weights can be inside a value, as the NumPy arrays of a pickle are.
  void check_no_weights(const Entry& entry) const {
    const auto value = value_with_float_arrays(*inputs_[0].checkpoint.reader, entry);
    if (!value) return;
    for (const Input& other : std::span(inputs_).subspan(1)) {
      const auto found = other.checkpoint.entries.find(entry.key);
      if (found != other.checkpoint.entries.end() && found->second.kind == entry.kind &&
          read_value(*other.checkpoint.reader, found->second) == *value) {
        continue;
      }
      fail(ErrorCode::kUnsupported,
           "{} is {} with arrays of floats in it, which cannot be averaged, and {} does not have "
           "the same; if they are not weights, leave it out with --exclude",
           quote(entry.key), describe(entry.kind), quote(other.path));
    }
  }

  MeanReader& reader_;
  const std::vector<Input>& inputs_;
  const Roles roles_;
  std::map<Key, Terms> terms_;  ///< Of each tensor, by its key in the source.
  std::map<Terms, Key> by_holders_;
  Entries entries_;

  // For the notes.
  std::int64_t averaged_ = 0;
  std::vector<Key> mixed_;
  std::vector<Key> taken_;
};

}  // namespace

Average::Average(Path path, const Checkpoint& source, std::vector<Input> others)
    : path_(std::move(path)), others_(std::move(others)) {
  std::map<std::set<Path>, Path> seen = {{real_files(path_, source), path_}};
  for (const Input& other : others_) {
    const auto [earlier, is_new] =
        seen.emplace(real_files(other.path, other.checkpoint), other.path);
    if (is_new) continue;
    fail(ErrorCode::kInvalidArgument,
         "{} and {} are the same checkpoint, which would count twice; the source is part of the "
         "average, so give each only once",
         quote(earlier->second), quote(other.path));
  }
}

Edits Average::filter(const Edits& edits, const Checkpoint& source) {
  Edits rest = edits;
  std::erase_if(rest.exclude, [&](const std::string& glob) {
    const auto has_match = [&](const Input& other) {
      return matches_a_key(glob, other.checkpoint.entries);
    };
    return !matches_a_key(glob, source.entries) && std::ranges::any_of(others_, has_match);
  });
  for (Input& other : others_) {
    drop_filtered(other.checkpoint.entries, edits);
    about([&] { return quote(other.path); }, [&] { refuse_unreadable(other.checkpoint); });
  }
  return rest;
}

void Average::apply(Checkpoint& source, std::int64_t memory, std::vector<std::string>& notes) {
  Checkpoint first = {.entries = std::move(source.entries), .reader = std::move(source.reader)};
  others_.insert(others_.begin(), {path_, std::move(first)});
  auto reader = std::make_unique<MeanReader>(std::move(others_), memory);
  MeanPlanner planner(*reader);
  source.entries = planner.plan();
  planner.add_notes(notes);
  source.reader = std::move(reader);
}

}  // namespace shardkeep
