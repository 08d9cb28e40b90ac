#include "formats/checkpoint_source.h"

#include <utility>

#include "base/errors.h"
#include "codec/value_codec.h"
#include "formats/memory/memory.h"

namespace shardkeep {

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

// All the blocks that want a piece share one fetch, so a batch reads no chunk twice. A fetch is far
// larger than a tiny piece, so a batch of those is read in several goes.
Fences CheckpointSource::fill(Batch& batch, std::span<std::byte> scratch) {
  constexpr std::size_t kMostFetches = 4096;
  std::vector<Fetch> fetches;
  std::map<std::pair<const Entry*, Piece>, std::size_t> positions;
  for (const Block& block : batch.blocks) {
    const Item& item = items_[block.item];
    const auto want = [&](const Piece& piece) {
      if (fetches.size() == kMostFetches) {
        reader_.read(fetches, scratch);
        fetches.clear();
        positions.clear();
      }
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
  reader_.read(fetches, scratch);
  return {};
}

Value read_value(Reader& reader, const Entry& entry) {
  Value::List values(volume(entry.shape));
  const auto space = std::make_unique_for_overwrite<std::byte[]>(CheckpointSource::kScratchBytes);
  for (const Piece& piece : pieces_of(entry.runs)) {
    const Piece stored = reader.bytes_of_value(piece);
    Bytes bytes(stored.box.extent[0]);
    reader.read({{&entry.key, DType::kU8, stored, {box_view_on(bytes)}}},
                {space.get(), CheckpointSource::kScratchBytes});
    values[piece.box.axes() == 0 ? 0 : piece.box.offset[0]] =
        about([&] { return phrase("the value ", quote(entry.key)); },
              [&] { return decode_value(bytes); });
  }
  return entry.kind == EntryKind::kValue ? std::move(values[0]) : Value(std::move(values));
}

}  // namespace shardkeep
