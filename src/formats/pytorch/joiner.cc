#include "formats/pytorch/joiner.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "codec/value_codec.h"
#include "formats/damage.h"
#include "formats/pytorch/to_value.h"
#include "formats/rank_files.h"
#include "tensor/key_codec.h"
#include "tensor/packing.h"

namespace shardkeep::pytorch {
namespace {

/// Of a replica. Comparing all of it would read a model once for each of its data-parallel ranks.
constexpr std::int64_t kComparedBytes = 64 << 10;

/// What the reader keeps for each piece.
constexpr std::int64_t kBytesPerRecord = 160;

/// `tensor` with axes of length 1 in front, up to `axes`.
TensorRecord with_axes(TensorRecord tensor, std::size_t axes) {
  const std::size_t more = axes - std::min(axes, tensor.shape.size());
  tensor.shape.insert(tensor.shape.begin(), more, 1);
  if (!tensor.strides.empty()) tensor.strides.insert(tensor.strides.begin(), more, 0);
  return tensor;
}

}  // namespace

void FlatParts::append(Part part) {
  const TensorRecord& tensor = part.tensor;
  if (tensor.shape.size() != 1 || !tensor.strides.empty() || group_size(tensor.dtype) > 1 ||
      (!parts_.empty() && tensor.dtype != parts_[0].tensor.dtype)) {
    fail(ErrorCode::kCorrupt, "it has {} {} where a flat partition belongs",
         to_string(tensor.dtype), to_string(tensor.shape));
  }
  ends_.push_back(size() + tensor.shape[0]);
  check_shape({size()});
  parts_.push_back(std::move(part));
}

std::size_t FlatParts::part_at(std::int64_t element) const {
  return std::ranges::upper_bound(ends_, element) - ends_.begin();
}

std::vector<Part> FlatParts::slice(std::int64_t begin, std::int64_t count) const {
  std::vector<Part> found;
  for (const std::int64_t end = begin + count; begin < end;) {
    const std::size_t at = part_at(begin);
    const Part& part = parts_.at(at);
    const Box box = {{begin - (ends_[at] - part.tensor.shape[0])},
                     {std::min(end, ends_[at]) - begin}};
    found.push_back({part.file, narrow(part.tensor, box)});
    begin += box.extent[0];
  }
  return found;
}

class Joiner::ReplicaReader final : public SavedReader {
 public:
  using SavedReader::SavedReader;

  struct Replicas {
    std::vector<Part> others;
    std::atomic<bool> are_alike = false;
  };

  std::map<std::uint64_t, Replicas> replicas;  ///< By the ordinal of the piece that is read.
  std::int64_t records = 0;

 private:
  StoredArray locate_tensor(const Fetch& fetch, SharedFile file) override {
    const auto found = replicas.find(fetch.piece.ordinal);
    if (found != replicas.end() && !found->second.are_alike) {
      for (const Part& other : found->second.others) compare(fetch.piece, other);
      found->second.are_alike = true;
    }
    return SavedReader::locate_tensor(fetch, std::move(file));
  }

  void compare(const Piece& piece, const Part& other) const {
    const TensorRecord& own = record_of(piece);
    const Box start = slabs(own.dtype, Box::whole(own.shape), kComparedBytes).cell(0);
    if (have_same_elements(archive(piece.file).locate_unchecked(narrow(own, start)),
                           archive(other.file).locate_unchecked(narrow(other.tensor, start)))) {
      return;
    }
    fail(ErrorCode::kMismatch,
         "{} and {} should have the same copy of it, but differ; they may be from different saves",
         quote(files.path(piece.file)), quote(files.path(other.file)));
  }
};

Joiner::Joiner(Storage& storage, Path folder, Format format)
    : folder_(std::move(folder)),
      reader_(std::make_unique<ReplicaReader>(storage)),
      checkpoint_{.format = format, .has_checksums = true} {}

Joiner::~Joiner() = default;

void Joiner::read(const Path& name, Keep keep, const std::function<void(const File&)>& use) {
  const std::uint64_t id = reader_->open_file(folder_ / name);
  Archive& archive = reader_->archive(id);
  ordinals_.clear();
  parsing(folder_ / name, [&] { use(File(*this, id)); });
  if (keep == Keep::kTensors) archive.drop_pickle();
  checkpoint_.has_checksums = checkpoint_.has_checksums && archive.has_checksums();
  checkpoint_.index_memory += archive.memory();
}

Entry& Joiner::declare(const Key& key, DType dtype, const Dims& shape, std::uint64_t file) {
  check_limit("bytes in a key", std::ssize(KeyCodec::encode(key)), kMaxKeyBytes);
  check_tensor(dtype, shape);
  const Entry wanted = {key, EntryKind::kTensor, dtype, shape, {}, {}};
  Entry& entry = checkpoint_.entries.emplace(key, wanted).first->second;
  const std::uint64_t declarer = declarers_.emplace(key, file).first->second;
  if (entry.kind != wanted.kind || entry.dtype != dtype || entry.shape != shape) {
    refuse_mixture(declarer, file,
                   fmt::format("{} is {} in one and {} in the other", quote(key),
                               describe(entry.kind, entry.dtype, entry.shape),
                               describe(wanted.kind, dtype, shape)));
  }
  return entry;
}

void Joiner::place(const Key& key, const Dims& shape, const Dims& offset, const Part& part) {
  if (checkpoint_.unreadable.contains(key)) return;
  Entry& entry = declare(key, part.tensor.dtype, shape, part.file);
  const Part shaped = {part.file, with_axes(part.tensor, shape.size())};
  const Box box = {offset, shaped.tensor.shape};
  if (box.empty()) return;
  about([&] { return quote(key); }, [&] { check_box(entry.dtype, shape, box); });
  ++reader_->records;
  const auto [run, is_new] = runs_by_box_[key].emplace(box, entry.runs.size());
  if (!is_new) {
    reader_->replicas[entry.runs[run->second].first.ordinal].others.push_back(shaped);
    return;
  }
  const auto [ordinal, is_first_name] = ordinals_.try_emplace(shaped);
  if (is_first_name) ordinal->second = reader_->add_piece(part.file, shaped.tensor, box).ordinal;
  entry.runs.push_back({{box, part.file, ordinal->second}});
}

void Joiner::place_whole(const Key& key, const Part& part) {
  place(key, part.tensor.shape, Dims(part.tensor.shape.size(), 0), part);
}

void Joiner::place_flat(const Key& key, const Dims& shape, const std::vector<Part>& parts) {
  if (parts.empty()) declare(key, DType::kF32, shape, 0);
  std::int64_t begin = 0;
  for (const Part& part : parts) {
    Entry& entry = declare(key, part.tensor.dtype, shape, part.file);
    TensorRecord rest = part.tensor;
    const std::int64_t end = begin + volume(rest.shape);
    for (const Box& box : cut_flat_range(Box::whole(shape), begin, end)) {
      rest.shape = box.extent;
      entry.runs.push_back({reader_->add_piece(part.file, rest, box)});
      rest.offset += byte_size(rest.dtype, box.extent);
      check_limit("pieces", ++reader_->records, kMaxPieces);
    }
    begin = end;
  }
}

void Joiner::tie(const Key& key, const Key& twin) {
  Entry entry = checkpoint_.entries.at(twin);
  entry.key = key;
  checkpoint_.entries[key] = std::move(entry);
}

void Joiner::set(const Key& key, Value value) {
  checkpoint_.entries[key] = reader_->add_value(key, [value = std::move(value)] { return value; });
}

void Joiner::set_unreadable(const Key& key, const std::string& reason) {
  if (checkpoint_.unreadable.emplace(key, reason).second)
    checkpoint_.entries[key] = reader_->add_unreadable(key, reason);
}

void Joiner::forget(const Key& top) {
  const auto is_below = [&](const auto& keyed) {
    return KeyCodec::encode(keyed.first).starts_with(KeyCodec::encode(top));
  };
  std::erase_if(checkpoint_.entries, is_below);
  std::erase_if(checkpoint_.unreadable, is_below);
  std::erase_if(runs_by_box_, is_below);
}

Bytes Joiner::sample(const Part& part) const {
  return parsing(reader_->files.path(part.file), [&] {
    const StoredArray array = reader_->archive(part.file).locate_unchecked(part.tensor);
    Bytes bytes(byte_size(array.dtype, array.shape));
    array.read(Box::whole(array.shape), bytes);
    return bytes;
  });
}

void Joiner::agree_on(std::uint64_t file, const std::string& what, const Value& value) {
  const Bytes bytes = encode_value(value);
  const auto& [first_file, first] = agreed_.try_emplace(what, file, bytes).first->second;
  if (first != bytes) refuse_mixture(first_file, file, "they differ in " + what);
}

void Joiner::refuse_mixture(std::uint64_t first, std::uint64_t second,
                            std::string_view difference) const {
  shardkeep::refuse_mixture(reader_->files.path(first), reader_->files.path(second), difference);
}

Checkpoint Joiner::finish(int ranks) && {
  const std::vector<Path> paths = reader_->files.paths();
  parsing(folder_, [&] { check_tiling(checkpoint_.entries, paths); });
  const std::set distinct(paths.begin(), paths.end());  // A file may have been read twice.
  checkpoint_.data_files.assign(distinct.begin(), distinct.end());
  tie_twins(checkpoint_.entries);
  checkpoint_.ranks = ranks;
  checkpoint_.index_memory += reader_->records * kBytesPerRecord;
  reader_->files.close_all();
  checkpoint_.reader = std::move(reader_);
  return std::move(checkpoint_);
}

Joiner::File::File(Joiner& joiner, std::uint64_t file)
    : id(file), joiner_(joiner), archive_(joiner.reader_->archive(file)) {}

Part Joiner::File::part(const Object& tensor) const {
  return {id, archive_.outliving_pickle(read_tensor(tensor))};
}

Value Joiner::File::value(const Object& object) const { return to_value(archive_, object); }

void Joiner::File::add(const Key& top, const Object& object) const {
  joiner_.reader_->add_leaves(id, top, object, joiner_.checkpoint_);
}

void Joiner::File::agree_on(const std::string& what, const Object& object) const {
  joiner_.agree_on(id, what, value(object));
}

}  // namespace shardkeep::pytorch
