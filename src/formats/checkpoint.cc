#include "formats/checkpoint.h"

#include <algorithm>
#include <array>

#include "formats/damage.h"
#include "formats/native/catalog.h"
#include "formats/native/data_reader.h"
#include "formats/native/filenames.h"
#include "formats/safetensors/folder.h"
#include "formats/safetensors/reader.h"
#include "storage/files.h"
#include "tensor/errors.h"

namespace shardkeep {
namespace {

[[noreturn]] void refuse(const Path& path, std::string_view what) {
  fail(ErrorCode::kUnsupported, "{} is {}, which Shardkeep does not read", quote(path), what);
}

Format detect_file(Storage& storage, const Path& path) {
  if (path.filename() == native::kManifestName || native::save_id_of(path.filename().string())) {
    fail(ErrorCode::kUnsupported, "{} is one file of a Shardkeep checkpoint; give its folder",
         quote(path));
  }
  if (safetensors::is_index_name(path.filename().string())) return Format::kSafetensors;
  const auto file = storage.open(path);
  const Bytes start = read_bytes(*file, 0, std::min<std::int64_t>(file->size(), 16));
  const std::string_view text = text_of(start);
  // A safetensors file starts with a length, which can spell any short magic number by chance.
  const bool has_length = text.size() > 8 && text.substr(4, 4) == std::string_view("\0\0\0\0", 4);
  if (has_length && text.find_first_of("{ \t\r\n", 8) == 8) return Format::kSafetensors;
  constexpr auto kForeign = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"PK\x03\x04", "a zip archive, such as torch.save writes"},
      {"\x80\x02", "a pickle, such as old versions of torch.save wrote"},
      {"GGUF", "a GGUF file"},
      {"\x89HDF", "an HDF5 file"},
      {"\x93NUMPY", "a NumPy file"},
      {"\x1f\x8b", "a gzip archive"},
  });
  for (const auto& [magic, what] : kForeign) {
    if (text.starts_with(magic)) refuse(path, what);
  }
  if (path.extension() == ".safetensors") return Format::kSafetensors;  // Its parser says more.
  fail(ErrorCode::kUnsupported, "{} is not a safetensors file or a checkpoint folder", quote(path));
}

Format detect_folder(Storage& storage, const Path& folder) {
  if (native::has_manifest(storage, folder)) return Format::kShardkeep;
  const std::vector<std::string> names = sorted_names(storage, folder);
  const auto has = [&](const auto& matches) { return std::ranges::any_of(names, matches); };
  const auto has_suffix = [&](std::string_view suffix) {
    return has([&](const std::string& name) { return name.ends_with(suffix); });
  };
  if (has_suffix(".safetensors") || has(safetensors::is_index_name)) return Format::kSafetensors;
  if (has_suffix(".distcp")) refuse(folder, "a PyTorch distributed checkpoint");
  if (has_suffix("_CHECKPOINT_METADATA")) refuse(folder, "an Orbax checkpoint");
  if (has(native::is_receipt)) {
    if (native::has_manifest(storage, folder)) return Format::kShardkeep;  // It has just come.
    fail(ErrorCode::kCorrupt, "{} is missing, though its save was committed",
         quote(folder / native::kManifestName));
  }
  if (has([](const std::string& name) { return native::save_id_of(name).has_value(); })) {
    fail(ErrorCode::kNotFound, "{} has no manifest: its save was never committed", quote(folder));
  }
  if (has_suffix(".bin") || has_suffix(".pt") || has_suffix(".pth")) {
    refuse(folder, "a folder of torch.save files");
  }
  for (const std::string& name : std::vector(names.rbegin(), names.rend())) {
    if (storage.status(folder / name / native::kManifestName)) {
      fail(ErrorCode::kNotFound, "{} is not a checkpoint, but has some in it, such as {}",
           quote(folder), quote(name));
    }
  }
  fail(ErrorCode::kNotFound, "{} holds no checkpoint", quote(folder));
}

/// A tool goes through all the files for each tensor, so it pays to keep many footers.
constexpr std::int64_t kCacheBytes = 4 << 20;

Checkpoint open_native(Storage& storage, const Path& folder) {
  const native::Manifest manifest = native::read_manifest(storage, folder);
  native::Index index = native::read_bucket(storage, folder, manifest, Owners(1, 0), 0);
  Checkpoint checkpoint = {Format::kShardkeep, manifest.ranks, {}, {}, {}};
  native::FileTable files;
  parsing(folder, [&] {
    checkpoint.entries = join_records(std::move(index.records));
    files = native::table_of(std::move(index.files));
  });
  for (const auto& [id, file] : files)
    checkpoint.data_files.push_back(folder / file.name_in(manifest.save_id));
  checkpoint.reader =
      native::open_data(storage, folder, manifest.save_id, std::move(files), kCacheBytes);
  return checkpoint;
}

}  // namespace

Format detect_format(Storage& storage, const Path& path) {
  const auto status = storage.status(path);
  if (!status) fail(ErrorCode::kNotFound, "{} does not exist", quote(path));
  return status->is_folder ? detect_folder(storage, path) : detect_file(storage, path);
}

Checkpoint open_checkpoint(Storage& storage, const Path& path) {
  if (detect_format(storage, path) == Format::kShardkeep) return open_native(storage, path);
  return safetensors::open(storage, path);
}

}  // namespace shardkeep
