#include "formats/detect.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "formats/damage.h"
#include "formats/dcp/metadata.h"
#include "formats/deepspeed/files.h"
#include "formats/hub/folder.h"
#include "formats/megatron/rank_folders.h"
#include "formats/native/filenames.h"
#include "formats/native/manifest.h"
#include "formats/pytorch/archive.h"
#include "formats/replacement.h"
#include "formats/verl/reader.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

using Sign = std::pair<const char*, std::string_view>;

/// How the files of other formats start.
constexpr auto kForeignFiles = std::to_array<Sign>({
    {"\x80", "a pickle that torch.save did not write"},
    {"GGUF", "a GGUF file"},
    {"\x89HDF", "an HDF5 file"},
    {"\x93NUMPY", "a NumPy file"},
    {"\x1f\x8b", "a gzip archive"},
    {"\x28\xb5\x2f\xfd", "a zstd archive"},
});

/// A name in a folder that gives its format away, even though torch.save wrote its files.
constexpr auto kSplitByRank = std::to_array<Sign>({
    {"consolidated.01.pth", "a model in Meta's format, with a file for each rank"},
});

constexpr auto kForeignFolders = std::to_array<Sign>({
    {"_CHECKPOINT_METADATA", "an Orbax checkpoint"},
    {"saved_model.pb", "a TensorFlow model"},
    {"*.data-[0-9]*-of-[0-9]*", "a TensorFlow checkpoint"},
    {"*.gguf", "a folder with a GGUF model"},
    {"*.h5", "a folder with an HDF5 model"},
    {"*.msgpack", "a folder with a Flax model"},
    {"*.onnx", "a folder with an ONNX model"},
    {"metadata.json", "a Megatron checkpoint that is unfinished or in the zarr format"},
});

[[noreturn]] void refuse(const Path& path, std::string_view what) {
  fail(ErrorCode::kUnsupported, "{} is {}, which Shardkeep does not read", quote(path), what);
}

void refuse_by_names(const Path& folder, const std::vector<std::string>& names,
                     std::span<const Sign> signs) {
  for (const auto& [pattern, what] : signs) {
    for (const std::string& name : names) {
      if (::fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0) refuse(folder, what);
    }
  }
}

/// Only such folders are worth listing. Others may hold a data set.
bool may_be_step(const std::string& name) {
  return ::fnmatch("@(*[0-9]|release|checkpoint|actor|critic)", name.c_str(), FNM_EXTMATCH) == 0;
}

bool is_one_ranks(const std::string& name) {
  return deepspeed::is_file_name(name) || megatron::is_rank_folder_name(name) ||
         verl::is_model_file_name(name) || name == verl::kActorName;
}

Format detect_file(Storage& storage, const Path& path) {
  const std::string name = path.filename();
  const bool is_native = name == native::kManifestName || native::save_id_of(name);
  if (is_native || dcp::is_metadata_name(name) || name.ends_with(dcp::kDataSuffix)) {
    fail(ErrorCode::kUnsupported, "{} is one file of a {} checkpoint; give its folder", quote(path),
         is_native ? "Shardkeep" : "DCP");
  }
  if (hub::kSafetensors.is_index(name)) return Format::kSafetensors;
  if (hub::kTorchSave.is_index(name)) return Format::kTorchSave;
  const Bytes start = read_start(*storage.open(path));
  const std::string_view text = text_of(start);
  // A safetensors file starts with a length, which can spell any short magic number by chance.
  if (starts_as_safetensors(text)) return Format::kSafetensors;
  if (pytorch::starts_as_archive(text)) return Format::kTorchSave;
  parsing(path, [&] { refuse_lfs_pointer(start); });
  for (const auto& [magic, what] : kForeignFiles) {
    if (text.starts_with(magic)) refuse(path, what);
  }
  if (name.ends_with(".safetensors")) return Format::kSafetensors;  // Its parser says more.
  if (name.ends_with(".onnx")) refuse(path, "an ONNX model");
  if (name.ends_with(".msgpack")) refuse(path, "a Flax model");
  if (text.empty()) fail(ErrorCode::kCorrupt, "{} is empty", quote(path));
  fail(ErrorCode::kUnsupported,
       "{} is not a safetensors file, a torch.save file or a checkpoint folder", quote(path));
}

Format detect_folder(Storage& storage, const Path& folder) {
  if (native::has_manifest(storage, folder)) return Format::kShardkeep;
  refuse_unfinished_replacement(storage, folder);
  const std::vector<std::string> names = sorted_names(storage, folder);
  const auto has = [&](const auto& matches) { return std::ranges::any_of(names, matches); };
  const auto has_model = [&](const hub::Naming& naming) {
    return has(
        [&](const std::string& name) { return naming.is_weights(name) || naming.is_index(name); });
  };
  const bool has_items =
      has([](const std::string& name) { return name.ends_with(dcp::kDataSuffix); });
  if (has_items && has(dcp::is_metadata_name)) return Format::kDcp;
  const auto has_usual = [&](const hub::Naming& naming) {
    return has(
        [&](const std::string& name) { return name == naming.single || name == naming.index; });
  };
  if (has_usual(hub::kTorchSave) && !has_usual(hub::kSafetensors)) return Format::kTorchSave;
  if (has_model(hub::kSafetensors)) return Format::kSafetensors;
  if (has(dcp::is_metadata_name)) return Format::kDcp;
  if (has(native::is_commit_marker)) {
    if (native::has_manifest(storage, folder)) return Format::kShardkeep;  // It has just come.
    fail(ErrorCode::kCorrupt, "{} is missing, though its save was committed",
         quote(folder / native::kManifestName));
  }
  if (has([](const std::string& name) { return native::save_id_of(name).has_value(); })) {
    fail(ErrorCode::kNotFound, "{} has no manifest: its save was never committed", quote(folder));
  }
  if (has_items) {
    fail(ErrorCode::kNotFound,
         "{} has no {}: its save never finished, or a copy left out that hidden file",
         quote(folder), dcp::kMetadataName);
  }
  if (has(deepspeed::is_file_name)) return Format::kDeepSpeed;
  if (!storage.status(folder / hub::kTorchSave.adapter) && deepspeed::tracked_step(storage, folder))
    return Format::kDeepSpeed;
  if (has(megatron::is_rank_folder_name)) return Format::kMegatronTorch;
  if (has(verl::is_model_file_name)) return Format::kVerl;
  refuse_by_names(folder, names, kSplitByRank);
  // A file beside checkpoints is some part of a trainer's state, or its data.
  const auto inner = find_inner_checkpoint(storage, folder);
  if (has_model(hub::kTorchSave) && (!inner || storage.status(folder / hub::kTorchSave.adapter)))
    return Format::kTorchSave;
  refuse_by_names(folder, names, kForeignFolders);
  if (inner) {
    fail(ErrorCode::kNotFound, "{} is not a checkpoint, but has some in it, such as {}",
         quote(folder), quote(*inner));
  }
  fail(ErrorCode::kNotFound, "{} holds no checkpoint", quote(folder));
}

}  // namespace

std::string_view to_string(Format format) {
  constexpr std::array kNames = {"shardkeep", "safetensors",    "dcp", "torch.save",
                                 "deepspeed", "megatron-torch", "verl"};
  return kNames.at(static_cast<std::size_t>(format));
}

bool starts_as_safetensors(std::string_view start) {
  const bool has_length = start.size() > 8 && start.substr(4, 4) == std::string_view("\0\0\0\0", 4);
  return has_length && start.find_first_of("{ \t\r\n", 8) == 8;
}

std::optional<std::string> find_inner_checkpoint(Storage& storage, const Path& folder) {
  std::vector<std::string> names = sorted_names(storage, folder);
  std::ranges::reverse(names);
  for (const std::string& name : names) {
    for (const std::string_view sign : {native::kManifestName, dcp::kMetadataName,
                                        hub::kSafetensors.single, hub::kSafetensors.index}) {
      if (storage.status(folder / name / sign)) return name;
    }
    if (deepspeed::tracked_step(storage, folder / name)) return name;
    if (may_be_step(name) && storage.status(folder / name).value_or(FileStatus()).is_folder &&
        has_name(storage, folder / name, is_one_ranks)) {
      return name;
    }
  }
  return {};
}

Format detect_format(Storage& storage, const Path& path) {
  const auto status = storage.status(path);
  if (!status) fail(ErrorCode::kNotFound, "{} does not exist", quote(path));
  return status->is_folder ? detect_folder(storage, path) : detect_file(storage, path);
}

}  // namespace shardkeep
