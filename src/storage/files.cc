#include "storage/files.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "base/errors.h"

namespace shardkeep {

void seal(Bytes& bytes) {
  const std::uint64_t sum = checksum(bytes);
  const ByteSpan trailer = std::as_bytes(std::span(&sum, 1));
  bytes.insert(bytes.end(), trailer.begin(), trailer.end());
}

bool is_sealed(ByteSpan bytes) {
  std::uint64_t sum = 0;
  if (bytes.size() < sizeof sum) return false;
  std::memcpy(&sum, bytes.last(sizeof sum).data(), sizeof sum);
  return checksum(bytes.first(bytes.size() - sizeof sum)) == sum;
}

void check_file_size(const Path& path, std::int64_t bytes, std::int64_t max_bytes) {
  if (bytes <= max_bytes) return;
  fail(ErrorCode::kUnsupported, "{} has {} bytes, and the limit for such a file is {}", quote(path),
       bytes, max_bytes);
}

Bytes read_bytes(const ReadableFile& file, std::int64_t offset, std::int64_t length) {
  Bytes bytes(length);
  file.read(offset, bytes);
  return bytes;
}

Bytes read_file(Storage& storage, const Path& path, std::int64_t max_bytes) {
  const auto file = storage.open(path, std::min<std::int64_t>(max_bytes, 1 << 20));
  check_file_size(path, file->size(), max_bytes);
  return read_bytes(*file, 0, file->size());
}

void append_bytes(WritableFile& file, ByteSpan bytes) { file.append({&bytes, 1}); }

void append_file(WritableFile& file, const ReadableFile& from, std::span<std::byte> buffer,
                 const std::function<void(std::int64_t)>& moved) {
  for (std::int64_t done = 0; done < from.size(); done += std::ssize(buffer)) {
    buffer = buffer.first(std::min(std::ssize(buffer), from.size() - done));
    from.read(done, buffer);
    append_bytes(file, buffer);
    moved(std::ssize(buffer));
  }
}

void write_file(Storage& storage, const Path& path, ByteSpan bytes, const NewFile& options) {
  const auto file = storage.create(path, options);
  append_bytes(*file, bytes);
  file->finish();
}

std::vector<std::string> sorted_names(Storage& storage, const Path& folder) {
  std::vector<std::string> names;
  storage.list(folder, [&](const std::string& name) { names.push_back(name); });
  std::ranges::sort(names);
  return names;
}

bool has_name(Storage& storage, const Path& folder, bool (*matches)(const std::string&)) {
  bool found = false;
  storage.list(folder, [&](const std::string& name) { found = found || matches(name); });
  return found;
}

bool is_plain_folder(Storage& storage, const Path& path) {
  const auto status = storage.status(path);
  return status && status->is_folder && !status->is_link;
}

Path parent_of(const Path& path) {
  const Path parent = (path.has_filename() ? path : path.parent_path()).parent_path();
  return parent.empty() ? "." : parent;
}

bool is_folder_or_free(Storage& storage, const Path& path) {
  const auto status = storage.status(path);
  if (status && !status->is_folder)
    fail(ErrorCode::kAlreadyExists, "{} exists and is not a folder", quote(path));
  return status.has_value();
}

// A remote storage copies first, and a request that has had no reply may yet be served.
bool may_have_moved(Storage& storage, const Path& from, const Error& error) {
  if (error.code() == ErrorCode::kAlreadyExists || error.code() == ErrorCode::kUnsupported)
    return false;
  bool is_still_there = false;
  error_from([&] { is_still_there = !storage.profile(from).is_remote && storage.status(from); });
  return !is_still_there;
}

void remove_quietly(Storage& storage, const std::vector<Path>& paths) {
  for (const Path& path : paths) error_from([&] { storage.remove(path); });
}

bool stays_in_folder(std::string_view name) {
  const Path path = name;
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::none_of(path.begin(), path.end(), [](const Path& part) { return part == ".."; });
}

std::string random_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

}  // namespace shardkeep
