#include <algorithm>
#include <set>

#include "convert/target.h"
#include "formats/dcp/leaves.h"
#include "formats/dcp/publish.h"
#include "formats/dcp/writer.h"
#include "formats/torch_dtypes.h"
#include "tensor/tagged.h"

namespace shardkeep {
namespace {

class DcpTarget final : public Target {
 public:
  explicit DcpTarget(const ConvertJob& job)
      : job_(job),
        publisher_(job.storage, job.destination, job.ranks(), job.options.overwrite, job.id),
        entries_(shard(job.source.entries, job.ranks(), job.options.rules, job.notes,
                       job.options.parallelism, job.family)) {
    for (const Entry& entry : entries_) {
      if (!is_bookkeeping(entry)) about([&] { return quote(entry.key); }, [&] { add(entry); });
    }
    for (const auto& [key, value] : job.edited.added) add_small(key, value);
    std::erase_if(entries_, [](const Entry& entry) { return entry.kind != EntryKind::kTensor; });
    by_rank_ = pieces_by_rank(entries_, job.ranks());
    if (!per_rank_.empty()) {
      job.notes.push_back(
          fmt::format("DCP has no per-rank values, so each is a list by rank: {}, such as {}",
                      per_rank_.size(), quote(per_rank_[0])));
    }
    if (!foreign_names_.empty()) {
      job.notes.push_back(
          fmt::format("pickled objects are carried over, and PyTorch will run what they name when "
                      "it loads them: {}, such as {}",
                      foreign_names_.size(), quote(*foreign_names_.begin())));
    }
  }

  std::vector<OutputFile> files() const override {
    std::vector<OutputFile> files;
    files.reserve(by_rank_.size());
    for (std::size_t rank = 0; rank < by_rank_.size(); ++rank) {
      files.push_back({publisher_.data_name(rank), tensor_bytes(by_rank_[rank])});
    }
    return files;
  }

  void check() override { publisher_.check(); }
  void prepare() override { publisher_.prepare(); }

  Written write(std::size_t rank, const Staging& staging, Monitor& monitor) override {
    const Path path = job_.destination / publisher_.data_name(rank);
    dcp::Writer writer(job_.create(path, tensor_bytes(by_rank_[rank]), staging));
    for (std::size_t i = 0; rank == 0 && i < small_.size(); ++i) writer.add_small(small_[i].item);
    CheckpointSource boxes(*job_.source.reader, job_.indexes);
    for (const auto& [entry, piece] : by_rank_[rank]) {
      job_.add_tensor(boxes, entry->key);
      writer.add_tensor(entry->dtype, piece->box);
    }
    run_pipeline(writer, boxes, writer, staging, monitor);
    const std::vector<dcp::Span> spans = writer.finish();
    return {rank, path, spans.empty() ? 0 : spans.back().offset + spans.back().length,
            encode_summary(spans)};
  }

  void stage(const std::vector<Written>& written) override {
    for (const Written& file : written) {
      const auto spans = decode_summary<std::vector<dcp::Span>>(file);
      auto span = spans.begin();
      const auto place = [&](dcp::Record& record, const Box& box) {
        record.items.push_back({box, publisher_.data_name(file.file), span->offset, span->length});
        ++span;
      };
      for (std::size_t i = 0; file.file == 0 && i < small_.size(); ++i) {
        place(*small_[i].record, Box::whole(small_[i].record->shape));
      }
      for (const auto& [entry, piece] : by_rank_[file.file])
        place(metadata_.at(entry->key.to_string()), piece->box);
    }
    for (const Entry& entry : entries_) {
      if (!entry.tied_to || volume(entry.shape) == 0) continue;
      metadata_.at(entry.key.to_string()).items = metadata_.at(entry.tied_to->to_string()).items;
    }
    publisher_.stage(metadata_);
  }

  void publish(const FileChanges& companions) override {
    add_all(job_.notes, publisher_.publish(companions));
  }
  bool may_have_published() const override { return publisher_.may_have_published(); }
  void abandon() override { publisher_.abandon(); }

 private:
  /// An item that is not streamed. These open the file of rank 0.
  struct Small {
    dcp::Record* record;
    dcp::SmallItem item;
  };

  void add(const Entry& entry) {
    if (entry.kind == EntryKind::kTensor && volume(entry.shape) > 0) {
      // PyTorch must have such a tensor.
      pytorch::names_of(entry.dtype);
      pytorch::to_torch_counts(entry.dtype, entry.shape);
      add_record({entry.key, true, entry.dtype, entry.shape});
    } else if (entry.kind == EntryKind::kTensor) {
      add_small(entry.key, tagged_array("tensor", {entry.dtype, entry.shape, {}}));
    } else {
      if (entry.kind == EntryKind::kPerRankValue) per_rank_.push_back(entry.key);
      const Value value = read_value(*job_.source.reader, job_.source.entries.at(entry.key));
      if (job_.source.format == Format::kDcp) return add_small(entry.key, value);
      for (const auto& [key, leaf] : dcp::leaves_of(entry.key, value)) add_small(key, leaf);
    }
  }

  void add_small(const Key& key, const Value& value) {
    dcp::Record record = {key};
    if (const auto tag = as_tagged(value); tag && tag->name == "tensor") {
      const InlineArray array = array_in(*tag);
      record = {key, true, array.dtype, array.shape};
    }
    small_.push_back({&add_record(std::move(record)), dcp::encode_item(value)});
    const std::vector<std::string>& names = small_.back().item.foreign_names;
    foreign_names_.insert(names.begin(), names.end());
  }

  dcp::Record& add_record(dcp::Record record) {
    const auto [place, is_new] = metadata_.emplace(record.key.to_string(), record);
    if (!is_new) refuse_joined_name(place->first);
    return place->second;
  }

  const ConvertJob& job_;
  dcp::Publisher publisher_;
  std::vector<Entry> entries_;
  std::vector<std::vector<PieceOf>> by_rank_;
  std::vector<Small> small_;
  dcp::Metadata metadata_;  ///< It has no items until `stage`.
  std::vector<Key> per_rank_;
  std::set<std::string> foreign_names_;
};

}  // namespace

std::unique_ptr<Target> dcp_target(const ConvertJob& job) {
  return std::make_unique<DcpTarget>(job);
}

}  // namespace shardkeep
