#include "storage/files.h"

#include <algorithm>
#include <random>

#include "base/errors.h"

namespace shardkeep {

Bytes read_bytes(const ReadableFile& file, std::int64_t offset, std::int64_t length) {
  Bytes bytes(length);
  file.read(offset, bytes);
  return bytes;
}

Bytes read_file(Storage& storage, const Path& path, std::int64_t max_bytes) {
  const auto file = storage.open(path);
  if (file->size() > max_bytes) {
    fail(ErrorCode::kUnsupported, "{} has {} bytes, and the limit for such a file is {}",
         quote(path), file->size(), max_bytes);
  }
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

void write_file(Storage& storage, const Path& path, ByteSpan bytes) {
  const auto file = storage.create(path);
  append_bytes(*file, bytes);
  file->sync();
  file->close();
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

std::vector<Path> make_folders(Storage& storage, const Path& folder) {
  if (const auto status = storage.status(folder)) {
    if (status->is_folder) return {};
    fail(ErrorCode::kAlreadyExists, "{} exists and is not a folder", quote(folder));
  }
  const Path parent = parent_of(folder);
  std::vector<Path> made = parent == folder ? std::vector<Path>() : make_folders(storage, parent);
  if (storage.make_folder(folder)) made.insert(made.begin(), folder);
  return made;
}

void sync_parents(Storage& storage, const std::vector<Path>& paths) {
  for (const Path& path : paths) storage.sync_folder(parent_of(path));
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
