#include "engine/contents.h"

#include "codec/value_codec.h"
#include "formats/slab_batcher.h"

namespace shardkeep {
namespace {

/// Chains the checksums of each item's slabs.
class ChecksumSink final : public Sink {
 public:
  explicit ChecksumSink(std::size_t items) : checksums(items) {}

  Fences take(Batch& batch, std::span<std::byte> /*scratch*/) override {
    for (Block& block : batch.blocks) block.checksum = checksum(batch.bytes_of(block));
    return {};
  }

  void append(std::span<const Batch* const> batches) override {
    for (const Batch* batch : batches) {
      for (const Block& block : batch->blocks) {
        checksums[block.item] = wire::digest(checksums[block.item], block.checksum).low;
      }
    }
  }

  std::vector<std::uint64_t> checksums;
};

}  // namespace

std::vector<std::uint64_t> checksum_values(const State& state, const Layout& layout,
                                           std::span<const Copy> copies) {
  std::vector<std::uint64_t> checksums;
  for (const Copy& copy : copies) {
    const Key& key = layout.holdings()[copy.holding].key;
    checksums.push_back(checksum(
        about([&] { return quote(key); }, [&] { return encode_value(state.value(key)); })));
  }
  return checksums;
}

std::vector<std::uint64_t> checksum_tensors(const Layout& layout, std::span<const Copy> copies,
                                            const Devices& devices, Loan& loan,
                                            const Staging& staging, Monitor& monitor) {
  std::vector<Window> windows;
  SlabBatcher batcher;
  for (const Copy& copy : copies) {
    windows.push_back(layout.window(layout.holdings()[copy.holding], copy.shard));
    batcher.add(windows.back().view.dtype, windows.back().box);
  }
  MemorySource source(windows, devices, loan, Reuse::kSoon);
  ChecksumSink sink(windows.size());
  run_pipeline(batcher, source, sink, staging, monitor);
  return std::move(sink.checksums);
}

}  // namespace shardkeep
