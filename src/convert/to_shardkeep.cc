#include "convert/targets.h"
#include "formats/checkpoint_source.h"
#include "formats/native/catalog.h"
#include "formats/native/commit.h"
#include "formats/native/data_writer.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

using PieceOf = std::pair<const Entry*, const Piece*>;

std::vector<native::DataFile> write_data(const ConvertJob& job, const std::string& save_id,
                                         const std::vector<Entry>& entries) {
  std::vector<std::vector<PieceOf>> by_rank(job.options.ranks);
  for (const Entry& entry : entries) {
    for (const Run& run : entry.runs) by_rank[run.first.file].emplace_back(&entry, &run.first);
  }
  const auto create = [&](const std::string& name) {
    return job.storage.create(job.destination / name);
  };
  CheckpointSource source(*job.source.reader);
  std::vector<native::DataFile> files;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    source.clear();
    std::vector<native::NewPiece> pieces;
    for (const auto& [entry, placed] : by_rank[rank]) {
      const Entry& stored = job.source.entries.at(entry->key);
      const Piece& piece = *placed;
      if (entry->kind == EntryKind::kTensor) {
        source.add_tensor(stored);
        pieces.push_back({piece.ordinal, entry->dtype, piece.box});
      } else {
        pieces.push_back({piece.ordinal, DType::kU8, source.add_value(stored, piece.box)});
      }
    }
    native::DataWriter writer(create, save_id, rank, std::move(pieces));
    run_pipeline(writer, source, writer, job.staging, job.monitor);
    files.push_back(writer.finish());
    job.monitor.advance();
  }
  return files;
}

/// In as many parts as a job of that many ranks would have written.
std::vector<native::IndexPart> write_index(const ConvertJob& job, const std::string& save_id,
                                           std::vector<Entry> entries,
                                           const std::vector<native::DataFile>& files) {
  std::uint64_t bytes = files.size() * Owners::kBytesPerFile;
  std::vector<Record> records;
  for (Entry& entry : std::exchange(entries, {})) {
    entry.runs = compact(std::move(entry.runs));
    bytes += records.emplace_back(Record{std::move(entry)}).stored_bytes();
  }
  const int count = Owners(job.options.ranks, bytes).count();
  std::vector<native::Index> parts(count);
  for (Record& record : std::exchange(records, {})) {
    parts[bucket_of(RecordName(record).route_hash(), count)].records.push_back(std::move(record));
  }
  for (const native::DataFile& file : files) {
    parts[bucket_of(route_hash(file.id), count)].files.push_back(file);
  }
  std::vector<native::IndexPart> written(count);
  for (int part = 0; part < count; ++part) {
    written[part] = native::write_index_part(job.storage, job.destination, save_id, part,
                                             parts[part].records, parts[part].files);
  }
  return written;
}

}  // namespace

Conversion write_shardkeep(const ConvertJob& job) {
  Sharding sharding = shard(job.source.entries, job.options.ranks, job.options.rules);
  const std::string save_id = random_id();
  native::Commit commit(job.storage, job.destination, save_id, job.options.overwrite);
  bool publishing = false;
  try {
    for (std::string& warning : commit.prepare()) sharding.notes.push_back(std::move(warning));
    const auto files = write_data(job, save_id, sharding.entries);
    commit.stage({save_id, job.options.ranks,
                  write_index(job, save_id, std::move(sharding.entries), files)});
    job.monitor.advance();
    publishing = true;
    commit.publish();
  } catch (...) {
    if (!publishing || !native::Commit::may_have_published(current_error())) commit.abandon();
    throw;
  }
  const native::Leftovers leftovers = commit.leftovers();
  for (const auto& warnings : {leftovers.warnings, native::remove_rest(job.storage, job.destination,
                                                                       leftovers.saves, [] {})}) {
    sharding.notes.insert(sharding.notes.end(), warnings.begin(), warnings.end());
  }
  return {.files = job.options.ranks, .notes = std::move(sharding.notes)};
}

}  // namespace shardkeep
