#include "formats/pytorch/torch_save.h"

#include <algorithm>

#include "formats/damage.h"
#include "formats/hub/folder.h"
#include "formats/pytorch/to_value.h"
#include "formats/pytorch/walk.h"
#include "storage/files.h"

namespace shardkeep::pytorch {
namespace {

using Kind = Object::Kind;

bool is_above_one(const Object* holder, std::string_view name) {
  const Object* size = holder != nullptr ? holder->find(name) : nullptr;
  return size != nullptr && size->kind == Kind::kInteger && size->number > 1;
}

/// The kind of job that saved `root`, if that gave each rank only a part of the model.
std::string_view split_job_of(const Object& root, const Entries& entries) {
  for (const char* size : {"tensor_model_parallel_size", "pipeline_model_parallel_size",
                           "expert_model_parallel_size"}) {
    const bool has_weights = root.find("model") != nullptr || root.find("model0") != nullptr;
    if (has_weights && root.find("checkpoint_version") != nullptr &&
        is_above_one(root.find("args"), size)) {
      return "a model-parallel Megatron job";
    }
  }
  if (root.find("ds_version") == nullptr) return "";
  if (is_above_one(&root, "mp_world_size")) return "a model-parallel DeepSpeed job";
  const Object* optimizer = root.find("optimizer_state_dict");
  const auto is_placeholder = [](const auto& keyed) {
    return keyed.second.shape == Dims{0} && keyed.first.to_string().starts_with("module.");
  };
  const bool is_partitioned = (optimizer != nullptr && optimizer->find("zero_stage") != nullptr) ||
                              std::ranges::any_of(entries, is_placeholder);
  return is_partitioned ? "a DeepSpeed ZeRO job" : "";
}

}  // namespace

std::uint64_t SavedReader::open_file(const Path& path) {
  const std::uint64_t id = files.add(path);
  const SharedFile file = files.open(id);
  archives_[id] = parsing(path, [&] { return std::make_unique<Archive>(file); });
  return id;
}

Piece SavedReader::add_piece(std::uint64_t file, TensorRecord tensor, Box box) {
  tensors_.push_back(std::move(tensor));
  return {std::move(box), file, tensors_.size() - 1};
}

Entry SavedReader::add_object(std::uint64_t file, const Key& key, const Object& object) {
  return add_value(key, [&archive = archive(file), &path = files.path(file), &object, key] {
    return parsing(path, [&] {
      return about([&] { return quote(key); }, [&] { return to_value(archive, object); });
    });
  });
}

void SavedReader::add_leaves(std::uint64_t file, const Key& top, const Object& part,
                             Checkpoint& found) {
  std::map<TensorRecord, Piece> pieces;
  walk(archive(file).pickle(), top, part, [&](const Key& key, const Object& object) {
    std::optional<TensorRecord> tensor;
    if (is_tensor(object)) {
      const auto why = why_unreadable(key, [&] { tensor = read_tensor(object); });
      if (why) found.unreadable[key] = *why;
    }
    if (!tensor) {
      found.entries[key] = add_object(file, key, object);
      return;
    }
    Entry& entry =
        found.entries[key] = {key, EntryKind::kTensor, tensor->dtype, tensor->shape, {}, {}};
    if (volume(entry.shape) == 0) return;
    const auto [place, is_new] = pieces.try_emplace(*tensor);
    if (is_new) place->second = add_piece(file, *tensor, Box::whole(entry.shape));
    entry.runs = {{place->second}};
  });
}

Checkpoint SavedReader::add_file(const Path& path) {
  const std::uint64_t id = open_file(path);
  const Pickle& pickle = archive(id).pickle();
  Checkpoint found = {.has_checksums = archive(id).has_checksums(),
                      .index_memory = pickle.memory()};
  parsing(path, [&] { add_leaves(id, {}, pickle.root(), found); });
  if (const auto job = split_job_of(pickle.root(), found.entries); !job.empty()) {
    found.only_one_ranks = fmt::format(
        "{} holds only one rank's part of what {} saved; give the folder of the whole step",
        quote(path), job);
  }
  return found;
}

void SavedReader::finish_checks() {
  if (!late_ || files.paths().empty()) return;
  const Path blamed = files.paths().size() == 1 ? files.path(0) : parent_of(files.path(0));
  parsing(blamed, [&] { late_->finish(); });
}

StoredArray SavedReader::locate_tensor(const Fetch& fetch, SharedFile /*file*/) {
  return archive(fetch.piece.file).locate(record_of(fetch.piece), late_checks());
}

Checkpoint open(Storage& storage, const Path& path) {
  const hub::Members members = hub::find_members(storage, path, hub::kTorchSave);
  auto reader = std::make_unique<SavedReader>(storage);
  Checkpoint checkpoint = {.format = Format::kTorchSave, .has_checksums = true};
  for (const std::string& name : members.files) {
    Checkpoint file = reader->add_file(members.path_of(name));
    members.adopt(name, std::move(file.entries), checkpoint.entries);
    checkpoint.unreadable.merge(file.unreadable);
    checkpoint.has_checksums = checkpoint.has_checksums && file.has_checksums;
    checkpoint.index_memory += file.index_memory;
    if (members.files.size() == 1) checkpoint.only_one_ranks = file.only_one_ranks;
  }
  members.check_complete(checkpoint.entries);
  tie_twins(checkpoint.entries);
  checkpoint.data_files = reader->files.paths();
  reader->files.close_all();
  checkpoint.reader = std::move(reader);
  return checkpoint;
}

}  // namespace shardkeep::pytorch
