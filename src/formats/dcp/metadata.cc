#include "formats/dcp/metadata.h"

#include <set>

#include "base/errors.h"
#include "formats/pytorch/pickler.h"
#include "formats/torch_dtypes.h"
#include "plan/entry.h"
#include "storage/files.h"
#include "tensor/key_codec.h"
#include "tensor/packing.h"

namespace shardkeep::dcp {
namespace {

using pytorch::Object;
using pytorch::Pickler;
using Kind = Object::Kind;
using StepKind = Key::Step::Kind;

constexpr std::string_view kModule = "torch.distributed.checkpoint.metadata";

class Decoder {
 public:
  explicit Decoder(const Object& root) {
    // Planners other than the default one may keep anything there.
    const Object* paths = root.find("planner_data");
    if (paths != nullptr && paths->pairs() != nullptr) {
      for_each_pair(*paths,
                    [&](const Object& name, const Object& path) { paths_[name.text] = &path; });
    }
    for_each_pair(root.at("storage_data"), [&](const Object& index, const Object& place) {
      const Object* offset = index.find("offset");
      const bool has_offset = offset != nullptr && offset->kind != Kind::kNone;
      places_[{index.at("fqn").string(), has_offset ? offset->counts() : Dims()}] = &place;
    });
  }

  Record decode(std::string_view name, const Object& stored) const {
    Record record = {key_of(name), stored.find("chunks") != nullptr};
    if (!record.is_tensor) {
      record.items.push_back(item_at(name, {}, {}));
      return record;
    }
    const Object& properties = stored.at("properties");
    const Object& state = properties.part(Object::kState);
    const std::string_view type = state.kind == Kind::kTuple && !state.items.empty()
                                      ? state.items[0]->name()
                                      : properties.at("dtype").name();
    const auto dtype = pytorch::dtype_from_torch(type);
    if (!dtype) {
      record.unreadable = fmt::format("it is a tensor of {}, which Shardkeep does not read",
                                      abbreviate(printable(type)));
      return record;
    }
    const auto counted = [&](const Dims& dims) { return pytorch::from_torch_counts(*dtype, dims); };
    record.dtype = *dtype;
    record.shape = counted(stored.at("size").counts());
    check_tensor(record.dtype, record.shape);
    for (const Object* chunk : stored.at("chunks").sequence()) {
      const Dims offset = chunk->at("offsets").counts();
      const Box box = {counted(offset), counted(chunk->at("sizes").counts())};
      check_shape(box.extent);
      if (box.empty()) continue;
      check_box(record.dtype, record.shape, box);
      record.items.push_back(item_at(name, offset, box));
    }
    return record;
  }

 private:
  /// Names can have dots in them, so only the planner's paths tell where the steps are.
  Key key_of(std::string_view name) const {
    check_limit("bytes in a key", std::ssize(name), kMaxKeyBytes - 5);
    const auto path = paths_.find(name);
    if (path == paths_.end() || path->second->kind != Kind::kTuple) return name;
    Key key;
    for (const Object* step : path->second->items) {
      key = step->kind == Kind::kText ? key.child(step->text)
                                      : key.child(step->number, StepKind::kListIndex);
      if (std::ssize(KeyCodec::encode(key)) > kMaxKeyBytes) return name;
    }
    return key != Key() && key.to_string() == name ? key : name;
  }

  Item item_at(std::string_view name, const Dims& offset, const Box& box) const {
    const auto found = places_.find({name, offset});
    if (found == places_.end()) {
      fail(ErrorCode::kCorrupt, "it does not say where {} is",
           box.axes() > 0 ? to_string(box) : "it");
    }
    const Object& place = *found->second;
    const std::string_view file = place.at("relative_path").string();
    check_limit("bytes in the name of a file", std::ssize(file), 4096);
    if (!stays_in_folder(file)) {
      fail(ErrorCode::kCorrupt, "the name {} leads outside its folder",
           abbreviate(quote(std::string(file))));
    }
    Item item = {box, std::string(file), place.at("offset").integer(),
                 place.at("length").integer()};
    const Object* transforms = place.find("transform_descriptors");
    if (transforms == nullptr || transforms->kind == Kind::kNone) return item;
    for (const Object* transform : transforms->sequence()) {
      if (transform->string() != "stream.zstd/1" || item.compression != Compression::kNone) {
        fail(ErrorCode::kUnsupported, "it was written through the extension {}",
             abbreviate(quote(std::string(transform->text))));
      }
      item.compression = Compression::kZstd;
    }
    return item;
  }

  std::map<std::string_view, const Object*> paths_;
  std::map<std::pair<std::string_view, Dims>, const Object*> places_;
};

void merge(Record& known, Record more) {
  if (known.is_tensor != more.is_tensor || known.dtype != more.dtype || known.shape != more.shape) {
    fail(ErrorCode::kCorrupt, "another rank stored it as {} {}", to_string(known.dtype),
         to_string(known.shape));
  }
  for (Item& item : more.items) known.items.push_back(std::move(item));
}

class Encoder {
 public:
  Bytes encode(const Metadata& metadata) && {
    instance(kModule, "Metadata", [&] {
      field("state_dict_metadata", [&] {
        dict([&] {
          for (const auto& named : metadata) field(named.first, [&] { describe(named.second); });
        });
      });
      field("planner_data", [&] {
        dict([&] {
          for (const auto& [name, record] : metadata) field(name, path_of(record.key));
        });
      });
      field("storage_data", [&] {
        dict([&] {
          for (const auto& [name, record] : metadata) {
            for (const Item& item : record.items) locate(name, record, item);
          }
        });
      });
      field("storage_meta", Value());
      field("version", Value("1.0.0"));
    });
    return out_.finish();
  }

 private:
  using Write = std::function<void()>;

  static Value path_of(const Key& key) {
    Value::Tuple path;
    for (const Key::Step& step : key.steps()) {
      const bool is_index = step.kind >= StepKind::kListIndex && !path.items.empty();
      path.items.push_back(step.kind == StepKind::kText ? Value(step.text)
                           : is_index                   ? Value(step.number)
                                                        : Value(std::to_string(step.number)));
    }
    return path;
  }

  void dict(const Write& write_pairs) {
    out_.collect(pytorch::Op::kEmptyDict, write_pairs, pytorch::Op::kSetItems);
  }

  void field(std::string_view name, const Write& write) {
    out_.name(name);
    write();
  }
  void field(std::string_view name, const Value& value) {
    field(name, [&] { out_.value(value); });
  }
  void size_field(std::string_view name, DType dtype, const Dims& dims) {
    field(name, [&] {
      out_.call("torch", "Size", [&] { out_.counts(pytorch::to_torch_counts(dtype, dims)); });
    });
  }

  void instance(std::string_view module, std::string_view name, const Write& write_fields) {
    out_.instance(module, name, [&] { dict(write_fields); });
  }

  void describe(const Record& record) {
    if (!record.is_tensor) return instance(kModule, "BytesStorageMetadata", [] {});
    instance(kModule, "TensorStorageMetadata", [&] {
      field("properties", [&] { properties(record.dtype); });
      size_field("size", record.dtype, record.shape);
      field("chunks", [&] {
        const auto chunks = [&] {
          for (const Item& item : record.items) {
            instance(kModule, "ChunkStorageMetadata", [&] {
              size_field("offsets", record.dtype, item.box.offset);
              size_field("sizes", record.dtype, item.box.extent);
            });
          }
        };
        out_.collect(pytorch::Op::kEmptyList, chunks, pytorch::Op::kAppends);
      });
    });
  }

  /// The dtype, the layout, requires_grad, the memory format and pin_memory.
  void properties(DType dtype) {
    out_.instance(kModule, "TensorProperties", [&] {
      out_.tuple([&] {
        out_.global("torch", pytorch::names_of(dtype).torch);
        out_.call("torch.serialization", "_get_layout", [&] { out_.name("torch.strided"); });
        out_.value(false);
        out_.call(kModule, "_MEM_FORMAT_ENCODING", [&] { out_.value(0); });
        out_.value(false);
      });
    });
  }

  // An index is a key, so it must have its fields before it goes into the dict.
  void locate(const std::string& name, const Record& record, const Item& item) {
    instance(kModule, "MetadataIndex", [&] {
      field("fqn", [&] { out_.name(name); });
      field("index", Value());
      if (record.is_tensor) size_field("offset", record.dtype, item.box.offset);
    });
    instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", [&] {
      field("relative_path", [&] { out_.name(item.file); });
      field("offset", Value(item.offset));
      field("length", Value(item.length));
    });
  }

  Pickler out_;
};

}  // namespace

void decode_metadata(const Object& root, Metadata& metadata) {
  // Up to 0.15, Megatron-Core writes a subclass of its own.
  if (!root.name().ends_with(".Metadata") && !root.name().ends_with(".MCoreMetadata"))
    fail(ErrorCode::kCorrupt, "it holds no DCP Metadata");
  const Decoder decoder(root);
  std::set<std::string_view> seen;
  for_each_pair(root.at("state_dict_metadata"), [&](const Object& key, const Object& stored) {
    const std::string name(key.string());
    about([&] { return abbreviate(quote(name)); },
          [&] {
            if (!seen.insert(key.text).second) fail(ErrorCode::kCorrupt, "it is listed twice");
            Record record = decoder.decode(name, stored);
            if (const auto known = metadata.find(name); known != metadata.end()) {
              merge(known->second, std::move(record));
            } else {
              metadata.emplace(name, std::move(record));
            }
          });
  });
}

Bytes encode_metadata(const Metadata& metadata) { return Encoder().encode(metadata); }

}  // namespace shardkeep::dcp
