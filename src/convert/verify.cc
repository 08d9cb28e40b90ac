#include "convert/verify.h"

#include <algorithm>
#include <limits>

#include "device/staging_pool.h"
#include "engine/pipeline/pipeline.h"
#include "formats/checkpoint_source.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kPoolBytes = 8 << 20;

/// The ids of some neighbouring data files, from `first` to `last`.
struct FileRange {
  bool has(std::uint64_t file) const { return first <= file && file <= last; }

  std::uint64_t first = 0;
  std::uint64_t last = std::numeric_limits<std::uint64_t>::max();
};

/// Ranges that have every id between them, each with no more footers than a reader keeps. Going
/// through the tensors once for each reads no footer twice, however many there are.
std::vector<FileRange> file_ranges(const Checkpoint& checkpoint) {
  std::vector<FileRange> ranges(1);
  std::int64_t footers = 0;
  for (const native::DataFile& file : checkpoint.file_table) {
    if (footers > 0 && file.footer_length > kFooterCacheBytes - footers) {
      ranges.back().last = file.id - 1;
      ranges.push_back({file.id});
      footers = 0;
    }
    footers += file.footer_length;
  }
  return ranges;
}

/// A scan checks what it yields, so it is enough to ask for everything and keep nothing.
void read_tensor(Reader& reader, const Entry& entry, const FileRange& files, Staging staging,
                 Monitor& monitor) {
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
      if (!files.has(piece.file)) return;
      fetches.push_back({&entry.key, entry.dtype, piece, {{piece.box, {}}}});
      if (fetches.size() < kPiecesAtOnce) return;
      flush();
      fetches.clear();
    });
  }
  if (!fetches.empty()) flush();
}

/// Reads what `files` have of `entry`. A value is read whole, with its first piece.
void read_entry(Reader& reader, const Entry& entry, const FileRange& files, const Staging& staging,
                Monitor& monitor) {
  if (entry.kind == EntryKind::kTensor) {
    read_tensor(reader, entry, files, staging, monitor);
  } else if (files.has(entry.runs.empty() ? 0 : entry.runs[0].first.file)) {
    read_value(reader, entry);
  }
}

}  // namespace

Verdict verify(const Checkpoint& checkpoint) {
  StagingPool pool;
  pool.reserve(kPoolBytes);
  const Staging staging = {pool.memory(), choose_threads(0)};
  const std::vector<const Entry*> entries = sorted_by_name(checkpoint.entries);
  std::vector<std::string> faults(entries.size());
  std::vector<std::int64_t> bytes(entries.size());
  for (const FileRange& files : file_ranges(checkpoint)) {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (!faults[i].empty()) continue;
      Monitor monitor;
      const auto error =
          error_from([&] { read_entry(*checkpoint.reader, *entries[i], files, staging, monitor); });
      if (error && error->code() == ErrorCode::kReplaced) throw Error(*error);
      if (error) faults[i] = fmt::format("{}: {}", quote(entries[i]->key), error->what());
      bytes[i] += monitor.bytes();
    }
  }
  Verdict verdict;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (faults[i].empty()) {
      verdict.bytes += entries[i]->tied_to ? 0 : bytes[i];
    } else {
      verdict.damaged.push_back(entries[i]->key);
      verdict.faults.push_back(std::move(faults[i]));
    }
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
  for (const FileRange& files : file_ranges(checkpoint)) {
    std::int64_t turn = 0;
    for (const auto& [key, entry] : checkpoint.entries) {
      if (entry.tied_to || turn++ % shares != share) continue;
      read_entry(*checkpoint.reader, entry, files, staging, monitor);
      monitor.advance();
    }
  }
  if (share > 0) return;
  const std::vector<std::string> faults = checkpoint.reader->check_remainder();
  if (!faults.empty()) fail(ErrorCode::kCorrupt, "{}", faults[0]);
}

}  // namespace shardkeep
