#include "formats/checkpoint.h"

#include "formats/damage.h"
#include "formats/dcp/reader.h"
#include "formats/deepspeed/reader.h"
#include "formats/megatron/reader.h"
#include "formats/native/catalog.h"
#include "formats/native/data_reader.h"
#include "formats/pytorch/torch_save.h"
#include "formats/rank_files.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/reader.h"
#include "formats/verl/reader.h"
#include "plan/reserved_keys.h"
#include "tensor/tiling.h"

namespace shardkeep {
namespace {

Checkpoint open_native(Storage& storage, const Path& folder, const native::Manifest& manifest,
                       std::int64_t cache_bytes) {
  native::Index index = native::read_bucket(storage, folder, manifest, Owners(1, 0), 0);
  Checkpoint checkpoint = {.ranks = manifest.ranks, .has_checksums = true};
  native::FileTable files;
  parsing(folder, [&] {
    checkpoint.entries = join_records(std::move(index.records));
    files = native::table_of(std::move(index.files));
  });
  for (const auto& [id, file] : files) {
    checkpoint.data_files.push_back(folder / file.name_in(manifest.save_id));
    checkpoint.file_table.push_back(file);
  }
  checkpoint.index_memory = native::cache_memory(files, cache_bytes);
  checkpoint.reader =
      native::open_data(storage, folder, manifest.save_id, std::move(files), cache_bytes);
  return checkpoint;
}

/// Whoever gives a folder means the whole checkpoint, so one rank's file in it is refused.
Checkpoint check_for_rank_file(Storage& storage, const Path& path, Checkpoint checkpoint) {
  if (checkpoint.data_files.size() != 1) return checkpoint;
  const Path& file = checkpoint.data_files[0];
  std::string& sentence = checkpoint.only_one_ranks;
  if (sentence.empty()) {
    const auto other = find_other_ranks_file(storage, file);
    if (!other) return checkpoint;
    sentence = fmt::format(
        "{} holds only one rank's part of a checkpoint, going by its name and by {}; give the "
        "folder of the whole step or, if it is whole, link it under another name",
        quote(file), quote(*other));
  }
  if (storage.status(path).value_or(FileStatus()).is_folder)
    fail(ErrorCode::kUnsupported, "{}", sentence);
  checkpoint.notes.push_back(sentence);
  return checkpoint;
}

}  // namespace

Checkpoint open_checkpoint(Storage& storage, const Path& path, std::int64_t cache_bytes) {
  if (const auto manifest = native::guess_manifest(storage, path))
    return open_native(storage, path, *manifest, cache_bytes);
  switch (detect_format(storage, path)) {
    case Format::kSafetensors:
      return check_for_rank_file(storage, path, safetensors::open(storage, path));
    case Format::kDcp:
      return dcp::open(storage, path);
    case Format::kTorchSave:
      return check_for_rank_file(storage, path, pytorch::open(storage, path));
    case Format::kDeepSpeed:
      return deepspeed::open(storage, path);
    case Format::kMegatronTorch:
      return megatron::open(storage, path);
    case Format::kVerl:
      return verl::open(storage, path);
    case Format::kShardkeep:
      break;
  }
  return open_native(storage, path, native::read_manifest(storage, path), cache_bytes);
}

bool is_bookkeeping(const Entry& entry) {
  return entry.kind == EntryKind::kValue && is_note(entry.key);
}

void tie_twins(Entries& entries) {
  std::map<std::pair<std::uint64_t, std::uint64_t>, const Entry*> by_first_piece;
  for (auto& [key, entry] : entries) {
    if (entry.kind != EntryKind::kTensor || entry.runs.empty()) continue;
    const Piece& first = entry.runs[0].first;
    const Entry& twin =
        *by_first_piece.emplace(std::pair(first.file, first.ordinal), &entry).first->second;
    if (&twin != &entry && twin.dtype == entry.dtype && twin.shape == entry.shape &&
        pieces_of(twin.runs) == pieces_of(entry.runs)) {
      entry.tied_to = twin.key;
    }
  }
}

void check_tiling(const Entries& entries, const std::vector<Path>& files) {
  for (const auto& [key, entry] : entries) {
    if (entry.kind != EntryKind::kTensor || volume(entry.shape) == 0) continue;
    const std::vector<Box> boxes = hulls_of(entry.runs);
    if (const auto fault = find_tiling_fault(Box::whole(entry.shape), pointers_to(boxes))) {
      std::string holders;
      for (const std::size_t run : fault->holders) {
        const std::uint64_t file = entry.runs[run].first.file;
        if (file < files.size())
          holders += (holders.empty() ? ", in " : " and ") + quote(files[file]);
      }
      fail(ErrorCode::kCorrupt, "{} of shape {} has {} {}{}", quote(key), to_string(entry.shape),
           fault->holders.empty() ? "a gap: nothing holds" : "pieces that overlap at",
           to_string(fault->range), holders);
    }
  }
}

}  // namespace shardkeep
