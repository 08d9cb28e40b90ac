#pragma once

#include <cstdint>
#include <vector>

#include "formats/native/footer.h"

namespace shardkeep::native {

/// A footer as a reader keeps it. The layers of a model have the same few shapes, and each is kept
/// once, so a piece takes a third of what it does in the file.
class PackedFooter {
 public:
  struct Shapes {
    std::strong_ordering operator<=>(const Shapes&) const = default;

    Dims extent;
    Dims chunk_shape;
  };

  struct Found {
    const Shapes* shapes;
    std::int64_t first_chunk;
  };

  explicit PackedFooter(Footer footer);

  /// Throws kCorrupt if there is no such piece.
  Found find(std::uint64_t ordinal) const;

  const std::vector<StoredRange>& pages() const { return rest_.pages; }
  std::int64_t chunks_per_page() const { return rest_.chunks_per_page; }
  std::int64_t chunks_in(std::int64_t page) const { return rest_.chunks_in(page); }

  /// About how many bytes it takes.
  std::int64_t memory() const;

 private:
  struct Row {
    std::uint64_t ordinal;
    std::int64_t first_chunk;
    std::size_t shapes;
  };

  std::vector<Row> rows_;  ///< By ascending ordinal.
  std::vector<Shapes> shapes_;
  Footer rest_;  ///< Without its pieces.
};

}  // namespace shardkeep::native
