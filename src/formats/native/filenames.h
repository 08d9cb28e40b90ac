#pragma once

// Every file name of a checkpoint is made here.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep::native {

inline constexpr std::string_view kManifestName = "manifest";

std::string data_name(std::string_view save_id, std::uint64_t file_id);
std::string index_name(std::string_view save_id, int part);

/// The manifest's name until it is committed.
std::string pending_manifest_name(std::string_view save_id);

bool is_save_id(std::string_view text);

/// The save that `name` belongs to, if it is one of the three kinds above.
std::optional<std::string> save_id_of(std::string_view name);

}  // namespace shardkeep::native
