#include "engine/load/tie_check.h"

#include <cstring>

#include "formats/memory/memory.h"
#include "storage/storage.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

/// Fills `into`, which is on the host, from the pieces of `reading`.
void read_box(const Reading& reading, const BoxView& into, Reader& reader, const Staging& staging,
              Monitor& monitor) {
  const Entry& stored = reading.match.stored;
  std::vector<Fetch> fetches;
  for (const Reading::Read& read : reading.reads) {
    if (!overlap(read.piece.box, into.box)) continue;
    fetches.push_back({&stored.key, stored.dtype, read.piece, {into}});
  }
  const Devices none;
  MemoryLease lease;
  MemorySink sink(fetches, none, lease, Reuse::kSoon);
  const std::unique_ptr<Scan> scan = reader.scan(fetches);
  run_pipeline(*scan, *scan, sink, staging, monitor);
}

}  // namespace

void refuse_tie(const Key& first, const Key& second) {
  fail(ErrorCode::kMismatch,
       "{} and {} are the same memory here, but differ in the checkpoint; untie them, or ask for "
       "only one",
       quote(first), quote(second));
}

void check_tie(const Layout& layout, const Reading& reading, const Reading& twin, Reader& reader,
               Staging staging, Monitor& monitor) {
  const auto refuse = [&] { refuse_tie(twin.match.stored.key, reading.match.stored.key); };
  if (reading.match.stored.shape != twin.match.stored.shape) refuse();

  // Each of the two gets a quarter of the memory, if the pipeline can spare that.
  const std::int64_t size = std::ssize(staging.memory);
  const std::int64_t quarter =
      std::min(size / 4, size / 2 - kMaxBlockBytes) / kAlignment * kAlignment;
  std::byte* const first = &staging.memory[size - 2 * quarter];
  std::byte* const second = &staging.memory[size - quarter];
  staging = {staging.memory.first(size - 2 * quarter), staging.threads};
  const DType dtype = layout.entries()[twin.match.local].dtype;
  for (const Part& target : twin.targets) {
    const Grid grid = slabs(dtype, target.box, quarter);
    for (std::int64_t n = 0; n < grid.size(); ++n) {
      const Box box = grid.cell(n);
      read_box(twin, {box, dense_view(first, dtype, box.extent)}, reader, staging, monitor);
      read_box(reading, {box, dense_view(second, dtype, box.extent)}, reader, staging, monitor);
      if (std::memcmp(first, second, byte_size(dtype, box.extent)) != 0) refuse();
    }
  }
}

}  // namespace shardkeep
