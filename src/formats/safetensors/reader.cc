#include "formats/safetensors/reader.h"

#include "formats/array_reader.h"
#include "formats/damage.h"
#include "formats/hub/folder.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/rank_note.h"
#include "tensor/key_codec.h"
#include "tensor/packing.h"

namespace shardkeep::safetensors {
namespace {

class TensorReader final : public ArrayReader {
 public:
  using ArrayReader::ArrayReader;

 private:
  StoredArray locate_tensor(const Fetch& fetch, SharedFile file) override {
    return {std::move(file), fetch.dtype, fetch.piece.box.extent,
            static_cast<std::int64_t>(fetch.piece.ordinal)};
  }
};

Entries entries_of(const Header& header, std::uint64_t file) {
  Entries entries;
  for (const Tensor& tensor : header.tensors) {
    Entry entry = {tensor.name, EntryKind::kTensor, tensor.dtype, tensor.shape, {}, {}};
    check_limit("bytes in a key", std::ssize(KeyCodec::encode(entry.key)), kMaxKeyBytes);
    if (volume(tensor.shape) > 0) {
      entry.runs = {{{Box::whole(tensor.shape), file, static_cast<std::uint64_t>(tensor.offset)}}};
    }
    entries.emplace(tensor.name, std::move(entry));
  }
  return entries;
}

/// Puts together the files of an export by rank.
class RankJoiner {
 public:
  explicit RankJoiner(const hub::Members& members) : members_(members) {}

  void add(const std::string& name, const Header& header, Entries found, Entries& all) {
    const auto text = header.metadata.find(std::string(kRankNoteName));
    if (text == header.metadata.end()) {
      fail(ErrorCode::kUnsupported,
           "it holds one rank's parts of a model, and does not say where they belong");
    }
    const RankNote note = decode_rank_note(text->second);
    if (id_.value_or(note.id) != note.id || name != hub::rank_file_name(note.rank)) {
      fail(ErrorCode::kCorrupt, "it is not from the same export as the files beside it");
    }
    id_ = note.id;
    if (note.ranks != std::ssize(members_.files)) {
      fail(ErrorCode::kCorrupt, "it is one of {} files, and its folder has {}", note.ranks,
           members_.files.size());
    }
    for (auto& [key, entry] : found) {
      const auto part = note.parts.find(key.to_string());
      if (part == note.parts.end()) {
        all.emplace(key, std::move(entry));
      } else {
        about([&] { return quote(entry.key); }, [&] { add_part(entry, part->second, all); });
      }
    }
  }

 private:
  static void add_part(Entry& entry, const RankNote::Part& part, Entries& all) {
    entry.shape = part.global_shape;
    check_tensor(entry.dtype, entry.shape);
    Entry& whole = all.emplace(entry.key, entry.without_runs()).first->second;
    if (whole.dtype != entry.dtype || whole.shape != entry.shape) {
      fail(ErrorCode::kCorrupt, "another file has it as {}",
           describe(whole.kind, whole.dtype, whole.shape));
    }
    for (Run& run : entry.runs) {
      run.first.box.offset = part.offset;
      check_box(entry.dtype, entry.shape, run.first.box);
      whole.runs.push_back(run);
    }
  }

  const hub::Members& members_;
  std::optional<std::string> id_;
};

}  // namespace

Checkpoint open(Storage& storage, const Path& path) {
  const hub::Members members = hub::find_members(storage, path, hub::kSafetensors);
  Checkpoint checkpoint = {.format = Format::kSafetensors};
  auto reader = std::make_unique<TensorReader>(storage);
  RankJoiner joiner(members);
  TextMap metadata;
  for (const std::string& name : members.files) {
    const Path file_path = members.path_of(name);
    const std::uint64_t id = reader->files.add(file_path);
    const SharedFile file = reader->files.open(id);
    Header header = parsing(file_path, [&] { return read_header(*file); });
    if (header.metadata.contains("DCP_SHARDING_INFO")) {
      fail(ErrorCode::kUnsupported,
           "{} holds only one rank's parts of its tensors: PyTorch DCP wrote it, and must "
           "consolidate it first",
           quote(file_path));
    }
    Entries found = parsing(file_path, [&] { return entries_of(header, id); });
    if (members.by_rank) {
      parsing(file_path, [&] { joiner.add(name, header, std::move(found), checkpoint.entries); });
    } else {
      members.adopt(name, std::move(found), checkpoint.entries);
      const auto note = header.metadata.find(std::string(kRankNoteName));
      if (note != header.metadata.end() &&
          parsing(file_path, [&] { return decode_rank_note(note->second).cuts_tensors(); })) {
        checkpoint.only_one_ranks =
            fmt::format("{} holds one rank's parts of a model; give its folder for the whole",
                        quote(file_path));
      }
    }
    metadata.merge(header.metadata);
  }
  members.check_complete(checkpoint.entries);
  if (members.by_rank) {
    checkpoint.ranks = static_cast<int>(members.files.size());
    parsing(path, [&] { check_tiling(checkpoint.entries); });
  }
  metadata.erase(std::string(kRankNoteName));
  if (!metadata.empty() && metadata != TextMap{{"format", "pt"}}) {
    checkpoint.entries[kMetadataName] = reader->add_value(
        kMetadataName, [metadata] { return Value(Value::Map(metadata.begin(), metadata.end())); });
  }
  checkpoint.data_files = reader->files.paths();
  reader->files.close_all();
  checkpoint.reader = std::move(reader);
  return checkpoint;
}

}  // namespace shardkeep::safetensors
