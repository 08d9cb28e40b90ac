#include "engine/pipeline/workspace.h"

#include <algorithm>

namespace shardkeep {
namespace {

constexpr std::int64_t kMiB = 1 << 20;
constexpr std::int64_t kSmallestPool = 4 * kMiB;

/// A disk writes one half while the other is filled, and gains nothing from longer writes.
constexpr std::int64_t kStreamingPool = 64 * kMiB;

/// Disks and copy engines like long requests, and gain little beyond this.
constexpr std::int64_t kLargestBatch = 4 * kMiB;

/// A page fault has two reads in flight, and a disk wants many.
constexpr int kPagingThreads = 6;

/// One connection to an object store is slow, so a pool that the user has sized is put to use.
constexpr std::int64_t kUsualRequests = 7;
constexpr std::int64_t kMostRequests = 32;
constexpr std::int64_t kBesideRequests = 8 * kMiB;

/// As good as never, and still safe to add to a time point.
constexpr Duration kLongestTimeout = std::chrono::years(100);

Options resolve(Options options) {
  if (options.staging_bytes != 0 && options.staging_bytes < kSmallestPool) {
    fail(ErrorCode::kInvalidArgument, "staging_bytes is {}, and must be at least {} (4 MiB)",
         options.staging_bytes, kSmallestPool);
  }
  if (options.threads < 0) fail(ErrorCode::kInvalidArgument, "threads must not be negative");
  if (options.timeout.count() <= 0) fail(ErrorCode::kInvalidArgument, "timeout must be positive");
  options.staging_bytes = std::min(options.staging_bytes, std::size_t{1} << 48);
  options.threads = choose_threads(options.threads);
  options.timeout = std::min(options.timeout, kLongestTimeout);
  return options;
}

std::int64_t whole_pages(std::int64_t bytes) { return bytes / kAlignment * kAlignment; }

/// The end of a batch is wasted where the next chunk does not fit, so a large state has large ones.
std::int64_t batch_to_hold(std::int64_t bytes) {
  return std::clamp(whole_pages(bytes / 32), kLargestBatch, 16 * kMiB);
}

/// Allows for that waste, for the alignment of chunks, and for the batches that end early.
std::int64_t pool_to_hold(std::int64_t bytes, int threads) {
  const std::int64_t batch = batch_to_hold(bytes);
  return (divide_up(bytes + bytes / 64, batch - kMiB / 2) + 1) * batch +
         threads * Staging().scratch_bytes;
}

}  // namespace

Workspace::Workspace(std::shared_ptr<Storage> storage, const Options& options, int ranks_on_host)
    : storage_(std::move(storage)),
      chooses_threads_(options.threads == 0),
      options_(resolve(options)),
      ranks_on_host_(ranks_on_host),
      devices_(options_.timeout) {}

void Workspace::set_limits(std::size_t staging_bytes, Duration timeout) {
  const Options wanted = resolve({staging_bytes, options_.threads, timeout});
  if (wanted.staging_bytes != options_.staging_bytes) release();
  options_ = wanted;
  devices_.set_timeout(options_.timeout);
}

/// A device that has hung may wake at any time, and finish its copies into the pool.
void Workspace::shed_unsafe_pool() noexcept {
  if (devices_.take_unsettled()) pool_.abandon();
}

void Workspace::prepare(const Layout& layout) {
  shed_unsafe_pool();
  devices_.prepare(layout);
}

void Workspace::release() noexcept {
  shed_unsafe_pool();
  pool_.release();
}

/// The ranks of a host share half of what would be free if they had no pools.
std::int64_t Workspace::allowance() const {
  if (options_.staging_bytes != 0) return static_cast<std::int64_t>(options_.staging_bytes);
  std::int64_t share = kStreamingPool;  // If the system does not say.
  error_from(
      [&] { share = (host_memory().free / ranks_on_host_ + std::ssize(pool_.memory())) / 2; });
  return std::max(share, kSmallestPool);
}

std::vector<std::string> Workspace::provide_pool(std::int64_t bytes_to_hold,
                                                 std::int64_t request_bytes) {
  std::vector<std::string> warnings;
  const std::int64_t to_hold =
      bytes_to_hold > 0 ? pool_to_hold(bytes_to_hold, options_.threads) : 0;
  request_bytes_ = request_bytes;
  for_requests_ = request_bytes * (options_.staging_bytes == 0 ? kUsualRequests : kMostRequests);
  const std::int64_t wanted =
      std::max(kStreamingPool, for_requests_ + std::max(to_hold, kBesideRequests));
  const std::int64_t had = std::ssize(pool_.memory());
  if (wanted > had) {
    std::int64_t size = whole_pages(std::min(wanted, allowance()));
    // Pinning again is slow, and what is free goes up and down.
    if (size < wanted && size < had + had / 4) size = had;
    while (const auto refusal = error_from([&] { pool_.reserve(size); })) {
      if (size <= kSmallestPool) throw Error(*refusal);
      size = std::max(whole_pages(size / 2), kSmallestPool);
    }
  }
  if (options_.staging_bytes == 0 && std::ssize(pool_.memory()) < to_hold) {
    warnings.push_back(fmt::format(
        "free memory allows a pool of {} MiB for {} MiB of state, so capturing waits for storage",
        std::ssize(pool_.memory()) / kMiB, bytes_to_hold / kMiB));
  }
  const auto device = devices_.any_in_use();
  if (const auto refusal = device ? pool_.pin(device) : std::nullopt) {
    warnings.push_back(fmt::format(
        "the staging pool is not pinned, so device copies are slower: {}", refusal->what()));
  }
  return warnings;
}

Staging Workspace::stream_through(std::span<std::byte> memory, bool direct_io) const {
  Staging staging = {memory, options_.threads};
  if (direct_io || devices_.any_in_use()) {
    staging.batch_bytes =
        std::clamp(whole_pages(std::ssize(memory) / 8), kMaxBlockBytes, kLargestBatch);
    staging.pace = Staging::Pace::kDeep;
  }
  return staging;
}

Staging Workspace::staging(bool direct_io) const {
  const std::int64_t most = std::max(kStreamingPool, direct_io ? for_requests_ : 0);
  return stream_through(pool_.memory().first(std::min(std::ssize(pool_.memory()), most)),
                        direct_io);
}

Staging Workspace::staging_to_page_in() const {
  Staging result = staging(true);
  if (chooses_threads_) result.threads = kPagingThreads;
  return result;
}

bool Workspace::fits_page_cache(std::int64_t bytes) const {
  bool fits = false;  // If the system does not say.
  error_from([&] { fits = bytes <= host_memory().free / ranks_on_host_ / 2; });
  return fits;
}

/// Where the pool is too small for both, requests get up to half of it.
std::int64_t Workspace::room_for_requests(std::int64_t rest_wanted) const {
  if (request_bytes_ == 0) return 0;
  const std::int64_t size = std::ssize(pool_.memory());
  const std::int64_t room =
      std::max(size - rest_wanted, std::min(size / 2, kUsualRequests * request_bytes_));
  return std::min(room, for_requests_) / request_bytes_ * request_bytes_;
}

Staging Workspace::staging_to_write(bool direct_io) const {
  const std::int64_t for_parts = room_for_requests(kSmallestPool);
  const std::span rest = pool_.memory().subspan(for_parts);
  Staging staging =
      stream_through(rest.first(std::min(std::ssize(rest), kStreamingPool)), direct_io);
  staging.parts = pool_.memory().first(for_parts);
  return staging;
}

Staging Workspace::staging_to_hold(std::int64_t bytes) const {
  const std::int64_t for_parts = room_for_requests(pool_to_hold(bytes, options_.threads));
  const std::span rest = pool_.memory().subspan(for_parts);
  const std::int64_t eighth = whole_pages(std::ssize(rest) / 8);
  return {.memory = rest,
          .threads = options_.threads,
          .batch_bytes = std::clamp(eighth, kMaxBlockBytes, batch_to_hold(bytes)),
          .pace = Staging::Pace::kFillFirst,
          .parts = pool_.memory().first(for_parts)};
}

}  // namespace shardkeep
