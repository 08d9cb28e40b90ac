#include "plan/layout.h"

#include <algorithm>
#include <span>

#include "base/errors.h"
#include "tensor/key_codec.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

const Dims& global_shape_of(const State::Shard& shard) {
  return shard.placement.global_shape.empty() ? shard.view.shape : shard.placement.global_shape;
}

/// `view` with leading axes of length 1 until it has `axes`.
View with_axes(View view, std::size_t axes) {
  if (view.shape.size() < axes) {
    const std::size_t added = axes - view.shape.size();
    view.strides = strides_of(view);
    view.shape.insert(view.shape.begin(), added, 1);
    view.strides.insert(view.strides.begin(), added, 0);
  }
  return view;
}

void cut_flat_view(const View& flat, const Box& box, std::int64_t start,
                   std::vector<BoxView>& box_views) {
  if (flat.shape.size() != 1) {
    fail(ErrorCode::kInvalidArgument, "a flat range needs a view with one axis, not shape {}",
         to_string(flat.shape));
  }
  if (start < 0 || start > volume(box.extent) - flat.shape[0]) {
    fail(ErrorCode::kInvalidArgument, "a flat range of {} from element {} does not fit in {}",
         flat.shape[0], start, to_string(box));
  }
  const std::int64_t step = strides_of(flat)[0];
  std::int64_t done = 0;
  for (Box& part : cut_flat_range(box, start, start + flat.shape[0])) {
    View view = flat;
    view.data = advance(flat, done * step);
    view.shape = part.extent;
    view.strides = row_major_strides(part.extent);
    for (std::int64_t& stride : view.strides) stride *= step;
    done += volume(part.extent);
    box_views.push_back({std::move(part), std::move(view)});
  }
}

void add_box_views(const State::Shard& shard, std::vector<BoxView>& box_views) {
  const Placement& placement = shard.placement;
  const Dims& shape = global_shape_of(shard);
  check_view(shard.view);
  check_tensor(shard.view.dtype, shape);
  if (volume(shard.view.shape) == 0) return;  // Wherever it claims to be.
  Box box = Box::whole(shape);
  if (!placement.offset.empty()) box.offset = placement.offset;
  const std::size_t first = box_views.size();
  if (placement.flat) {
    if (!placement.flat->extent.empty()) box.extent = placement.flat->extent;
    check_box(DType::kU8, shape, box);  // Only the run has to lie on byte boundaries.
    cut_flat_view(shard.view, box, placement.flat->start, box_views);
  } else {
    View view = with_axes(shard.view, shape.size());
    box.extent = view.shape;
    box_views.push_back({std::move(box), std::move(view)});
  }
  for (std::size_t i = first; i < box_views.size(); ++i) {
    check_box(shard.view.dtype, shape, box_views[i].box);
  }
}

/// Fills `local` from all the shards of its key, and returns their views.
std::vector<View> describe_tensor(std::span<const State::Shard* const> shards, LocalEntry& local) {
  local.dtype = shards[0]->view.dtype;
  local.shape = global_shape_of(*shards[0]);
  local.padded = shards[0]->placement.padded;
  std::vector<BoxView> box_views;
  for (const State::Shard* shard : shards) {
    add_box_views(*shard, box_views);
    if (shard->view.dtype != local.dtype || global_shape_of(*shard) != local.shape) {
      fail(ErrorCode::kInvalidArgument, "one shard says {} and another {}",
           describe(local.kind, local.dtype, local.shape),
           describe(local.kind, shard->view.dtype, global_shape_of(*shard)));
    }
    if (shard->placement.padded != local.padded) {
      fail(ErrorCode::kInvalidArgument, "only some of its shards are marked as padded");
    }
  }
  if (box_views.size() > 1) std::ranges::stable_sort(box_views, {}, &BoxView::box);
  std::vector<View> views;
  for (BoxView& box_view : box_views) {
    local.boxes.push_back(std::move(box_view.box));
    views.push_back(std::move(box_view.view));
  }
  return views;
}

void describe_value(bool per_rank, int rank, int ranks, LocalEntry& local) {
  local.kind = per_rank ? EntryKind::kPerRankValue : EntryKind::kValue;
  if (per_rank) local.shape = {ranks};
  local.boxes = {per_rank ? Box{{rank}, {1}} : Box{}};
}

}  // namespace

bool LocalEntry::is_whole() const {
  if (kind != EntryKind::kTensor) return kind == EntryKind::kValue;
  return volume(shape) == 0 || (!boxes.empty() && boxes[0].extent == shape);
}

bool LocalEntry::may_differ() const {
  return is_whole() && (is_buffer || byte_size(dtype, shape) <= kSmallTensorBytes);
}

Layout::Layout(const State& state, int rank, int ranks) {
  const auto key_of = [](const State::Shard* shard) -> const Key& { return shard->key; };
  std::vector<const State::Shard*> shards;
  shards.reserve(state.shards().size());
  for (const State::Shard& shard : state.shards()) shards.push_back(&shard);
  std::ranges::stable_sort(shards, {}, key_of);
  for (const auto& [key, item] : state.values()) {
    if (std::ranges::binary_search(shards, key, {}, key_of))
      fail(ErrorCode::kInvalidArgument, "{} is both a tensor and a value", quote(key));
  }

  entries_.reserve(shards.size() + state.values().size());
  views_.reserve(entries_.capacity());
  std::span rest(shards);
  for (auto value = state.values().begin(); !rest.empty() || value != state.values().end();) {
    if (rest.empty() || (value != state.values().end() && value->first < rest[0]->key)) {
      describe_value(value->second.per_rank, rank, ranks, add_entry(value->first, state));
      ++value;
      continue;
    }
    LocalEntry& local = add_entry(rest[0]->key, state);
    std::size_t count = 1;
    while (count < rest.size() && rest[count]->key == local.key) ++count;
    views_.back() = about([&] { return quote(local.key); },
                          [&] { return describe_tensor(rest.first(count), local); });
    rest = rest.subspan(count);
  }
  find_ties();
}

LocalEntry& Layout::add_entry(const Key& key, const State& state) {
  if (key == Key()) fail(ErrorCode::kInvalidArgument, "a key has no steps");
  about([&] { return abbreviate(quote(key)); },
        [&] { check_limit("bytes in a key", std::ssize(KeyCodec::encode(key)), kMaxKeyBytes); });
  LocalEntry& local = entries_.emplace_back();
  local.key = key;
  local.number = views_.size();
  local.is_buffer = state.buffers().contains(key);
  views_.emplace_back();
  return local;
}

const LocalEntry* Layout::find(const Key& key) const {
  const auto found = std::ranges::lower_bound(entries_, key, {}, &LocalEntry::key);
  return found != entries_.end() && found->key == key ? &*found : nullptr;
}

void Layout::find_ties() {
  std::vector<std::pair<std::uintptr_t, std::size_t>> by_address;
  for (const LocalEntry& local : entries_) {
    if (views(local).empty()) continue;
    by_address.emplace_back(reinterpret_cast<std::uintptr_t>(views(local)[0].data), local.number);
  }
  std::ranges::sort(by_address);
  std::vector<const LocalEntry*> candidates;  // The untied ones at one address.
  for (std::size_t i = 0; i < by_address.size(); ++i) {
    if (i > 0 && by_address[i].first != by_address[i - 1].first) candidates.clear();
    LocalEntry& local = entries_[by_address[i].second];
    const auto twin = std::ranges::find_if(candidates, [&](const LocalEntry* other) {
      return other->shape == local.shape && other->boxes == local.boxes &&
             std::ranges::equal(views(*other), views(local), same_elements);
    });
    if (twin == candidates.end()) {
      candidates.push_back(&local);
    } else {
      local.tied_to = (*twin)->key;
    }
  }
}

void Layout::refuse_repeats() const {
  for (const LocalEntry& local : entries_) {
    for (std::size_t i = 1; i < views(local).size(); ++i) {
      if (!local.repeats(i) || same_elements(views(local)[i], views(local)[i - 1])) continue;
      fail(ErrorCode::kInvalidArgument,
           "{} has an overlap: {} was added twice, from different memory", quote(local.key),
           to_string(local.boxes[i]));
    }
  }
}

}  // namespace shardkeep
