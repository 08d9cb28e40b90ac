#pragma once

// Pieces, and the compact form of a regular grid of them.

#include <cstdint>
#include <functional>
#include <tuple>
#include <vector>

#include "tensor/box_index.h"

namespace shardkeep {

/// A box as stored.
struct Piece {
  static auto fields(auto& self) { return std::tie(self.box, self.file, self.ordinal); }
  std::strong_ordering operator<=>(const Piece&) const = default;

  Box box;
  std::uint64_t file = 0;
  std::uint64_t ordinal = 0;  ///< Finds the piece in its file, in a way that the format defines.
};

/// Pieces of one shape that fill a box: a first one, and then all so far repeated, again and again.
struct Run {
  /// `count` copies side by side along `axis`. Each adds the steps, modulo 2^64, to the one before.
  struct Repeat {
    static auto fields(auto& self) {
      return std::tie(self.axis, self.count, self.file_step, self.ordinal_step);
    }
    std::strong_ordering operator<=>(const Repeat&) const = default;

    std::size_t axis = 0;
    std::int64_t count = 1;
    std::uint64_t file_step = 0;
    std::uint64_t ordinal_step = 0;
  };

  static auto fields(auto& self) { return std::tie(self.first, self.repeats); }

  /// The box that it fills.
  Box hull() const;

  /// Calls `visit` with those of its pieces that overlap `box`.
  void find(const Box& box, const std::function<void(const Piece&)>& visit) const;

  Piece first;
  std::vector<Repeat> repeats = {};
};

std::int64_t count_pieces(const std::vector<Run>& runs);
std::vector<Piece> pieces_of(const std::vector<Run>& runs);
std::vector<Box> hulls_of(const std::vector<Run>& runs);

/// The same pieces in fewer runs. A grid whose files and ordinals go up in steps becomes one.
std::vector<Run> compact(std::vector<Run> runs);

/// Finds the pieces that overlap a box, without looking at the others.
class RunIndex {
 public:
  /// `runs` must outlive the index.
  explicit RunIndex(const std::vector<Run>& runs)
      : runs_(runs), hulls_(hulls_of(runs)), index_(pointers_to(hulls_)) {}
  RunIndex(const RunIndex&) = delete;
  RunIndex& operator=(const RunIndex&) = delete;

  std::vector<Piece> overlapping(const Box& box) const;

 private:
  const std::vector<Run>& runs_;
  const std::vector<Box> hulls_;
  const BoxIndex index_;
};

}  // namespace shardkeep
