#include "formats/safetensors/header.h"

#include <algorithm>
#include <cstring>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "formats/damage.h"
#include "storage/files.h"
#include "tensor/packing.h"

namespace shardkeep::safetensors {
namespace {

using hub::counts_in;
using hub::Json;
using hub::kMaxJsonBytes;

constexpr std::int64_t kLengthBytes = 8;

/// With the offset counted from the start of the data.
Tensor decode_tensor(const std::string& name, const Json& json) {
  const Json& dtype_name = hub::member(json, "dtype");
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

}  // namespace

Header read_header(const ReadableFile& file) {
  const Bytes start = read_start(file);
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
  const Json json = hub::parse_object(read_bytes(file, kLengthBytes, data_start - kLengthBytes));
  for (const auto& item : json.items()) {
    if (item.key() != kMetadataName) {
      header.tensors.push_back(about([&] { return abbreviate(quote(item.key())); },
                                     [&] { return decode_tensor(item.key(), item.value()); }));
    } else if (!item.value().is_null()) {
      header.metadata = hub::text_map(item.value(), kMetadataName);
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
  std::string text = hub::dump(json);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const std::uint64_t length = text.size();
  if (length > kMaxJsonBytes) {
    fail(ErrorCode::kUnsupported, "{} tensors are too many for one safetensors header",
         header.tensors.size());
  }
  hub::check_json_size(text);
  Bytes bytes(kLengthBytes + length);
  std::memcpy(bytes.data(), &length, kLengthBytes);
  std::memcpy(bytes.data() + kLengthBytes, text.data(), length);
  return bytes;
}

}  // namespace shardkeep::safetensors
