#include "formats/native/filenames.h"

#include <fmt/core.h>

#include <charconv>
#include <memory>

namespace shardkeep::native {
namespace {

constexpr std::size_t kIdLength = 32;
constexpr std::string_view kDigits = "0123456789";

bool consists_of(std::string_view text, std::string_view letters) {
  return !text.empty() && text.find_first_not_of(letters) == std::string_view::npos;
}

}  // namespace

std::string data_name(std::string_view save_id, std::uint64_t file_id) {
  return fmt::format("data-{}-{}", save_id, file_id);
}

std::string index_name(std::string_view save_id, int part) {
  return fmt::format("index-{}-{}", save_id, part);
}

std::string pending_manifest_name(std::string_view save_id) {
  return fmt::format("pending-{}-0", save_id);
}

std::string claim_name(std::string_view save_id) { return fmt::format("claim-{}-0", save_id); }

std::string commit_marker_name(std::string_view save_id) {
  return fmt::format("committed-{}-0", save_id);
}

bool is_commit_marker(std::string_view name) {
  return name.starts_with("committed-") && save_id_of(name);
}

std::string tombstone_name(std::string_view save_id) {
  return fmt::format("tombstone-{}-0", save_id);
}

bool is_tombstone(std::string_view name) {
  return name.starts_with("tombstone-") && save_id_of(name);
}

bool is_save_id(std::string_view text) {
  return text.size() == kIdLength && consists_of(text, "0123456789abcdef");
}

std::optional<std::string> save_id_of(std::string_view name) {
  for (const std::string_view prefix :
       {"data-", "index-", "pending-", "claim-", "committed-", "tombstone-"}) {
    if (!name.starts_with(prefix) || name.size() <= prefix.size() + kIdLength) continue;
    const std::string_view id = name.substr(prefix.size(), kIdLength);
    const std::string_view rest = name.substr(prefix.size() + kIdLength);
    if (is_save_id(id) && rest[0] == '-' && consists_of(rest.substr(1), kDigits)) {
      return std::string(id);
    }
  }
  return std::nullopt;
}

std::string step_name(std::int64_t step) { return fmt::format("step-{}", step); }

std::optional<std::int64_t> step_of(std::string_view name) {
  for (const std::string_view prefix : {"step-", "step_", "checkpoint-", "checkpoint_"}) {
    if (!name.starts_with(prefix) || !consists_of(name.substr(prefix.size()), kDigits)) continue;
    std::int64_t step = 0;
    const auto parsed = std::from_chars(&name[prefix.size()], std::to_address(name.end()), step);
    if (parsed.ec == std::errc()) return step;
  }
  return std::nullopt;
}

}  // namespace shardkeep::native
