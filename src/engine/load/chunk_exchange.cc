#include "engine/load/chunk_exchange.h"

#include <algorithm>
#include <iterator>

#include "tensor/packing.h"

namespace shardkeep {
namespace {

/// Chunks are shared only within so many consecutive ranks, which bounds the peers of each.
constexpr int kRanksPerBlock = 64;

/// Less than this for each rank is quicker to read again than to pass on.
constexpr std::int64_t kTolerableExcess = 8 << 20;

/// The rank that drew the lowest lot reads.
struct Lot {
  static auto fields(auto& self) { return std::tie(self.number, self.rank); }
  void merge(Lot later) {
    if (later.number < number) *this = later;
  }

  std::uint64_t number = 0;
  int rank = 0;
};

struct PartRequest {
  static auto fields(auto& self) { return std::tie(self.band, self.box, self.dtype); }

  Digest band;
  Box box;
  DType dtype = DType::kU8;  ///< The reader casts to it.
};

/// The chunks of `piece` that `box` touches.
Box chunks_around(const Box& box, const Box& piece, const Dims& chunk) {
  Box around = box;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    const std::int64_t corner = piece.offset[axis];
    const std::int64_t end = corner + round_up(box.end(axis) - corner, chunk[axis]);
    around.offset[axis] -= (box.offset[axis] - corner) % chunk[axis];
    around.extent[axis] = std::min(end, piece.end(axis)) - around.offset[axis];
  }
  return around;
}

/// `box`, cut where it is shorter than a chunk and yet reaches into a second one.
std::vector<Box> cut_at_chunks(const Box& box, const Box& piece, const Dims& chunk) {
  const Box around = chunks_around(box, piece, chunk);
  Dims cell = around.extent;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    if (box.extent[axis] < chunk[axis]) cell[axis] = chunk[axis];
  }
  const Grid cells(around, cell);
  std::vector<Box> parts;
  parts.reserve(cells.size());
  for (std::int64_t i = 0; i < cells.size(); ++i) parts.push_back(*intersect(box, cells.cell(i)));
  return parts;
}

bool is_thin(const Box& box, DType dtype, const Box& piece, const Dims& chunk) {
  return 2 * volume(box.extent) <= volume(chunks_around(box, piece, chunk).extent) &&
         byte_size(dtype, box.extent) <= kMaxBlockBytes;
}

/// The chunks of `piece` that lie wholly in `box`.
std::optional<Box> chunks_within(const Box& box, const Box& piece, const Dims& chunk) {
  Box within = box;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    const std::int64_t corner = piece.offset[axis];
    std::int64_t end = box.end(axis);
    if (end < piece.end(axis)) end -= (end - corner) % chunk[axis];
    within.offset[axis] = corner + round_up(box.offset[axis] - corner, chunk[axis]);
    within.extent[axis] = end - within.offset[axis];
    if (within.extent[axis] <= 0) return std::nullopt;
  }
  return within;
}

}  // namespace

// The rest must do for move_flows: scratch space, and a buffer each way.
std::size_t ChunkExchange::room_in(const Staging& staging) {
  const std::int64_t size = std::ssize(staging.memory);
  return std::min(size / 2, size - staging.scratch_bytes - 2 * kMaxBlockBytes) / kAlignment *
         kAlignment;
}

void ChunkExchange::survey(std::size_t position, const Fetch& fetch,
                           std::optional<Dims> chunk_shape) {
  if (!chunk_shape) return;
  bool may_share = false;
  for (const BoxView& target : fetch.targets) {
    const Box box = *intersect(target.box, fetch.piece.box);
    const Box read = chunks_around(box, fetch.piece.box, *chunk_shape);
    const std::int64_t wanted = byte_size(fetch.dtype, box.extent);
    excess_ += byte_size(fetch.dtype, read.extent) - wanted - (shares_edges_ ? wanted / 8 : wanted);
    may_share = may_share || (shares_edges_ && read != box) ||
                is_thin(box, target.view.dtype, fetch.piece.box, *chunk_shape);
  }
  if (may_share) chunk_shapes_.emplace(position, *std::move(chunk_shape));
}

void ChunkExchange::plan(std::vector<Fetch>& fetches, const Router& router, ProcessGroup& group,
                         const Staging& staging) {
  const std::int64_t tolerable = shares_edges_ ? kMaxBlockBytes : kTolerableExcess;
  const bool pays = static_cast<std::int64_t>(group.sum(excess_ - tolerable)) > 0;
  Bands bands = pays ? take_shared_parts(fetches, group.rank()) : Bands();
  chunk_shapes_.clear();
  if (!pays) return;

  std::vector<Packet<Lot>> lots;
  lots.reserve(bands.size());
  for (const auto& [name, band] : bands)
    lots.push_back({name, {wire::digest(name, group.rank()).low, group.rank()}});
  auto next = bands.begin();
  for (const Reduced<Lot>& draw : router.reduce_by_key(std::move(lots))) {
    next->second.reader = draw.total.rank;
    if (draw.count == 1) fetches.push_back(std::move(next->second.fetch));
    next = draw.count == 1 ? bands.erase(next) : std::next(next);
  }
  schedule(bands, group, staging);
  rounds_.resize(~group.least(~rounds_.size(), {}));
  for (Round& each : rounds_) each.flows.held = room_in(staging);
}

std::vector<Box> ChunkExchange::cut_off_shared(std::optional<Box>& box, DType dtype,
                                               const Box& piece, const Dims& chunk) const {
  const Box all = *box;
  if (!shares_edges_ || byte_size(dtype, chunk) > kMaxBlockBytes) {
    if (!is_thin(all, dtype, piece, chunk)) return {};
    box.reset();
    return cut_at_chunks(all, piece, chunk);
  }
  box = chunks_within(all, piece, chunk);
  const Grid chunks(piece, chunk);
  std::vector<Box> parts;
  for (const Box& edge : box ? subtract(all, *box) : std::vector{all}) {
    for (const std::int64_t number : chunks.overlapping(edge))
      parts.push_back(*intersect(edge, chunks.cell(number)));
  }
  return parts;
}

ChunkExchange::Bands ChunkExchange::take_shared_parts(std::vector<Fetch>& fetches, int rank) const {
  Bands bands;
  for (const auto& [position, chunk] : chunk_shapes_) {
    Fetch& fetch = fetches[position];
    const Piece& piece = fetch.piece;
    for (const BoxView& target : std::exchange(fetch.targets, {})) {
      std::optional<Box> own = intersect(target.box, piece.box);
      const std::vector<Box> shared = cut_off_shared(own, target.view.dtype, piece.box, chunk);
      if (own) fetch.targets.push_back({*own, target.view_of(*own)});
      for (const Box& part : shared) {
        const Digest name =
            wire::digest(piece, chunks_around(part, piece.box, chunk), rank / kRanksPerBlock);
        const auto band = bands.try_emplace(name, Band{{fetch.key, fetch.dtype, piece, {}}}).first;
        band->second.fetch.targets.push_back({part, target.view_of(part)});
      }
    }
  }
  std::erase_if(fetches, [](const Fetch& fetch) { return fetch.targets.empty(); });
  return bands;
}

// Both ends go through the bands in the order of their names, so their flows match.
void ChunkExchange::schedule(const Bands& bands, ProcessGroup& group, const Staging& staging) {
  wire::Outbox outbox;
  std::map<int, std::vector<const View*>> awaited;  // By reader.
  for (const auto& [name, band] : bands) {
    if (band.reader == group.rank()) continue;
    for (const BoxView& target : band.fetch.targets) {
      outbox.send(band.reader, PartRequest{name, target.box, target.view.dtype});
      awaited[band.reader].push_back(&target.view);
    }
  }
  std::multimap<Digest, std::pair<int, PartRequest>> requests;
  wire::for_each<PartRequest>(group.exchange(outbox.take()),
                              [&](int peer, const PartRequest& request) {
                                requests.emplace(request.band, std::pair(peer, request));
                              });

  const std::span room = staging.memory.last(room_in(staging));
  wire::Outbox replies;
  std::size_t number = 0;
  std::int64_t used = 0;
  const Band* last = nullptr;
  for (const auto& [name, from] : requests) {
    const auto& [peer, request] = from;
    const Band& band = bands.at(name);
    const std::int64_t bytes = byte_size(request.dtype, request.box.extent);
    const bool overflows = used + bytes > std::ssize(room);
    if (overflows) {
      ++number;
      used = 0;
    }
    std::vector<Fetch>& reads = round(number).fetches;
    if (&band != last || overflows) reads.push_back(band.fetch);
    if (&band == last && overflows) reads.back().targets.clear();  // This rank has its own parts.
    last = &band;
    const View held = dense_view(&room[used], request.dtype, request.box.extent);
    used += round_up(bytes, alignof(std::max_align_t));
    reads.back().targets.push_back({request.box, held});
    round(number).flows.sends.push_back({peer, held});
    replies.send(peer, number);
  }

  std::map<int, std::size_t> answered;  // By reader.
  wire::for_each<std::size_t>(
      group.exchange(replies.take()), [&](int reader, std::size_t in_round) {
        round(in_round).flows.receives.push_back({reader, *awaited[reader].at(answered[reader]++)});
      });
}

ChunkExchange::Round& ChunkExchange::round(std::size_t number) {
  if (number >= rounds_.size()) rounds_.resize(number + 1);
  return rounds_[number];
}

}  // namespace shardkeep
