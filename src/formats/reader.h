#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "formats/batch.h"
#include "plan/entry.h"

namespace shardkeep {

class MemoryLease;

/// A stored piece, and the memory that wants parts of it. The piece of a value is read as a run of
/// U8, with Reader::bytes_of_value in place of its box.
struct Fetch {
  const Key* key = nullptr;  ///< For error messages.
  DType dtype = DType::kU8;  ///< As stored.
  Piece piece;
  std::vector<BoxView> targets;  ///< Each overlaps the piece, and may reach beyond it.
};

/// Yields blocks that cover all that a list of fetches wants, and checks them if the format can.
/// Block::item is a position in the list.
class Scan : public Batcher, public Source {
 public:
  /// Where the bytes of a scan through mappings are.
  enum class Residence : std::uint8_t { kInCache, kOnDisk };

  /// Before the first batch: turns to reading past the cache, if that promises to be faster, and
  /// says whether it did. Batches are then worth making long, and `fill` may return fences.
  virtual bool try_direct_io() { return false; }

  /// In place of that: turns to reading through mappings, on the same terms. If it
  /// `may_go_direct`, it does so where the cache does not keep up with the disk.
  virtual std::optional<Residence> try_mapping(bool /*may_go_direct*/) { return std::nullopt; }

  /// Before the first batch, and after those two: lets `fill` copy blocks straight to their targets
  /// while it checks them. So when it throws for a wrong checksum, a target may hold damaged bytes.
  virtual void allow_in_place(MemoryLease& /*lease*/) {}
};

/// The data of an open checkpoint, in any format. Thread-safe.
class Reader {
 public:
  virtual ~Reader() = default;

  /// `piece`, which is that of a value, with a box that has one element for each byte.
  virtual Piece bytes_of_value(const Piece& piece) = 0;

  /// `fetches` must outlive the scan.
  virtual std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) = 0;

  /// Fills the targets of `fetches` on this thread, by way of 2 * kMaxBlockBytes of `space`. They
  /// must be host buffers of ours, since bytes may land in them before they are checked.
  virtual void read(const std::vector<Fetch>& fetches, std::span<std::byte> space);

  /// Where each request takes a round trip, these two fetch together what the calls below will
  /// need: first for all the files, and then for `fetches`. Each calls `tick` as a sign of life.
  virtual void open_ahead(const std::function<void()>& /*tick*/) {}
  virtual void check_ahead(const std::vector<Fetch>& /*fetches*/,
                           const std::function<void()>& /*tick*/) {}

  /// Throws if `fetch` is bound to fail, as far as can be told without reading tensor data.
  virtual void check(const Fetch& /*fetch*/) {}

  /// The shape of the chunks that are read whole, if the piece of `fetch` has any.
  virtual std::optional<Dims> chunk_shape(const Fetch& /*fetch*/) { return std::nullopt; }

  /// Lets scans yield bytes that are not yet checked, where that saves reading them twice. It is
  /// for a caller that shows them to nobody until `finish_checks` has returned. Neither is
  /// thread-safe.
  virtual void postpone_checks() {}
  virtual void finish_checks() {}

  /// Whether something that was read lacked the checksum that its format can have.
  virtual bool has_met_unchecked() const { return false; }

  /// Checks the stored bytes that belong to no piece, and returns what is wrong with them.
  virtual std::vector<std::string> check_remainder() { return {}; }
};

/// One box within the piece of `fetch` that has all that it wants.
Box wanted_box(const Fetch& fetch);

/// The positions of `fetches` in the order in which their pieces lie in storage.
std::vector<std::size_t> storage_order(const std::vector<Fetch>& fetches);

}  // namespace shardkeep
