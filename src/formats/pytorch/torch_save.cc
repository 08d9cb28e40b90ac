#include "formats/pytorch/torch_save.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "formats/damage.h"
#include "formats/hub/folder.h"
#include "formats/pytorch/to_value.h"
#include "storage/files.h"
#include "tensor/key_codec.h"

namespace shardkeep::pytorch {
namespace {

using Kind = Object::Kind;

constexpr int kMaxNesting = 100;

bool is_module(const Object& object) {
  return object.is_instance() && object.pairs() == nullptr && object.find("_modules") != nullptr &&
         object.find("_parameters") != nullptr;
}

bool is_step(const Object& key) { return key.kind == Kind::kText || key.kind == Kind::kInteger; }

/// The items of a dict, or of a class that derives from one, whose keys can all be steps.
const Object::Items* named_items(const Object& object) {
  const Object& assigned = object.part(Object::kAssigned);
  const Object::Items* pairs = object.pairs() != nullptr ? object.pairs() : assigned.pairs();
  for (std::size_t i = 0; pairs != nullptr && i < pairs->size(); i += 2) {
    if (!is_step(*(*pairs)[i])) return nullptr;
  }
  return pairs;
}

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

class SavedReader::Walker {
 public:
  Walker(SavedReader& reader, std::uint64_t file)
      : reader_(reader), file_(file), archive_(*reader.archives_.at(file)) {}

  Checkpoint walk() && {
    const Object& root = archive_.pickle().root();
    if (named_items(root) != nullptr || (has_tensors(root, 0) && !is_tensor(root))) {
      add_parts({}, root, 0);
    } else {
      add(is_tensor(root) ? "tensor" : "value", root, 0);
    }
    return std::move(found_);
  }

 private:
  /// Whether it is a tensor, or leads to one by steps.
  bool has_tensors(const Object& object, int depth) {
    if (is_tensor(object)) return true;
    if (object.items.empty() || depth > kMaxNesting) return false;
    const auto [place, is_new] = has_tensors_.emplace(&object, false);
    bool& answer = place->second;
    if (!is_new) return answer;
    const bool is_sequence = object.kind == Kind::kList || object.kind == Kind::kTuple;
    const Object::Items* parts = is_sequence ? &object.items : named_items(object);
    return answer = is_module(object) ||
                    (parts != nullptr && std::ranges::any_of(*parts, [&](const Object* part) {
                       return has_tensors(*part, depth + 1);
                     }));
  }

  /// Containers may be shared, so a small pickle can stand for a tree of any size.
  void visit(std::int64_t name_bytes, int depth) {
    check_limit("levels of nesting", depth, kMaxNesting);
    check_limit("bytes in a key", name_bytes, kMaxKeyBytes);
    spent_ += 256 + name_bytes;
    if (spent_ > (1 << 20) + 256 * archive_.pickle().length()) {
      fail(ErrorCode::kUnsupported, "it repeats its own parts too often to be listed");
    }
  }

  void add(const Key& key, const Object& object, int depth) {
    visit(std::ssize(KeyCodec::encode(key)), depth);
    if (is_tensor(object)) {
      add_tensor(key, object);
    } else if (has_tensors(object, depth)) {
      add_parts(key, object, depth);
    } else {
      add_value(key, object);
    }
  }

  void add_parts(const Key& key, const Object& object, int depth) {
    if (is_module(object)) return add_module(key, "", object, depth);
    if (const Object::Items* pairs = named_items(object)) {
      for (std::size_t i = 0; i < pairs->size(); i += 2) {
        const Object& name = *(*pairs)[i];
        add(name.kind == Kind::kText ? key.child(name.text) : key.child(name.number),
            *(*pairs)[i + 1], depth + 1);
      }
      return;
    }
    const auto step =
        object.kind == Kind::kList ? Key::Step::Kind::kListIndex : Key::Step::Kind::kTupleIndex;
    for (std::int64_t i = 0; i < std::ssize(object.items); ++i) {
      add(key.child(i, step), *object.items[i], depth + 1);
    }
  }

  void add_module(const Key& key, const std::string& prefix, const Object& module, int depth) {
    std::set<std::string_view> transient;
    if (const Object* names = module.find("_non_persistent_buffers_set")) {
      for (const Object* name : (names->is_instance() ? names->argument(0) : *names).items) {
        visit(0, depth);
        transient.insert(name->text);
      }
    }
    for (const std::string_view group : {"_parameters", "_buffers", "_modules"}) {
      const Object::Items* pairs =
          module.find(group) != nullptr ? module.at(group).pairs() : nullptr;
      for (std::size_t i = 0; pairs != nullptr && i < pairs->size(); i += 2) {
        const std::string name = prefix + std::string((*pairs)[i]->string());
        const Object& part = *(*pairs)[i + 1];
        visit(std::ssize(name), depth);
        if (part.kind == Kind::kNone || transient.contains((*pairs)[i]->text)) continue;
        if (group == "_modules" && is_module(part)) {
          add_module(key, name + ".", part, depth + 1);
        } else {
          add(key.child(name), part, depth + 1);
        }
      }
    }
  }

  void add_tensor(const Key& key, const Object& object) {
    TensorRecord tensor;
    if (const auto error = error_from([&] { tensor = read_tensor(object); })) {
      if (error->code() != ErrorCode::kUnsupported) {
        fail(error->code(), "{}: {}", quote(key), *error);
      }
      found_.unreadable[key] = error->what();
      return add_value(key, object);
    }
    Entry entry = {key, EntryKind::kTensor, tensor.dtype, tensor.shape, {}, {}};
    if (volume(tensor.shape) > 0) {
      const auto [place, is_new] = ordinals_.emplace(tensor, reader_.tensors_.size());
      if (is_new) reader_.tensors_.push_back(tensor);
      entry.runs = {{{Box::whole(tensor.shape), file_, place->second}}};
    }
    found_.entries[key] = std::move(entry);
  }

  void add_value(const Key& key, const Object& object) {
    found_.entries[key] = reader_.add_value(
        key, [&archive = archive_, &path = reader_.files.path(file_), &object, key] {
          return parsing(path, [&] {
            return about([&] { return quote(key); }, [&] { return to_value(archive, object); });
          });
        });
  }

  SavedReader& reader_;
  const std::uint64_t file_;
  const Archive& archive_;
  Checkpoint found_;
  std::int64_t spent_ = 0;
  std::unordered_map<const Object*, bool> has_tensors_;
  std::map<TensorRecord, std::uint64_t> ordinals_;
};

Checkpoint SavedReader::add_file(const Path& path) {
  const std::uint64_t id = files.add(path);
  const SharedFile file = files.open(id);
  return parsing(path, [&] {
    const Archive& archive = *(archives_[id] = std::make_unique<Archive>(file));
    Checkpoint found = Walker(*this, id).walk();
    found.has_checksums = archive.has_checksums();
    found.index_memory = archive.pickle().memory();
    if (const auto job = split_job_of(archive.pickle().root(), found.entries); !job.empty()) {
      found.only_one_ranks = fmt::format(
          "{} holds only one rank's part of what {} saved; join the parts with that library's "
          "tools",
          quote(path), job);
    }
    return found;
  });
}

void SavedReader::finish_checks() {
  if (!late_ || files.paths().empty()) return;
  const Path blamed = files.paths().size() == 1 ? files.path(0) : parent_of(files.path(0));
  parsing(blamed, [&] { late_->finish(); });
}

StoredArray SavedReader::locate_tensor(const Fetch& fetch, SharedFile /*file*/) {
  return archives_.at(fetch.piece.file)->locate(tensors_[fetch.piece.ordinal], late_checks());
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
