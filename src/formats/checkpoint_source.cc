#include "formats/checkpoint_source.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "codec/value_codec.h"
#include "formats/memory/memory.h"

namespace shardkeep {
namespace {

/// A shorter block is better read together with its neighbours, and then copied.
constexpr std::int64_t kLongBlockBytes = 64 << 10;

/// Where `block` belongs, if that is one place that has its dtype and layout.
std::byte* sole_place(const Block& block, const Fetch& fetch) {
  const BoxView* sole = nullptr;
  for (const BoxView& target : fetch.targets) {
    if (!intersect(block.box, target.box)) continue;
    if (std::exchange(sole, &target) != nullptr) return nullptr;
  }
  if (sole == nullptr || intersect(block.box, sole->box) != block.box) return nullptr;
  if (sole->view.dtype != block.dtype || group_size(block.dtype) > 1) return nullptr;
  const View place = sole->view_of(block.box);
  return strides_of(place) == row_major_strides(place.shape) ? static_cast<std::byte*>(place.data)
                                                             : nullptr;
}

/// Fills the targets of `fetches` on this thread. They are buffers of ours, so bytes may land in
/// them before they are checked.
void fetch_now(Reader& reader, const std::vector<Fetch>& fetches, std::span<std::byte> space) {
  const std::span buffer = space.first(kMaxBlockBytes);
  const std::span scratch = space.subspan(kMaxBlockBytes);
  const std::unique_ptr<Scan> scan = reader.scan(fetches);
  const Devices none;
  MemoryLease lease;
  MemorySink sink(fetches, none, lease, Reuse::kSoon);
  for (Batch batch; !(batch = scan->next(kLongBlockBytes)).blocks.empty();) {
    const Block& first = batch.blocks[0];
    std::byte* const place =
        batch.blocks.size() == 1 ? sole_place(first, fetches[first.item]) : nullptr;
    batch.buffer = place != nullptr ? std::span(place, batch.size) : buffer.first(batch.size);
    scan->fill(batch, scratch);
    if (place == nullptr) sink.take(batch, scratch);
  }
}

}  // namespace

const RunIndex& RunIndexes::of(const Entry& entry) {
  const MutexLock lock(mutex_);
  return made_.try_emplace(&entry, entry.runs).first->second;
}

void CheckpointSource::add_tensor(const Entry& entry, DType stored) {
  items_.push_back({&entry, stored, &indexes_.of(entry), {}});
}

Box CheckpointSource::add_value(const Entry& entry, const Box& element) {
  const Piece piece = indexes_.of(entry).overlapping(element).at(0);
  items_.push_back({&entry, DType::kU8, nullptr, reader_.bytes_of_value(piece)});
  return items_.back().bytes.box;
}

// All the blocks that want a piece share one fetch, so a batch reads no chunk twice.
Fences CheckpointSource::fill(Batch& batch, std::span<std::byte> scratch) {
  std::vector<Fetch> fetches;
  std::map<std::pair<const Entry*, Piece>, std::size_t> positions;
  for (const Block& block : batch.blocks) {
    const Item& item = items_[block.item];
    const auto want = [&](const Piece& piece) {
      const auto [place, is_new] = positions.try_emplace({item.entry, piece}, fetches.size());
      if (is_new) fetches.push_back({&item.entry->key, item.stored, piece, {}});
      fetches[place->second].targets.push_back(batch.box_view_of(block));
    };
    if (item.index == nullptr) {
      want(item.bytes);
    } else {
      for (const Piece& piece : item.index->overlapping(block.box)) want(piece);
    }
  }
  fetch_now(reader_, fetches, scratch);
  return {};
}

Value read_value(Reader& reader, const Entry& entry) {
  Value::List values(volume(entry.shape));
  const auto space = std::make_unique_for_overwrite<std::byte[]>(CheckpointSource::kScratchBytes);
  for (const Piece& piece : pieces_of(entry.runs)) {
    const Piece stored = reader.bytes_of_value(piece);
    Bytes bytes(stored.box.extent[0]);
    fetch_now(reader, {{&entry.key, DType::kU8, stored, {box_view_on(bytes)}}},
              {space.get(), CheckpointSource::kScratchBytes});
    values[piece.box.axes() == 0 ? 0 : piece.box.offset[0]] =
        about([&] { return phrase("the value ", quote(entry.key)); },
              [&] { return decode_value(bytes); });
  }
  return entry.kind == EntryKind::kValue ? std::move(values[0]) : Value(std::move(values));
}

}  // namespace shardkeep
