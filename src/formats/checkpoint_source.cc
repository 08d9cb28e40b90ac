#include "formats/checkpoint_source.h"

#include <algorithm>

#include "codec/value_codec.h"
#include "formats/memory/memory.h"
#include "tensor/errors.h"

namespace shardkeep {

const RunIndex& RunIndexes::of(const Entry& entry) {
  const std::lock_guard lock(mutex_);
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
      fetches[place->second].targets.push_back(batch.window_of(block));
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

void fetch_now(Reader& reader, const std::vector<Fetch>& fetches, std::span<std::byte> buffer) {
  const std::unique_ptr<Scan> scan = reader.scan(fetches);
  const Devices none;
  Loan loan;
  MemorySink sink(fetches, none, loan, Reuse::kSoon);
  for (Batch batch; !(batch = scan->next(kMaxBlockBytes / 2)).blocks.empty();) {
    batch.buffer = buffer.first(batch.size);
    scan->fill(batch, {});
    sink.take(batch, {});
  }
}

Value read_value(Reader& reader, const Entry& entry) {
  Value::List values(volume(entry.shape));
  Bytes buffer(kMaxBlockBytes);
  for (const Piece& piece : pieces_of(entry.runs)) {
    const Piece stored = reader.bytes_of_value(piece);
    Bytes bytes(stored.box.extent[0]);
    fetch_now(reader, {{&entry.key, DType::kU8, stored, {window_on(bytes)}}}, buffer);
    values[piece.box.axes() == 0 ? 0 : piece.box.offset[0]] =
        about([&] { return "the value " + quote(entry.key); }, [&] { return decode_value(bytes); });
  }
  return entry.kind == EntryKind::kValue ? std::move(values[0]) : Value(std::move(values));
}

}  // namespace shardkeep
