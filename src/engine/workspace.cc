#include "engine/workspace.h"

#include <algorithm>

namespace shardkeep {
namespace {

constexpr std::size_t kSmallestPool = 4 << 20;
constexpr std::size_t kDefaultPool = 32 << 20;
constexpr std::size_t kLargestPool = std::size_t{1} << 48;

/// Disks and copy engines like long requests, and gain little beyond this.
constexpr std::int64_t kLargestBatch = 4 << 20;

/// As good as never, and still safe to add to a time point.
constexpr Duration kLongestTimeout = std::chrono::years(100);

Options resolve(Options options) {
  if (options.staging_bytes == 0) options.staging_bytes = kDefaultPool;
  if (options.staging_bytes < kSmallestPool) {
    fail(ErrorCode::kInvalidArgument, "staging_bytes is {}, and must be at least {} (4 MiB)",
         options.staging_bytes, kSmallestPool);
  }
  if (options.threads < 0) fail(ErrorCode::kInvalidArgument, "threads must not be negative");
  if (options.timeout.count() <= 0) fail(ErrorCode::kInvalidArgument, "timeout must be positive");
  options.staging_bytes = std::min(options.staging_bytes, kLargestPool) / kAlignment * kAlignment;
  options.timeout = std::min(options.timeout, kLongestTimeout);
  return options;
}

}  // namespace

Workspace::Workspace(std::shared_ptr<Storage> storage, const Options& options)
    : storage_(std::move(storage)), options_(resolve(options)), devices_(options_.timeout) {}

std::vector<std::string> Workspace::prepare(const Layout& layout) {
  devices_.prepare(layout);
  pool_.reserve(static_cast<std::int64_t>(options_.staging_bytes));
  const auto device = devices_.any_in_use();
  if (const auto refusal = device ? pool_.pin(device) : std::nullopt) {
    return {fmt::format("the staging pool is not pinned, so device copies are slower: {}",
                        refusal->what())};
  }
  return {};
}

Staging Workspace::staging(bool direct_io) const {
  Staging staging = {pool_.memory(), choose_threads(options_.threads)};
  if (direct_io || devices_.any_in_use()) {
    const std::int64_t eighth = std::ssize(staging.memory) / 8 / kAlignment * kAlignment;
    staging.batch_bytes = std::clamp(eighth, kMaxBlockBytes, kLargestBatch);
    staging.deep = true;
  }
  return staging;
}

}  // namespace shardkeep
