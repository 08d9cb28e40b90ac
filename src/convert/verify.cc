#include "convert/verify.h"

#include <algorithm>

#include "device/staging_pool.h"
#include "engine/pipeline/pipeline.h"
#include "formats/checkpoint_source.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kPoolBytes = 8 << 20;

/// A scan checks what it yields, so it is enough to ask for everything and keep nothing.
void read_tensor(Reader& reader, const Entry& entry, Staging staging, Monitor& monitor) {
  constexpr std::size_t kPiecesAtOnce = 1 << 14;
  if (byte_size(entry.dtype, entry.shape) <= staging.batch_bytes) staging.threads = 1;
  std::vector<Fetch> fetches;
  const auto flush = [&] {
    const std::unique_ptr<Scan> scan = reader.scan(fetches);
    Sink nowhere;
    run_pipeline(*scan, *scan, nowhere, staging, monitor);
  };
  for (const Run& run : entry.runs) {
    run.find(run.hull(), [&](const Piece& piece) {
      fetches.push_back({&entry.key, entry.dtype, piece, {{piece.box, {}}}});
      if (fetches.size() < kPiecesAtOnce) return;
      flush();
      fetches.clear();
    });
  }
  flush();
}

}  // namespace

Verdict verify(const Checkpoint& checkpoint) {
  StagingPool pool;
  pool.reserve(kPoolBytes);
  const Staging staging = {pool.memory(), choose_threads(0)};
  Verdict verdict;
  for (const Entry* entry : sorted_by_name(checkpoint.entries)) {
    const auto error = error_from([&] {
      if (entry->kind != EntryKind::kTensor) {
        read_value(*checkpoint.reader, *entry);
      } else {
        Monitor monitor;
        read_tensor(*checkpoint.reader, *entry, staging, monitor);
        verdict.bytes += entry->tied_to ? 0 : monitor.bytes();
      }
    });
    if (!error) continue;
    if (error->code() == ErrorCode::kReplaced) throw Error(*error);
    verdict.damaged.push_back(entry->key);
    verdict.faults.push_back(fmt::format("{}: {}", quote(entry->key), error->what()));
  }
  for (std::string& fault : checkpoint.reader->check_remainder()) {
    const auto repeats = [&](const std::string& line) { return line.ends_with(fault); };
    if (std::ranges::none_of(verdict.faults, repeats)) verdict.faults.push_back(std::move(fault));
  }
  return verdict;
}

void require_intact(const Checkpoint& checkpoint, int share, int shares, Monitor& monitor) {
  StagingPool pool;
  pool.reserve(kPoolBytes);
  const Staging staging = {pool.memory(), choose_threads(0)};
  std::int64_t turn = 0;
  for (const auto& [key, entry] : checkpoint.entries) {
    if (entry.tied_to || turn++ % shares != share) continue;
    if (entry.kind == EntryKind::kTensor) {
      read_tensor(*checkpoint.reader, entry, staging, monitor);
    } else {
      read_value(*checkpoint.reader, entry);
    }
    monitor.advance();
  }
  if (share > 0) return;
  const std::vector<std::string> faults = checkpoint.reader->check_remainder();
  if (!faults.empty()) fail(ErrorCode::kCorrupt, "{}", faults[0]);
}

}  // namespace shardkeep
