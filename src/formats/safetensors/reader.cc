#include "formats/safetensors/reader.h"

#include <algorithm>

#include "formats/array_reader.h"
#include "formats/damage.h"
#include "formats/hub/folder.h"
#include "formats/safetensors/dcp_shards.h"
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

bool has_only_parts(const std::string& name, const Header& header,
                    const std::optional<std::map<std::string, Dims>>& dcp_offsets) {
  const auto note = header.metadata.find(std::string(kRankNoteName));
  if (note != header.metadata.end()) return decode_rank_note(note->second).cuts_tensors();
  return dcp_offsets &&
         (hub::is_dcp_shard_name(name) || std::ranges::any_of(*dcp_offsets, [](const auto& named) {
            return named.second != Dims(named.second.size(), 0);
          }));
}

void check_dcps(Storage& storage, const hub::Members& members, Checkpoint& checkpoint) {
  const Path index = members.path_of(std::string(hub::kSafetensors.index));
  if (members.by_rank) {
    checkpoint.notes.push_back(fmt::format(
        "DCP does not record how many ranks saved, so make sure that it was {}", checkpoint.ranks));
  } else if (!members.index.empty()) {
    check_not_overwritten(storage, members.index, checkpoint.entries);
  } else if (checkpoint.only_one_ranks.empty() && storage.status(index)) {
    open(storage, index);  // Only the whole can show that.
  }
}

}  // namespace

Checkpoint open(Storage& storage, const Path& path) {
  const hub::Members members = hub::find_members(storage, path, hub::kSafetensors);
  Checkpoint checkpoint = {.format = Format::kSafetensors};
  auto reader = std::make_unique<TensorReader>(storage);
  RankJoiner joiner(members);
  TextMap metadata;
  bool is_dcps = false;
  for (const std::string& name : members.files) {
    const Path file_path = members.path_of(name);
    const std::uint64_t id = reader->files.add(file_path);
    const SharedFile file = reader->files.open(id);
    Header header = parsing(file_path, [&] { return read_header(*file); });
    const auto dcp_offsets = parsing(file_path, [&] { return take_dcp_offsets(header); });
    is_dcps = is_dcps || dcp_offsets;
    Entries found = parsing(file_path, [&] { return entries_of(header, id); });
    if (members.by_rank && dcp_offsets) {
      parsing(file_path,
              [&] { add_dcp_shards(*dcp_offsets, std::move(found), checkpoint.entries); });
    } else if (members.by_rank) {
      parsing(file_path, [&] { joiner.add(name, header, std::move(found), checkpoint.entries); });
    } else {
      members.adopt(name, std::move(found), checkpoint.entries);
      if (parsing(file_path, [&] { return has_only_parts(name, header, dcp_offsets); })) {
        checkpoint.only_one_ranks =
            fmt::format("{} holds one rank's parts of a model; give its folder for the whole",
                        quote(file_path));
      }
    }
    metadata.merge(header.metadata);
  }
  members.check_complete(checkpoint.entries);
  if (members.by_rank) {
    checkpoint.ranks = is_dcps ? count_dcp_ranks(members) : static_cast<int>(members.files.size());
    parsing(path, [&] { check_tiling(checkpoint.entries, reader->files.paths()); });
  }
  if (is_dcps) check_dcps(storage, members, checkpoint);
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
