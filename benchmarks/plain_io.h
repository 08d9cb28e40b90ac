#pragma once

// The limit that Shardkeep is measured against: bare system calls on the tensors' own memory.

#include <filesystem>
#include <span>

namespace shardkeep::bench {

/// Writes and syncs. `bytes` are whole pages.
void plain_write(const std::filesystem::path& file, std::span<const std::byte> bytes, bool direct);
void plain_read(const std::filesystem::path& file, std::span<std::byte> bytes, bool direct);

bool allows_direct_io(const std::filesystem::path& folder);

/// Drops every file under `folder` from the page cache.
void evict(const std::filesystem::path& folder);

}  // namespace shardkeep::bench
