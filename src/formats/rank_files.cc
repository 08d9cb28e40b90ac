#include "formats/rank_files.h"

#include <algorithm>
#include <regex>
#include <string>
#include <vector>

#include "base/errors.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep {
namespace {

/// `name` without the numbers of its rank, or empty if it has none. Megatron appends the pipeline
/// and expert ranks to the first, and DeepSpeed's pipelines number their files by layer too.
std::string without_rank(const std::string& name) {
  static const std::regex number(
      R"(mp_rank_\d+(_\d{3})*|rank[-_]?\d+|^consolidated\.\d+|^layer_\d+-model_\d+)");
  return std::regex_search(name, number) ? std::regex_replace(name, number, "/") : "";
}

/// A set has a rank 0, which lora-rank8 and lora-rank16 do not.
bool has_rank_zero(const std::string& name) {
  static const std::regex zero(R"((rank[-_]?|^consolidated\.|-model_)0+(?!\d))");
  return std::regex_search(name, zero);
}

std::optional<Path> find_peer(Storage& storage, const Path& path) {
  const std::string name = path.filename();
  const std::string stem = without_rank(name);
  if (stem.empty()) return {};
  std::vector<std::string> set;
  error_from([&] { set = sorted_names(storage, parent_of(path)); });  // It may forbid listing.
  std::erase_if(set, [&](const std::string& other) { return without_rank(other) != stem; });
  if (set.size() < 2 || std::ranges::none_of(set, has_rank_zero)) return {};
  return path.parent_path() / set[set[0] == name ? 1 : 0];
}

}  // namespace

std::optional<Path> find_other_ranks_file(Storage& storage, const Path& file) {
  const Path path = normal_path(absolute_path(file));
  if (auto peer = find_peer(storage, path)) return peer;
  const auto folder = find_peer(storage, path.parent_path());
  if (!folder || !storage.status(*folder / path.filename())) return {};
  return *folder / path.filename();
}

void require_rank_files(const Path& folder, const std::set<std::string>& present,
                        std::int64_t count,
                        const std::function<std::string(std::int64_t)>& name_of) {
  constexpr int kShown = 8;
  check_limit("ranks", count, 1 << 20);
  std::int64_t missing = 0;
  std::string names;
  for (std::int64_t rank = 0; rank < count; ++rank) {
    const std::string name = name_of(rank);
    if (present.contains(name) || ++missing > kShown) continue;
    names += (names.empty() ? "" : ", ") + quote(name);
  }
  if (missing == 0) return;
  fail(ErrorCode::kCorrupt, "{} is incomplete: of {} files it lacks {}{}", quote(folder), count,
       names, missing > kShown ? fmt::format(" and {} more", missing - kShown) : "");
}

void refuse_mixture(const Path& first, const Path& second, std::string_view difference) {
  fail(ErrorCode::kMismatch, "{} and {} are not from the same save: {}", quote(first),
       quote(second), difference);
}

}  // namespace shardkeep
