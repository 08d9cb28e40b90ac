#pragma once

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
    const Entry* entry = nullptr;
    Dims stack = {};  ///< Its indices on the axes before that of the rows.
    std::int64_t first = 0;
  };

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
  void copy(const Rows& to, const Rows& from, std::int64_t count);
  void copy(const Entry& to, const Entry& from, const BoxMap& map);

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
