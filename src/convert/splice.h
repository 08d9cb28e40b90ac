#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "formats/checkpoint.h"
#include "tensor/box_map.h"

namespace shardkeep {

/// A part of the tensor `from` that is a part of the tensor `to`.
struct Splice {
  Key from;
  Dims from_shape;
  Key to;
  Dims to_shape;
  BoxMap map;
};

/// Leaves `checkpoint` with just the tensors that `splices` lead to, which they must cover.
void apply_splices(Checkpoint& checkpoint, const std::vector<Splice>& splices);

/// Makes a checkpoint whose tensors are put together from boxes of another's. Nothing is read.
class Splicer {
 public:
  /// Some of the rows of one matrix or vector, which may be part of a stack of them.
  struct Rows {
    /// That of the rows.
    std::size_t axis() const { return is_transposed ? entry->shape.size() - 1 : stack.size(); }

    const Entry* entry = nullptr;
    Dims stack = {};  ///< Its indices on the axes before those of the matrix.
    std::int64_t first = 0;
    bool is_transposed = false;  ///< Whether the rows are stored as columns.
  };

  /// Gives a box of one of the source's tensors, dense and row-major. Thread-safe.
  using BoxReader = std::function<Bytes(const Entry&, const Box&)>;

  /// Fills a dense block of at most kMaxBlockBytes. It must be thread-safe.
  using Computation = std::function<void(const BoxView&)>;

  static BoxMap map_rows(const Rows& to, const Rows& from, std::int64_t count);

  /// It takes the entries and the reader of `checkpoint`, which `finish` gives new ones.
  explicit Splicer(Checkpoint& checkpoint);
  Splicer(const Splicer&) = delete;
  Splicer& operator=(const Splicer&) = delete;
  ~Splicer();

  const Entries& source() const;
  bool has(const std::string& name) const { return checkpoint_.entries.contains(name); }

  /// Returns the new tensor. If there is one by that name, it must be of this dtype and shape.
  const Entry& declare(const std::string& name, DType dtype, const Dims& shape);

  /// `to` is of a declared tensor, and `from` of one of the source's.
  void copy(const Entry& to, const Entry& from, const BoxMap& map);

  /// For a box of a declared tensor that is no mere copy. It is worked out when it is read.
  void compute(const Entry& to, const Box& box, Computation computation);

  /// It, and the entries of `source`, last as long as the reader that `finish` makes.
  BoxReader box_reader() const;

  /// `twin` must be complete.
  void tie(const std::string& name, const std::string& twin);

  void set(const std::string& name, const Value& value);

  /// Throws kCorrupt unless each tensor has been covered exactly once.
  void finish();

 private:
  class SplicedReader;

  Checkpoint& checkpoint_;
  std::unique_ptr<SplicedReader> reader_;
};

}  // namespace shardkeep
