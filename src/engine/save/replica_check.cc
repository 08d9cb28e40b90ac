#include "engine/save/replica_check.h"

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
    const LocalEntry& local = layout.entries()[copy.local];
    if (local.kind != EntryKind::kTensor) {
      checksums_[views_.size()] = checksum(about(
          [&] { return quote(local.key); }, [&] { return encode_value(state.value(local.key)); }));
      views_.push_back({.shape = {0}});
      continue;
    }
    const View& view = layout.views(local)[copy.shard];
    const bool in_full =
        is_strict || local.is_buffer || byte_size(view.dtype, view.shape) <= kSmallTensorBytes;
    views_.push_back(in_full ? view : sample_of(view, wire::digest(seed, local.key).low));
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
  const LocalEntry& local = layout_.entries()[difference.local];
  if (local.may_differ() && (local.is_buffer || !is_strict_)) return;
  const bool is_tensor = local.kind == EntryKind::kTensor;
  fail(ErrorCode::kInvalidArgument, "{} {}{} differs between rank {} and rank {}; {}",
       is_tensor ? "the tensor" : "the value", quote(local.key),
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
bool ReplicaCheck::compare(ProcessGroup& group, const Router& router) {
  const auto differences =
      compare_copies(layout_, plan_.replicas, checksums_, plan_.unlike, router);
  if (!differences) return false;
  std::map<Key, bool> is_alike;  // In dtype and shape, by the keys that differ.
  group.attempt(
      [&] {
        for (const Difference& difference : *differences) {
          refuse_unless_kept(difference);
          is_alike[layout_.entries()[difference.local].key] = difference.box.has_value();
        }
      },
      ProcessGroup::Blame::kNobody);

  PacketMap<Divergence> own;
  for (const LocalEntry& local : layout_.entries()) {
    auto found = is_alike.find(local.key);
    if (found == is_alike.end() && local.tied_to) found = is_alike.find(*local.tied_to);
    if (found == is_alike.end()) continue;
    const bool is_large = byte_size(local.dtype, local.shape) > kSmallTensorBytes;
    own.post(RecordName(local.key).digest(),
             {local.key, group.rank(), 1, local.is_buffer, is_large && found->second});
  }
  ranks_ = group.size();
  for (const Divergence& one : router.share_all(std::move(own))) divergences_[one.key] = one;
  return true;
}

bool ReplicaCheck::is_stacked(const Divergence& divergence) const {
  return divergence.is_large && divergence.holders == ranks_;
}

void ReplicaCheck::read_own_copies(const ViewReader& reader) {
  std::vector<const LocalEntry*> locals;
  std::vector<View> views;
  for (const LocalEntry& local : layout_.entries()) {
    const auto found = divergences_.find(local.key);
    if (found == divergences_.end() || is_stacked(found->second)) continue;
    if (local.kind != EntryKind::kTensor || !local.is_whole()) continue;
    locals.push_back(&local);
    views.push_back(local.boxes.empty() ? View{.shape = {0}} : layout_.views(local)[0]);
  }
  std::vector<Bytes> bytes = reader.bytes(views);
  for (std::size_t i = 0; i < locals.size(); ++i) {
    own_tensors_[locals[i]->key] =
        tagged_array("tensor", {locals[i]->dtype, locals[i]->shape, std::exchange(bytes[i], {})});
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
      const LocalEntry& local = *layout_.find(key);
      Placement row = {local.shape, Dims(local.shape.size() + 1), {}, false, true};
      row.global_shape.insert(row.global_shape.begin(), ranks_);
      row.offset[0] = rank;
      result.add(copies, layout_.views(local)[0], row);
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
