#include "engine/load/own_copies.h"

#include "base/errors.h"
#include "engine/load/tie_check.h"
#include "plan/reserved_keys.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

using PerRank = LoadOptions::PerRank;

/// Whether they are the rows of one tensor, and not a value for each rank.
bool is_stacked(const Entry& copies) { return copies.kind == EntryKind::kTensor; }

bool has_tag(const Value& value, std::string_view name) {
  const auto tag = as_tagged(value);
  return tag && tag->name == name;
}

}  // namespace

OwnCopies::OwnCopies(const std::vector<Entry>& stored, const Layout& layout, LoadOptions options,
                     int rank, int ranks)
    : options_(std::move(options)), rank_(rank) {
  for (const LocalEntry& local : layout.entries()) {
    if (local.tied_to) ties_.emplace_back(*local.tied_to, local.key);
  }
  for (const Entry& copies : stored) {
    const LocalEntry* local = layout.find(RankCopiesKey::parse(copies.key)->original);
    if (local == nullptr ||
        (local->kind == EntryKind::kTensor && local->boxes.empty() && !local->is_whole())) {
      continue;
    }
    Wanted& wanted = wanted_[local->key] = {copies, *local, {}};
    for (std::size_t shard = 0; shard < layout.views(*local).size(); ++shard) {
      wanted.box_views.push_back(layout.box_view(*local, shard));
    }
    if (local->kind == EntryKind::kPerRankValue && options_.per_rank == PerRank::kAll) {
      wanted.choice = Choice::kAll;
    } else if (copies.shape[0] != ranks) {
      wanted.choice = choose_other(
          wanted, fmt::format("each of {} ranks, but this job has {}", copies.shape[0], ranks));
    }
    if (wanted.choice == Choice::kAll) all.set_per_rank(copies.key, nullptr);
    if (wanted.choice == Choice::kOwn && !is_stacked(copies)) own.set_per_rank(copies.key, nullptr);
  }
}

OwnCopies::Choice OwnCopies::choose_other(const Wanted& wanted, const std::string& why_none) const {
  if (RankCopiesKey::parse(wanted.copies.key)->is_buffer) return Choice::kFirst;
  if (options_.per_rank == PerRank::kFirst) return Choice::kFirst;
  if (options_.per_rank == PerRank::kOwnOrSkip) return Choice::kNothing;
  const bool takes_list = wanted.local.kind != EntryKind::kTensor;
  if (options_.per_rank == PerRank::kAll && takes_list &&
      !own.values().contains(wanted.copies.key)) {
    return Choice::kAll;
  }
  fail(ErrorCode::kMismatch,
       "{} differed between the ranks, and was saved for {}; the per_rank option can skip it or "
       "take the first, or load them all into a value",
       quote(wanted.local.key), why_none);
}

std::vector<Key> OwnCopies::keys() const {
  std::vector<Key> keys;
  keys.reserve(wanted_.size());
  for (const auto& [key, wanted] : wanted_) keys.push_back(key);
  return keys;
}

void OwnCopies::check_fit(const LocalEntry& local, DType dtype, const Dims& shape) {
  const std::string obstacle =
      shape == local.shape ? tensor_obstacle({.dtype = dtype, .shape = shape}, local, options_)
                           : "the shapes differ";
  if (!obstacle.empty()) {
    fail(ErrorCode::kMismatch, "{} is stored as {} for this rank, which asks for {}: {}",
         quote(local.key), describe(EntryKind::kTensor, dtype, shape),
         describe(local.kind, local.dtype, local.shape), obstacle);
  }
  if (dtype != local.dtype) findings_.cast.push_back(local.key);
}

void OwnCopies::take_own(const Wanted& wanted) {
  const LocalEntry& local = wanted.local;
  const Value& value = own.value(wanted.copies.key);
  if (local.kind != EntryKind::kTensor) {
    values_[local.key] = value;
    return;
  }
  if (!has_tag(value, "tensor")) {
    fail(ErrorCode::kMismatch, "{} is stored as a value for this rank, which asks for {}",
         quote(local.key), describe(local.kind, local.dtype, local.shape));
  }
  const InlineArray array = array_in(*as_tagged(value));
  check_fit(local, array.dtype, array.shape);
  tensors_.emplace_back(&wanted, array);
}

/// The load compares those that are both in the remainder.
void OwnCopies::check_ties() const {
  const auto own_copy = [&](const Key& key) -> const Value* {
    const auto found = wanted_.find(key);
    if (found == wanted_.end() || found->second.choice != Choice::kOwn) return nullptr;
    return is_stacked(found->second.copies) ? nullptr : &own.value(found->second.copies.key);
  };
  for (const auto& [first, second] : ties_) {
    const Value* one = own_copy(first);
    const Value* other = own_copy(second);
    if (one != other && (one == nullptr || other == nullptr || *one != *other)) {
      refuse_tie(first, second);
    }
  }
}

State OwnCopies::remainder(const State& state) {
  State rest;
  for (auto& [key, wanted] : wanted_) {
    const Entry& copies = wanted.copies;
    if (own.values().contains(copies.key) && has_tag(own.value(copies.key), "absent")) {
      wanted.choice = choose_other(wanted, "each rank that had it, which this one did not");
    }
    if (wanted.choice == Choice::kNothing) findings_.missing.push_back(key);
    if (wanted.choice == Choice::kAll) {
      Value::List list = all.get<Value::List>(copies.key);
      std::ranges::replace_if(
          list, [](const Value& one) { return has_tag(one, "absent"); }, nullptr);
      values_[key] = std::move(list);
    }
    if (wanted.choice != Choice::kOwn) continue;
    if (!is_stacked(copies)) {
      take_own(wanted);
      continue;
    }
    if (wanted.local.kind != EntryKind::kTensor) {
      fail(ErrorCode::kMismatch, "{} is stored as a tensor, but is asked for as a value",
           quote(key));
    }
    check_fit(wanted.local, copies.dtype, {copies.shape.begin() + 1, copies.shape.end()});
    for (const auto& [box, view] : wanted.box_views) {
      Placement row = {copies.shape, box.offset};
      row.offset.insert(row.offset.begin(), rank_);
      rest.add(copies.key, view, row);
    }
  }
  check_ties();
  const auto stays = [&](const Key& key) {
    return !wanted_.contains(key) || wanted_.at(key).choice == Choice::kFirst;
  };
  for (const auto& [key, view, placement] : state.shards()) {
    if (stays(key)) rest.add(key, view, placement);
  }
  for (const auto& [key, item] : state.values()) {
    if (!stays(key)) continue;
    item.per_rank && !wanted_.contains(key) ? rest.set_per_rank(key, nullptr)
                                            : rest.set(key, nullptr);
  }
  return rest;
}

void OwnCopies::fill_tensors(Transfer& transfer, std::span<std::byte> buffer) const {
  for (const auto& [wanted, array] : tensors_) {
    const View whole =
        dense_view(const_cast<std::byte*>(array.bytes.data()), array.dtype, array.shape);
    for (const BoxView& box_view : wanted->box_views) {
      const Grid grid = slabs(array.dtype, box_view.box, std::ssize(buffer));
      for (std::int64_t n = 0; n < grid.size(); ++n) {
        const Box slab = grid.cell(n);
        const View staged = dense_view(buffer.data(), array.dtype, slab.extent);
        copy_elements(staged, subview(whole, slab));
        about([&key = wanted->local.key] { return quote(key); },
              [&] { transfer.deliver(box_view.view_of(slab), staged); });
        Fences fences = transfer.finish();
        wait_for(fences);
      }
    }
  }
}

void OwnCopies::set_values(State& state) {
  for (auto& [key, value] : values_) replace_value(state, key, std::move(value));
}

void replace_value(State& state, const Key& key, Value value) {
  state.values().at(key).per_rank ? state.set_per_rank(key, std::move(value))
                                  : state.set(key, std::move(value));
}

}  // namespace shardkeep
