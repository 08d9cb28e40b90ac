#include "convert/targets.h"
#include "formats/checkpoint_source.h"
#include "formats/native/catalog.h"
#include "formats/native/commit.h"
#include "formats/native/data_writer.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// About what a piece takes in the index.
constexpr std::uint64_t kBytesPerPiece = 48;

/// A piece, by its position in a new entry.
using PieceOf = std::pair<const Entry*, std::size_t>;

std::vector<native::DataFile> write_data(const ConvertJob& job, const std::string& save_id,
                                         const std::vector<Entry>& entries) {
  std::vector<std::vector<PieceOf>> by_rank(job.options.ranks);
  for (const Entry& entry : entries) {
    for (std::size_t i = 0; i < entry.pieces.size(); ++i) {
      by_rank[entry.pieces[i].file].emplace_back(&entry, i);
    }
  }
  const auto create = [&](const std::string& name) {
    return job.storage.create(job.destination / name);
  };
  CheckpointSource source(*job.source.reader);
  std::vector<native::DataFile> files;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    source.clear();
    std::vector<native::NewPiece> pieces;
    for (const auto& [entry, i] : by_rank[rank]) {
      const Entry& stored = job.source.entries.at(entry->key);
      const Piece& piece = entry->pieces[i];
      if (entry->kind == EntryKind::kTensor) {
        source.add_tensor(stored);
        pieces.push_back({piece.ordinal, entry->dtype, piece.box});
      } else {
        pieces.push_back({piece.ordinal, DType::kU8, source.add_value(stored, stored.pieces[i])});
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
  std::uint64_t bytes = 0;
  for (const Entry& entry : entries) {
    bytes += entry.key.encoded().size() + kBytesPerPiece * entry.pieces.size();
  }
  const int count = Owners(job.options.ranks, bytes).count();
  std::vector<native::Index> parts(count);
  for (Entry& entry : entries) {
    parts[bucket_of(route_hash(entry.key), count)].entries.push_back(std::move(entry));
  }
  for (const native::DataFile& file : files) {
    parts[bucket_of(route_hash(file.id), count)].files.push_back(file);
  }
  std::vector<native::IndexPart> written(count);
  for (int part = 0; part < count; ++part) {
    written[part] = native::write_index_part(job.storage, job.destination, save_id, part,
                                             parts[part].entries, parts[part].files);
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
  for (std::string& warning : commit.retire([] {})) sharding.notes.push_back(std::move(warning));
  return {.files = job.options.ranks, .notes = std::move(sharding.notes)};
}

}  // namespace shardkeep
