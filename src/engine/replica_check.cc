#include "engine/replica_check.h"

#include "codec/value_codec.h"
#include "plan/reserved_keys.h"
#include "tensor/sample.h"
#include "tensor/tagged.h"

namespace shardkeep {

ReplicaCheck::ReplicaCheck(const State& state, const Layout& layout, const SavePlan& plan,
                           bool is_strict, std::uint64_t seed)
    : layout_(layout), plan_(plan), is_strict_(is_strict), checksums_(plan.replicas.size()) {
  views_.reserve(plan.replicas.size());
  for (const Copy& copy : plan.replicas) {
    const Holding& holding = layout.holdings()[copy.holding];
    if (holding.kind != EntryKind::kTensor) {
      checksums_[views_.size()] =
          checksum(about([&] { return quote(holding.key); },
                         [&] { return encode_value(state.value(holding.key)); }));
      views_.push_back({.shape = {0}});
      continue;
    }
    const View& view = layout.views(holding)[copy.shard];
    const bool in_full =
        is_strict || holding.is_buffer || byte_size(view.dtype, view.shape) <= kSmallTensorBytes;
    views_.push_back(in_full ? view : sample_of(view, wire::digest(seed, holding.key).low));
  }
}

std::int64_t ReplicaCheck::bytes() const {
  std::int64_t total = 0;
  for (const View& view : views_) total += byte_size(view.dtype, view.shape);
  return total;
}

void ReplicaCheck::read_replicas(const ViewReader& reader) {
  const std::vector<std::uint64_t> read = reader.checksums(views_);
  for (std::size_t i = 0; i < read.size(); ++i) checksums_[i] += read[i];
}

void ReplicaCheck::refuse_unless_kept(const Difference& difference) const {
  const Holding& holding = layout_.holdings()[difference.holding];
  if (holding.may_differ() && (holding.is_buffer || !is_strict_)) return;
  const bool is_tensor = holding.kind == EntryKind::kTensor;
  fail(ErrorCode::kInvalidArgument, "{} {}{} differs between rank {} and rank {}; {}",
       is_tensor ? "the tensor" : "the value", quote(holding.key),
       is_tensor && difference.box ? " " + to_string(*difference.box) : "", difference.first_rank,
       difference.other_rank, advice_on_replicas());
}

void ReplicaCheck::Divergence::merge(const Divergence& later) {
  first_rank = std::min(first_rank, later.first_rank);
  holders += later.holders;
  is_buffer = is_buffer && later.is_buffer;
  is_large = is_large && later.is_large;
}

// Every rank hears of every key that differs, since a value for each rank needs one from all.
bool ReplicaCheck::compare(Team& team, const Router& router) {
  const auto differences =
      compare_copies(layout_, plan_.replicas, checksums_, plan_.unlike, router);
  if (!differences) return false;
  std::map<Key, bool> is_alike;  // In dtype and shape, by the keys that differ.
  team.attempt(
      [&] {
        for (const Difference& difference : *differences) {
          refuse_unless_kept(difference);
          is_alike[layout_.holdings()[difference.holding].key] = difference.box.has_value();
        }
      },
      Team::Blame::kNobody);

  Mail<Divergence> own;
  for (const Holding& holding : layout_.holdings()) {
    auto found = is_alike.find(holding.key);
    if (found == is_alike.end() && holding.tied_to) found = is_alike.find(*holding.tied_to);
    if (found == is_alike.end()) continue;
    const bool is_large = byte_size(holding.dtype, holding.shape) > kSmallTensorBytes;
    own.post(RecordName(holding.key).digest(),
             {holding.key, team.rank(), 1, holding.is_buffer, is_large && found->second});
  }
  ranks_ = team.size();
  for (const Divergence& one : team.share_all(router, std::move(own))) divergences_[one.key] = one;
  return true;
}

bool ReplicaCheck::is_stacked(const Divergence& divergence) const {
  return divergence.is_large && divergence.holders == ranks_;
}

void ReplicaCheck::read_own_copies(const ViewReader& reader) {
  std::vector<const Holding*> holdings;
  std::vector<View> views;
  for (const Holding& holding : layout_.holdings()) {
    const auto found = divergences_.find(holding.key);
    if (found == divergences_.end() || is_stacked(found->second)) continue;
    if (holding.kind != EntryKind::kTensor || !holding.is_whole()) continue;
    holdings.push_back(&holding);
    views.push_back(holding.boxes.empty() ? View{.shape = {0}} : layout_.views(holding)[0]);
  }
  std::vector<Bytes> bytes = reader.bytes(views);
  for (std::size_t i = 0; i < holdings.size(); ++i) {
    own_tensors_[holdings[i]->key] = tagged_array(
        "tensor", {holdings[i]->dtype, holdings[i]->shape, std::exchange(bytes[i], {})});
  }
}

State ReplicaCheck::separate(const State& state, int rank) {
  const auto keeps = [&](const Key& key) {
    const auto found = divergences_.find(key);
    return found == divergences_.end() || found->second.first_rank == rank;
  };
  State result;
  for (const auto& [key, view, placement] : state.shards()) {
    if (keeps(key)) result.add(key, view, placement);
  }
  for (const auto& [key, item] : state.values()) {
    if (!keeps(key)) continue;
    item.per_rank ? result.set_per_rank(key, item.value) : result.set(key, item.value);
  }
  for (const auto& [key, divergence] : divergences_) {
    const Key copies = RankCopiesKey{key, divergence.is_buffer}.key();
    if (is_stacked(divergence)) {
      const Holding& holding = *layout_.find(key);
      Placement row = {holding.shape, Dims(holding.shape.size() + 1), {}, false, true};
      row.global_shape.insert(row.global_shape.begin(), ranks_);
      row.offset[0] = rank;
      result.add(copies, layout_.views(holding)[0], row);
    } else if (own_tensors_.contains(key)) {
      result.set_per_rank(copies, std::move(own_tensors_.at(key)));
    } else {
      result.set_per_rank(copies,
                          state.values().contains(key) ? state.value(key) : tagged("absent", {}));
    }
  }
  return result;
}

}  // namespace shardkeep
