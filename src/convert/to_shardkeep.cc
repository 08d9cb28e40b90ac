#include "convert/target.h"
#include "formats/damage.h"
#include "formats/native/catalog.h"
#include "formats/native/commit.h"
#include "formats/native/data_writer.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// The index and the commit, whichever way the data files come about.
class NativeTarget : public Target {
 public:
  NativeTarget(const ConvertJob& job, int ranks)
      : job_(job),
        ranks_(ranks),
        commit_(job.storage, job.destination, job.id, job.options.overwrite) {}

  void check() final { commit_.check(); }
  void prepare() override { add_all(job_.notes, commit_.prepare()); }

  void stage(const std::vector<Written>& written) override {
    std::vector<native::DataFile> files;
    files.reserve(written.size());
    for (const Written& file : written) files.push_back(decode_summary<native::DataFile>(file));
    commit_.stage({job_.id, ranks_, write_index(files)});
  }

  void publish(const FileChanges& companions) final {
    if (companions.empty()) {
      commit_manifest();
    } else {
      add_all(job_.notes,
              Replacement(job_.storage, job_.destination, job_.id).run({}, companions, [&] {
                commit_manifest();
              }));
    }
  }

  void collect() final {
    const native::Leftovers leftovers = commit_.leftovers();
    add_all(job_.notes, leftovers.warnings);
    add_all(job_.notes,
            native::remove_rest(job_.storage, job_.destination, leftovers.saves, [] {}));
  }

  bool may_have_published() const final { return may_have_published_; }

  void abandon() final {
    if (!may_have_published_) commit_.abandon();
  }

 protected:
  Path path_of(const native::DataFile& row) const {
    return job_.destination / row.name_in(job_.id);
  }

  const ConvertJob& job_;
  const int ranks_;
  std::vector<Entry> entries_;  ///< As the new index has them.

 private:
  void commit_manifest() {
    try {
      may_have_published_ = true;
      commit_.publish();
    } catch (const Error& error) {
      may_have_published_ = native::Commit::may_have_published(error);
      throw;
    }
  }

  /// In as many parts as a job of that many ranks would have written.
  std::vector<native::IndexPart> write_index(const std::vector<native::DataFile>& files) {
    std::uint64_t bytes = files.size() * Owners::kBytesPerFile;
    std::vector<Record> records;
    for (Entry& entry : std::exchange(entries_, {})) {
      entry.runs = compact(std::move(entry.runs));
      bytes += records.emplace_back(Record{std::move(entry)}).stored_bytes();
    }
    const int count = Owners(ranks_, bytes).count();
    std::vector<native::Index> parts(count);
    for (Record& record : std::exchange(records, {})) {
      parts[bucket_of(RecordName(record).route_hash(), count)].records.push_back(std::move(record));
    }
    for (const native::DataFile& file : files) {
      parts[bucket_of(route_hash(file.id), count)].files.push_back(file);
    }
    std::vector<native::IndexPart> written(count);
    for (int part = 0; part < count; ++part) {
      written[part] = native::write_index_part(job_.storage, job_.destination, job_.id, part,
                                               parts[part].records, parts[part].files);
    }
    return written;
  }

  native::Commit commit_;
  bool may_have_published_ = false;
};

class NewFiles final : public NativeTarget {
 public:
  explicit NewFiles(const ConvertJob& job) : NativeTarget(job, job.ranks()) {
    entries_ = shard(job.source.entries, ranks_, job.options.rules, job.notes,
                     job.options.parallelism, job.family);
    by_rank_ = pieces_by_rank(entries_, ranks_);
  }

  std::vector<OutputFile> files() const override {
    std::vector<OutputFile> files;
    files.reserve(by_rank_.size());
    for (std::size_t rank = 0; rank < by_rank_.size(); ++rank) {
      files.push_back({native::data_name(job_.id, rank), tensor_bytes(by_rank_[rank])});
    }
    return files;
  }

  Written write(std::size_t rank, const Staging& staging, Monitor& monitor) override {
    CheckpointSource boxes(*job_.source.reader, job_.indexes);
    std::vector<native::NewPiece> pieces;
    for (const auto& [entry, piece] : by_rank_[rank]) {
      if (entry->kind == EntryKind::kTensor) {
        job_.add_tensor(boxes, entry->key);
        pieces.push_back({piece->ordinal, entry->dtype, piece->box, job_.options.compress});
      } else {
        const Box row = boxes.add_value(job_.source.entries.at(entry->key), piece->box);
        pieces.push_back({piece->ordinal, DType::kU8, row});
      }
    }
    const auto create = [&](const std::string& name) {
      return job_.create(job_.destination / name, tensor_bytes(by_rank_[rank]), staging);
    };
    native::DataWriter writer(create, job_.id, rank, std::move(pieces));
    run_pipeline(writer, boxes, writer, staging, monitor);
    const native::DataFile row = writer.finish();
    return {rank, path_of(row), row.length, encode_summary(row)};
  }

 private:
  std::vector<std::vector<PieceOf>> by_rank_;
};

/// A data file says nothing of keys, and is never changed, so two checkpoints can have the same.
class SharedFiles final : public NativeTarget {
 public:
  explicit SharedFiles(const ConvertJob& job)
      : NativeTarget(job, job.source.ranks), rows_(job.source.file_table) {
    for (native::DataFile& row : rows_) row.name.clear();
    for (const auto& [key, entry] : job.source.entries) {
      entries_.push_back(entry.tied_to ? entry.without_runs() : entry);
    }
  }

  std::vector<OutputFile> files() const override {
    std::vector<OutputFile> files;
    files.reserve(rows_.size());
    for (const native::DataFile& row : rows_) files.push_back({row.name_in(job_.id), row.length});
    return files;
  }

  bool shares_files() const override { return true; }

  // The first file shows whether the others will need room.
  void prepare() override {
    NativeTarget::prepare();
    if (rows_.empty()) return;
    if (share(0)) {
      job_.notes.emplace_back(
          job_.storage.profile(job_.destination).is_remote
              ? "no stored byte changed, so the store copies the data files itself"
              : "no stored byte changed, so the data files are shared with the source, by reflinks "
                "or hard links");
      return;
    }
    std::int64_t bytes = 0;
    for (const native::DataFile& row : rows_) bytes += row.length;
    check_room(job_.storage, job_.destination, bytes);
  }

  Written write(std::size_t file, const Staging& staging, Monitor& monitor) override {
    const native::DataFile& row = rows_[file];
    const bool is_shared = (file == 0 && job_.storage.status(path_of(row))) || share(file);
    if (!is_shared) {
      const auto copy = job_.create(path_of(row), row.length, staging);
      append_file(*copy, *open_source(file), staging.memory.first(staging.batch_bytes),
                  [&](std::int64_t /*bytes*/) { monitor.advance(); });
      copy->finish();
    }
    return {file, path_of(row), row.length, encode_summary(row)};
  }

 private:
  std::unique_ptr<ReadableFile> open_source(std::size_t file) const {
    return open_member(job_.storage, job_.source.data_files[file], rows_[file].length);
  }

  bool share(std::size_t file) const {
    open_source(file);
    return job_.storage.share(job_.source.data_files[file], path_of(rows_[file]));
  }

  std::vector<native::DataFile> rows_;
};

}  // namespace

std::unique_ptr<Target> shardkeep_target(const ConvertJob& job) {
  if (job.source.format == Format::kShardkeep && job.edited.same_bytes && !job.options.ranks &&
      !job.options.compress) {
    return std::make_unique<SharedFiles>(job);
  }
  return std::make_unique<NewFiles>(job);
}

}  // namespace shardkeep
