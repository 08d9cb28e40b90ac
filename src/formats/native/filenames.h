#pragma once

// Every file name of a checkpoint is made here.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep::native {

inline constexpr std::string_view kManifestName = "manifest";

/// On some mounts, this stands in for the manifest while that is being committed.
inline constexpr std::string_view kSpareName = "manifest.new";

std::string data_name(std::string_view save_id, std::uint64_t file_id);
std::string index_name(std::string_view save_id, int part);

/// The manifest's name until it is committed.
std::string pending_manifest_name(std::string_view save_id);

/// A file that the save keeps locked while it is under way.
std::string claim_name(std::string_view save_id);

/// A file that a Manager adds after the commit, so that a manifest that is lost can be told
/// from one that was never written.
std::string commit_marker_name(std::string_view save_id);
bool is_commit_marker(std::string_view name);

/// An empty file that is there while the files of the save are being removed, so that a removal
/// that was cut short can be told from a copy that is under way.
std::string tombstone_name(std::string_view save_id);
bool is_tombstone(std::string_view name);

bool is_save_id(std::string_view text);

/// The save that `name` belongs to, if it is one of the six kinds above.
std::optional<std::string> save_id_of(std::string_view name);

/// The folder of a step of a run.
std::string step_name(std::int64_t step);

/// The number in such a name, or in one that trainers give their steps, such as "checkpoint-500"
/// or "step_0500".
std::optional<std::int64_t> step_of(std::string_view name);

}  // namespace shardkeep::native
