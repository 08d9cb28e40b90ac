#include "formats/pytorch/pickler.h"

#include <algorithm>
#include <bit>

#include "base/errors.h"
#include "formats/torch_dtypes.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep::pytorch {

template <typename T>
void Pickler::put(Op op, T number) {
  put(op);
  put(std::as_bytes(std::span(&number, 1)));
}

Pickler::Pickler() { put(Op::kProto, std::uint8_t{2}); }

Bytes Pickler::finish() {
  put(Op::kStop);
  return std::move(bytes_);
}

void Pickler::memoized(std::string id, const Write& write) {
  const auto [place, is_new] = memo_.emplace(std::move(id), memo_.size());
  if (is_new) write();
  if (place->second < 256) {
    put(is_new ? Op::kBinPut : Op::kBinGet, static_cast<std::uint8_t>(place->second));
  } else {
    put(is_new ? Op::kLongBinPut : Op::kLongBinGet, place->second);
  }
}

void Pickler::name(std::string_view text) {
  memoized(fmt::format("t{}", text), [&] { write(std::string(text)); });
}

void Pickler::global(std::string_view module, std::string_view name) {
  const std::string lines = fmt::format("{}\n{}\n", module, name);
  if (std::ranges::count(lines, '\n') != 2)
    fail(ErrorCode::kCorrupt, "a class's name has two lines");
  memoized("g" + lines, [&] {
    put(Op::kGlobal);
    put(bytes_of(lines));
  });
}

void Pickler::tuple(const Write& write_items) {
  put(Op::kMark);
  write_items();
  put(Op::kTuple);
}

void Pickler::collect(Op empty, const Write& write_items, Op add_items) {
  put(empty);
  put(Op::kMark);
  write_items();
  put(add_items);
}

void Pickler::call(std::string_view module, std::string_view name, const Write& write_arguments) {
  global(module, name);
  tuple(write_arguments);
  put(Op::kReduce);
}

void Pickler::instance(std::string_view module, std::string_view name, const Write& write_state) {
  global(module, name);
  put(Op::kEmptyTuple);
  put(Op::kNewObj);
  write_state();
  put(Op::kBuild);
}

void Pickler::counts(const Dims& dims) { value(Value::Tuple{{dims.begin(), dims.end()}}); }

void Pickler::tensor(DType dtype, const Dims& shape) {
  const DTypeNames& names = names_of(dtype);
  const Dims lengths = to_torch_counts(dtype, shape);
  const bool is_typed = !names.storage.empty();
  call("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3", [&] {
    tuple([&] {
      name("storage");
      is_typed ? global("torch", names.storage) : global("torch.storage", "UntypedStorage");
      value(std::to_string(tensors_++));
      name("cpu");
      value(is_typed ? volume(shape) : byte_size(dtype, shape));
    });
    put(Op::kBinPersId);
    value(0);
    counts(lengths);
    counts(row_major_strides(lengths));
    value(false);
    call("collections", "OrderedDict", [] {});
    if (!is_typed) global("torch", names.torch);
  });
}

void Pickler::value(const Value& item) {
  if (const auto tag = as_tagged(item)) return write(*tag);
  std::visit([&](const auto& plain) { write(plain); }, item.variant());
}

void Pickler::values(std::span<const Value> items) {
  for (const Value& item : items) value(item);
}

void Pickler::write(std::nullptr_t) { put(Op::kNone); }
void Pickler::write(bool truth) { put(truth ? Op::kNewTrue : Op::kNewFalse); }

void Pickler::write(std::int64_t number) {
  if (std::in_range<std::uint8_t>(number))
    return put(Op::kBinInt1, static_cast<std::uint8_t>(number));
  if (std::in_range<std::int32_t>(number))
    return put(Op::kBinInt, static_cast<std::int32_t>(number));
  put(Op::kLong1, std::uint8_t{sizeof number});
  put(std::as_bytes(std::span(&number, 1)));
}

void Pickler::write(const Value::BigInteger& number) {
  Bytes digits = number.magnitude;
  digits.emplace_back();  // For the sign.
  if (number.negative) negate(digits);
  if (digits.size() < 256) {
    put(Op::kLong1, static_cast<std::uint8_t>(digits.size()));
  } else {
    put(Op::kLong4, static_cast<std::uint32_t>(digits.size()));
  }
  put(digits);
}

void Pickler::write(double number) {
  put(Op::kBinFloat, __builtin_bswap64(std::bit_cast<std::uint64_t>(number)));
}

void Pickler::write(const std::string& text) {
  put(Op::kBinUnicode, static_cast<std::uint32_t>(text.size()));
  put(bytes_of(text));
}

void Pickler::write(const Bytes& bytes) {
  std::string text;  // The UTF-8 of the letters that they are in Latin-1.
  for (const std::byte byte : bytes) {
    const int letter = std::to_integer<int>(byte);
    if (letter >= 0x80) text += static_cast<char>(0xc0 | letter >> 6);
    text += static_cast<char>(letter >= 0x80 ? letter & 0xbf : letter);
  }
  call("_codecs", "encode", [&] {
    write(text);
    name("latin1");
  });
}

void Pickler::write(const Value::List& list) {
  collect(Op::kEmptyList, [&] { values(list); }, Op::kAppends);
}

void Pickler::write(const Value::Tuple& items) {
  tuple([&] { values(items.items); });
}

void Pickler::write(const Value::Map& map) {
  put(Op::kEmptyDict);
  write_pairs(map);
}

void Pickler::write_pairs(const Value::Map& map) {
  put(Op::kMark);
  for (const auto& [key, item] : map) {
    value(key);
    value(item);
  }
  put(Op::kSetItems);
}

void Pickler::write(const Tagged& item) {
  const std::string_view tag = item.name;
  const std::span<const Value> fields = item.fields;
  const auto as_list = [&](std::span<const Value> items) {
    collect(Op::kEmptyList, [&] { values(items); }, Op::kAppends);
  };
  const auto all = [&] { values(fields); };
  if (tag == "tuple") return tuple(all);
  if (tag == "complex" || tag == "bytearray") return call("__builtin__", tag, all);
  if (tag == "set" || tag == "frozenset") return call("__builtin__", tag, [&] { as_list(fields); });
  if (tag == "Counter") return call("collections", tag, all);
  if (tag == "path") return call("pathlib", "PosixPath", all);
  if (tag == "device") return call("torch", tag, all);
  if (tag == "ndarray" || tag == "scalar") return write_numpy(item);
  if (tag == "object" && fields.size() == 6) return write_opaque(fields);
  if (tag == "enum" && fields.size() == 3) return write_enum(fields);
  if (tag == "instance" && fields.size() == 3) return write_instance(fields);
  if (tag == "tensor") {
    const InlineArray array = array_in(item);
    storages_.push_back(array.bytes);
    return tensor(array.dtype, array.shape);
  }
  if (tag == "OrderedDict" && fields.size() == 1 && mapping_in(fields[0]) != nullptr) {
    call("collections", tag, [] {});
    return write_pairs(*mapping_in(fields[0]));
  }
  if (tag == "deque" && !fields.empty()) {
    call("collections", tag, [&] {
      put(Op::kEmptyTuple);
      value(fields[0]);
    });
    put(Op::kMark);
    values(fields.subspan(1));
    return put(Op::kAppends);
  }
  if (tag == "dtype" && fields.size() == 1) {
    const auto dtype = parse_dtype(fields[0].as<std::string>());
    if (dtype) return global("torch", names_of(*dtype).torch);
  }
  if (tag == "global" && fields.size() == 2) {
    const auto module = fields[0].as<std::string>();
    const auto member = fields[1].as<std::string>();
    foreign_names_.push_back(module + "." + member);
    // Protocol 2 cannot name a class inside another, and asks for the attribute.
    const std::size_t dot = member.rfind('.');
    if (dot == std::string::npos) return global(module, member);
    check_limit("bytes in the name of a class", std::ssize(member), 1024);
    return call("__builtin__", "getattr", [&] {
      value(tagged("global", {module, member.substr(0, dot)}));
      write(member.substr(dot + 1));
    });
  }
  if (tag == "cycle") fail(ErrorCode::kUnsupported, "it has an object that contains itself");
  fail(ErrorCode::kUnsupported, "it has a {}, which is unknown or malformed",
       abbreviate(quote(std::string(tag))));
}

// NumPy 2 still answers to the module's old name, and NumPy 1 not to the new one.
void Pickler::write_numpy(const Tagged& item) {
  const InlineArray array = array_in(item);
  const std::string_view code = names_of(array.dtype).numpy;
  if (code.empty()) fail(ErrorCode::kUnsupported, "NumPy has no {}", to_string(array.dtype));
  const auto write_dtype = [&] {
    call("numpy", "dtype", [&] { values({{code, false, true}}); });
    value(Value::Tuple{{3, code.ends_with('1') ? "|" : "<", nullptr, nullptr, nullptr, -1, -1, 0}});
    put(Op::kBuild);
  };
  if (item.name == "scalar") {
    return call("numpy.core.multiarray", "scalar", [&] {
      write_dtype();
      value(item.fields[2]);
    });
  }
  call("numpy.core.multiarray", "_reconstruct", [&] {
    global("numpy", "ndarray");
    counts({0});
    write(Bytes{std::byte{'b'}});
  });
  tuple([&] {
    value(1);
    counts(array.shape);
    write_dtype();
    value(false);
    value(item.fields[2]);
  });
  put(Op::kBuild);
}

// A member is stored by its name, and a combination of flags by its number.
void Pickler::write_enum(std::span<const Value> fields) {
  const Value type = tagged("global", {fields[0], fields[1]});
  if (std::holds_alternative<std::string>(fields[2].variant())) {
    return call("__builtin__", "getattr", [&] {
      value(type);
      value(fields[2]);
    });
  }
  value(type);
  tuple([&] { value(fields[2]); });
  put(Op::kReduce);
}

// Its attributes are stored as names and values in turn.
void Pickler::write_instance(std::span<const Value> fields) {
  const Value::List& items = items_of(fields[2]);
  if (items.size() % 2 != 0) fail(ErrorCode::kUnsupported, "it has a malformed instance");
  if (!items.empty() && items[0] == Value("__encoded__")) {
    fail(ErrorCode::kUnsupported, "it has a {}, which only a program that registers it can make",
         abbreviate(quote(fields[1].as<std::string>())));
  }
  Value::Map attributes;
  for (std::size_t i = 0; i < items.size(); i += 2) attributes.emplace_back(items[i], items[i + 1]);
  const Value none = Value::Tuple{};
  write_opaque(Value::List{tagged("global", {fields[0], fields[1]}), none, true,
                           std::move(attributes), none, none});
}

void Pickler::write_opaque(std::span<const Value> fields) {
  values(fields.first(2));
  put(fields[2].as<bool>() ? Op::kNewObj : Op::kReduce);
  for (const auto& [field, op] : {std::pair(4, Op::kAppends), std::pair(5, Op::kSetItems)}) {
    if (items_of(fields[field]).empty()) continue;
    put(Op::kMark);
    values(items_of(fields[field]));
    put(op);
  }
  if (fields[3] == Value()) return;
  value(fields[3]);
  put(Op::kBuild);
}

}  // namespace shardkeep::pytorch
