#include "formats/pytorch/to_value.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/errors.h"
#include "codec/value_codec.h"
#include "formats/pytorch/opcodes.h"
#include "formats/torch_dtypes.h"
#include "tensor/packing.h"
#include "tensor/tagged.h"

namespace shardkeep::pytorch {
namespace {

using Kind = Object::Kind;

/// Each level of an opaque object takes two of a value.
constexpr std::size_t kMaxDepth = kMaxValueDepth / 2 - 2;

Value big_integer(std::string_view bytes) {
  const ByteSpan digits = bytes_of(bytes);
  Value::BigInteger number = {(bytes.back() & 0x80) != 0, {digits.begin(), digits.end()}};
  if (number.negative) negate(number.magnitude);
  return number;
}

/// Protocol 2 has no bytes, and spells them as a call that encodes text in Latin-1.
std::optional<Bytes> bytes_in(const Object& object) {
  const ByteSpan raw = bytes_of(object.text);
  if (object.kind == Kind::kBytes) return Bytes(raw.begin(), raw.end());
  if (object.kind != Kind::kCall) return {};
  if (object.name() == "__builtin__.bytes" && object.part(Object::kArguments).items.empty()) {
    return Bytes();
  }
  if (object.name() != "_codecs.encode" || object.argument(1).text != "latin1") return {};
  const std::string_view text = object.argument(0).string();
  Bytes bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool is_pair = (text[i] & 0x80) != 0 && i + 1 < text.size();
    const int letter = is_pair ? (text[i] & 3) << 6 | (text[i + 1] & 0x3f) : text[i] & 0x7f;
    bytes.push_back(static_cast<std::byte>(letter));
    i += is_pair ? 1 : 0;
  }
  return bytes;
}

/// With one name for each module that Python or NumPy has renamed.
std::string usual_name(std::string_view name) {
  using Rename = std::pair<std::string_view, std::string_view>;
  for (const auto& [other, usual] :
       {Rename("__builtin__.", "builtins."), Rename("numpy._core.", "numpy.core."),
        Rename("pathlib._local.", "pathlib.")}) {
    if (name.starts_with(other)) return std::string(usual).append(name.substr(other.size()));
  }
  return std::string(name);
}

bool all_are(Kind kind, const Object::Items& items) {
  return std::ranges::all_of(items, [&](const Object* item) { return item->kind == kind; });
}

std::optional<Value> numpy_value(std::string_view tag, const Object& type, const Dims& shape,
                                 const Object& data) {
  const auto dtype =
      type.name() == "numpy.dtype" ? dtype_from_numpy(type.argument(0).text) : std::nullopt;
  const Object::Items& state = type.part(Object::kState).items;
  const auto bytes = bytes_in(data);
  if (!dtype || !bytes || state.size() < 2 || state[1]->text == ">") return {};
  check_tensor(*dtype, shape);
  if (std::ssize(*bytes) != byte_size(*dtype, shape)) return {};
  return tagged_array(tag, {*dtype, shape, *bytes});
}

/// For the classes that hold no other objects. Nothing if it is none of them, or is unusual.
std::optional<Value> known_leaf(const Object& call, const std::string& name) {
  const Object::Items& arguments = call.part(Object::kArguments).items;
  const Object& state = call.part(Object::kState);
  if (auto bytes = bytes_in(call)) return *std::move(bytes);
  if (name == "builtins.bytearray") {
    auto bytes = arguments.empty() ? Bytes() : bytes_in(*arguments[0]);
    if (bytes) return tagged("bytearray", {*std::move(bytes)});
  }
  if (name == "pathlib.PosixPath" && all_are(Kind::kText, arguments)) {
    Path path;
    for (const Object* part : arguments) {
      check_limit("bytes in a path", std::ssize((path /= part->text).native()), 1 << 16);
    }
    return tagged("path", {path.string()});
  }
  if (name == "torch.device" && call.argument(0).kind == Kind::kText) {
    const std::string index = arguments.size() > 1 ? fmt::format(":{}", arguments[1]->number) : "";
    return tagged("device", {std::string(arguments[0]->text) + index});
  }
  if (name == "numpy.core.multiarray.scalar") {
    return numpy_value("scalar", call.argument(0), {}, call.argument(1));
  }
  if (name == "numpy.core.multiarray._reconstruct" && call.argument(0).name() == "numpy.ndarray" &&
      state.kind == Kind::kTuple && state.items.size() == 5 && state.items[3]->number == 0) {
    return numpy_value("ndarray", *state.items[2], state.items[1]->counts(), *state.items[4]);
  }
  return {};
}

class Converter {
 public:
  explicit Converter(const Archive& archive)
      : archive_(archive),
        budget_(std::min(kMaxValueBytes, (1 << 20) + 256 * archive.pickle().length())) {}

  Value convert(const Object& object) {
    spend(object.text.size());
    if (std::ranges::count(path_, &object) > 0) return tagged("cycle", {});
    check_limit("levels of nesting in a value", std::ssize(path_), kMaxDepth);
    path_.push_back(&object);
    Value value = by_kind(object);
    path_.pop_back();
    return value;
  }

 private:
  /// A few bytes of shared references can stand for a tree of any size.
  void spend(std::size_t bytes) {
    budget_ -= static_cast<std::int64_t>(sizeof(Value) + bytes);
    if (budget_ >= 0) return;
    fail(ErrorCode::kUnsupported, "a value repeats its own parts too often to be written out");
  }

  Value by_kind(const Object& object) {
    const ByteSpan raw = bytes_of(object.text);
    switch (object.kind) {
      case Kind::kNone:
        return nullptr;
      case Kind::kBool:
        return object.number != 0;
      case Kind::kInteger:
        return object.number;
      case Kind::kBigInteger:
        return big_integer(object.text);
      case Kind::kFloat:
        return std::bit_cast<double>(object.number);
      case Kind::kText:
        return object.text;
      case Kind::kBytes:
        return Bytes(raw.begin(), raw.end());
      case Kind::kByteArray:
        return tagged("bytearray", {Bytes(raw.begin(), raw.end())});
      case Kind::kTuple:
        return tuple(object.items);
      case Kind::kList:
        return list(object.items);
      case Kind::kSet:
        return tagged("set", list(object.items));
      case Kind::kFrozenSet:
        return tagged("frozenset", list(object.items));
      case Kind::kDict:
        return map(object.items);
      case Kind::kGlobal:
        return global(object);
      case Kind::kPersistent:
        return persistent(*object.items[0]);
      case Kind::kCall:
      case Kind::kNew:
        break;
    }
    if (is_tensor(object)) return tensor(read_tensor(object));
    const std::string name = usual_name(object.name());
    if (auto leaf = known_leaf(object, name)) {
      spend(weight(*leaf));
      return *std::move(leaf);
    }
    if (auto container = known_container(object, name)) return *std::move(container);
    return tagged("object", {convert(object.part(Object::kCallee)),
                             tuple(object.part(Object::kArguments).items),
                             object.kind == Kind::kNew, convert(object.part(Object::kState)),
                             Value::Tuple{list(object.part(Object::kAppended).items)},
                             Value::Tuple{list(object.part(Object::kAssigned).items)}});
  }

  /// Of what known_leaf returns, whose last field is the one that can be long.
  static std::size_t weight(const Value& leaf) {
    const auto tag = as_tagged(leaf);
    const Value::Variant& last = (tag ? tag->fields.back() : leaf).variant();
    const auto* bytes = std::get_if<Bytes>(&last);
    return bytes != nullptr ? bytes->size() : std::get<std::string>(last).size();
  }

  std::optional<Value> known_container(const Object& call, const std::string& name) {
    const Object::Items& arguments = call.part(Object::kArguments).items;
    const Object& first = call.argument(0);
    if (call.pairs() != nullptr) {
      Value items = map(*call.pairs());
      return name == "collections.OrderedDict" ? tagged("OrderedDict", {std::move(items)}) : items;
    }
    if (name == "collections.Counter" && first.kind == Kind::kDict) {
      return tagged("Counter", {map(first.items)});
    }
    if (name == "collections.deque" && first.items.empty()) {
      Value::List fields = list(call.part(Object::kAppended).items);
      fields.insert(fields.begin(), convert(call.argument(1)));
      return tagged("deque", std::move(fields));
    }
    if ((name == "builtins.set" || name == "builtins.frozenset") && first.kind == Kind::kList) {
      return tagged(name.substr(name.find('.') + 1), list(first.items));
    }
    if (name == "builtins.complex" && all_are(Kind::kFloat, arguments)) {
      return tagged("complex", list(arguments));
    }
    if (name == "torch.Size" && first.kind == Kind::kTuple) return tuple(first.items);
    return {};
  }

  Value::List list(const Object::Items& items) {
    Value::List values;
    for (const Object* item : items) values.push_back(convert(*item));
    return values;
  }

  Value tuple(const Object::Items& items) {
    Value plain = Value::Tuple{list(items)};
    return as_tagged(plain) ? tagged("tuple", items_of(plain)) : std::move(plain);
  }

  Value map(const Object::Items& pairs) {
    Value::Map items;
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      Value key = convert(*pairs[i]);
      items.emplace_back(std::move(key), convert(*pairs[i + 1]));
    }
    return items;
  }

  static Value global(const Object& object) {
    const auto dtype = dtype_from_torch(object.text);
    if (dtype && !object.text.ends_with("Storage")) return tagged("dtype", {to_string(*dtype)});
    return tagged("global",
                  {object.text.substr(0, object.number), object.text.substr(object.number + 1)});
  }

  /// A legacy file gives the class of a module so, with its source. A bare storage becomes bytes.
  Value persistent(const Object& id) {
    const Object::Items& fields = id.sequence();
    if (fields.size() > 1 && fields[0]->text == "module") return convert(*fields[1]);
    if (fields.size() < 5) fail(ErrorCode::kCorrupt, "its pickle refers to something unknown");
    const Dims shape = {fields[4]->integer(), element_bytes(*fields[1])};
    check_shape(shape);
    return tensor({fields[2]->string(), DType::kU8, {volume(shape)}});
  }

  Value tensor(const TensorRecord& record) {
    const StoredArray array = archive_.locate(record);
    const std::int64_t size = byte_size(array.dtype, array.shape);
    check_limit("bytes of tensors in a value", tensor_bytes_ += size, kMaxValueBytes / 2);
    // Only what the file really has may take memory: a view can be expanded, or be there often.
    const bool is_new = storages_.insert(record.storage).second;
    spend(is_new ? std::max<std::int64_t>(size - array.file->size(), 0) : size / 16);
    Bytes bytes(size);
    array.read(Box::whole(array.shape), bytes);
    return tagged_array("tensor", {array.dtype, array.shape, bytes});
  }

  const Archive& archive_;
  std::int64_t budget_;
  std::int64_t tensor_bytes_ = 0;
  std::set<std::string_view> storages_;
  std::vector<const Object*> path_;  ///< From the top down to the one being converted.
};

}  // namespace

Value to_value(const Archive& archive, const Object& object) {
  return Converter(archive).convert(object);
}

}  // namespace shardkeep::pytorch
