#include "formats/safetensors/header.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>

#include "storage/files.h"
#include "tensor/errors.h"
#include "tensor/packing.h"

namespace shardkeep::safetensors {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kLengthBytes = 8;
constexpr std::int64_t kMaxJsonDepth = 64;
constexpr std::int64_t kMaxJsonItems = 1 << 22;  ///< A tensor in a header is about 9.

void refuse_lfs_pointer(ByteSpan start) {
  if (text_of(start).starts_with("version https://git-lfs")) {
    fail(ErrorCode::kUnsupported, "it is a Git LFS pointer, not the data; run `git lfs pull`");
  }
}

/// The tree of a text can take fifty times its size, so the text is measured before it is parsed.
void check_size(std::string_view text) {
  std::int64_t depth = 0;
  std::int64_t items = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      i += letter == '\\' ? 1 : 0;
      continue;
    }
    const bool opens = letter == '[' || letter == '{';
    if (opens) check_limit("levels of nesting in its JSON", ++depth, kMaxJsonDepth);
    if (letter == ']' || letter == '}') --depth;
    if (opens || letter == ',') ++items;
  }
  check_limit("items in its JSON", items, kMaxJsonItems);
}

Json parse_object(ByteSpan bytes) {
  const std::string_view text = text_of(bytes);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail(ErrorCode::kUnsupported, "it is in UTF-16; save it as UTF-8");
  }
  if (text.find('\0') != std::string_view::npos) fail(ErrorCode::kCorrupt, "its JSON has a NUL");
  check_size(text);
  Json json;
  try {
    json = Json::parse(text);
  } catch (const Json::exception& error) {
    fail(ErrorCode::kCorrupt, "its JSON is not valid: {}",
         printable(std::string_view(error.what()).substr(0, 200)));
  }
  if (!json.is_object()) fail(ErrorCode::kCorrupt, "its JSON is not an object");
  return json;
}

const Json& member(const Json& object, const char* name) {
  if (!object.contains(name)) fail(ErrorCode::kCorrupt, "it has no \"{}\"", name);
  return object[name];
}

Dims counts_in(const Json& object, const char* name) {
  const Json& array = member(object, name);
  const auto is_count = [](const Json& number) {
    return number.is_number_unsigned() &&
           number.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  if (!array.is_array() || !std::all_of(array.begin(), array.end(), is_count)) {
    fail(ErrorCode::kCorrupt, "its \"{}\" is not a list of counts", name);
  }
  return array.get<Dims>();
}

TextMap text_map(const Json& object, std::string_view name) {
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!object.is_object() || !std::all_of(object.begin(), object.end(), is_text)) {
    fail(ErrorCode::kCorrupt, "its \"{}\" does not map strings to strings", name);
  }
  return object.get<TextMap>();
}

/// With the offset counted from the start of the data.
Tensor decode_tensor(const std::string& name, const Json& json) {
  const Json& dtype_name = member(json, "dtype");
  if (!dtype_name.is_string()) fail(ErrorCode::kCorrupt, "its \"dtype\" is not a string");
  const auto dtype = parse_dtype(dtype_name.get<std::string>());
  if (!dtype) {
    fail(ErrorCode::kUnsupported, "unknown dtype {}",
         abbreviate(quote(dtype_name.get<std::string>())));
  }
  const Dims shape = counts_in(json, "shape");
  check_tensor(*dtype, shape);
  const Dims range = counts_in(json, "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != byte_size(*dtype, shape)) {
    fail(ErrorCode::kCorrupt, "{} {} takes {} bytes, but its offsets are {}", to_string(*dtype),
         to_string(shape), byte_size(*dtype, shape), to_string(range));
  }
  return {name, *dtype, shape, range[0]};
}

void place_tensors(std::vector<Tensor>& tensors, std::int64_t start, std::int64_t file_size) {
  std::ranges::sort(tensors, {}, [](const Tensor& tensor) {
    return std::pair(tensor.offset, volume(tensor.shape));
  });
  std::int64_t end = 0;
  for (Tensor& tensor : tensors) {
    if (tensor.offset != end) {
      fail(ErrorCode::kCorrupt, "{} {}", quote(tensor.name),
           tensor.offset < end ? "overlaps another tensor" : "comes after a hole");
    }
    end += byte_size(tensor.dtype, tensor.shape);
    if (end > file_size - start) {
      fail(ErrorCode::kCorrupt, "it is cut short at byte {}, in {}", file_size, quote(tensor.name));
    }
    tensor.offset += start;
  }
  if (start + end != file_size) {
    fail(ErrorCode::kCorrupt, "it has {} bytes after its last tensor", file_size - start - end);
  }
}

std::string dump(const Json& json, int indent = -1) {
  try {
    return json.dump(indent);
  } catch (const Json::exception& error) {
    fail(ErrorCode::kUnsupported, "safetensors needs names and metadata in UTF-8: {}",
         error.what());
  }
}

}  // namespace

Header read_header(const ReadableFile& file) {
  const Bytes start = read_bytes(file, 0, std::min<std::int64_t>(file.size(), 32));
  refuse_lfs_pointer(start);
  if (file.size() < kLengthBytes) fail(ErrorCode::kCorrupt, "it has only {} bytes", file.size());
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail(ErrorCode::kUnsupported,
         "it is not a safetensors file: its header would have {} bytes, and the limit is {}",
         length, kMaxJsonBytes);
  }
  const auto data_start = static_cast<std::int64_t>(kLengthBytes + length);
  if (data_start > file.size()) fail(ErrorCode::kCorrupt, "it is cut short within its header");

  Header header;
  const Json json = parse_object(read_bytes(file, kLengthBytes, data_start - kLengthBytes));
  for (const auto& item : json.items()) {
    if (item.key() != kMetadataName) {
      header.tensors.push_back(about([&] { return abbreviate(quote(item.key())); },
                                     [&] { return decode_tensor(item.key(), item.value()); }));
    } else if (!item.value().is_null()) {
      header.metadata = text_map(item.value(), kMetadataName);
    }
  }
  place_tensors(header.tensors, data_start, file.size());
  return header;
}

Bytes encode_header(const Header& header) {
  Json json = {{kMetadataName, header.metadata}};
  std::int64_t offset = 0;
  for (const Tensor& tensor : header.tensors) {
    const std::int64_t end = offset + byte_size(tensor.dtype, tensor.shape);
    json[tensor.name] = {{"dtype", to_string(tensor.dtype)},
                         {"shape", tensor.shape},
                         {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = dump(json);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const std::uint64_t length = text.size();
  if (length > kMaxJsonBytes) {
    fail(ErrorCode::kUnsupported, "{} tensors are too many for one safetensors header",
         header.tensors.size());
  }
  check_size(text);
  Bytes bytes(kLengthBytes + length);
  std::memcpy(bytes.data(), &length, kLengthBytes);
  std::memcpy(bytes.data() + kLengthBytes, text.data(), length);
  return bytes;
}

TextMap decode_weight_map(ByteSpan index) {
  refuse_lfs_pointer(index);
  return text_map(member(parse_object(index), "weight_map"), "weight_map");
}

Bytes encode_weight_map(const TextMap& weight_map, std::int64_t total_size) {
  const std::string text =
      dump({{"metadata", {{"total_size", total_size}}}, {"weight_map", weight_map}}, 2) + "\n";
  const ByteSpan bytes = bytes_of(text);
  return {bytes.begin(), bytes.end()};
}

}  // namespace shardkeep::safetensors
