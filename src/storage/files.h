#pragma once

// Everyday tasks on any Storage.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/error.h"
#include "shardkeep/value.h"
#include "storage/storage.h"

namespace shardkeep {

/// How the names of an export's files start until they are complete.
inline constexpr std::string_view kDraftPrefix = "draft-";

/// No file that is committed is longer.
inline constexpr std::int64_t kMaxCommittedBytes = 32 << 20;

/// Appends the checksum of `bytes` to them, by which a torn file is told from a whole one.
void seal(Bytes& bytes);
bool is_sealed(ByteSpan bytes);

/// Throws kUnsupported if a file of `bytes` is longer than `max_bytes`.
void check_file_size(const Path& path, std::int64_t bytes, std::int64_t max_bytes);

Bytes read_bytes(const ReadableFile& file, std::int64_t offset, std::int64_t length);

/// Throws kUnsupported if the file is longer than `max_bytes`.
Bytes read_file(Storage& storage, const Path& path, std::int64_t max_bytes);

void append_bytes(WritableFile& file, ByteSpan bytes);

/// Appends all of `from` through `buffer`, and tells `moved` of the bytes of each step.
void append_file(WritableFile& file, const ReadableFile& from, std::span<std::byte> buffer,
                 const std::function<void(std::int64_t)>& moved);

/// Creates, writes and finishes.
void write_file(Storage& storage, const Path& path, ByteSpan bytes, const NewFile& options = {});

std::vector<std::string> sorted_names(Storage& storage, const Path& folder);

bool has_name(Storage& storage, const Path& folder, bool (*matches)(const std::string&));

/// Whether `path` is a folder, and not a link to one.
bool is_plain_folder(Storage& storage, const Path& path);

/// The folder that has `path` in it; "." for a bare name.
Path parent_of(const Path& path);

/// Whether there is a folder at `path`. Throws kAlreadyExists if there is something else.
bool is_folder_or_free(Storage& storage, const Path& path);

/// Whether Storage::move may have given `from` its new name, although it threw `error`.
bool may_have_moved(Storage& storage, const Path& from, const Error& error);

/// For cleaning up after an error, which must not be replaced by another.
void remove_quietly(Storage& storage, const std::vector<Path>& paths);

/// Whether a name that was read from a file stays below the folder it is joined to.
bool stays_in_folder(std::string_view name);

/// 128 random bits as 32 hexadecimal digits.
std::string random_id();

}  // namespace shardkeep
