#include "convert/diff.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "convert/element_diff.h"
#include "formats/checkpoint_source.h"
#include "formats/dcp/leaves.h"
#include "tensor/grid.h"
#include "tensor/tagged.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kSlabBytes = 8 << 20;

/// A tensor, or a leaf of a value. Formats differ in how far they take values apart.
struct Leaf {
  const Entry* tensor = nullptr;
  Value value = {};
  std::string unreadable = {};
};

/// One of the two checkpoints, read a slab at a time.
class Side {
 public:
  explicit Side(const Checkpoint& checkpoint)
      : reader_(*checkpoint.reader), source_(reader_, indexes_) {
    for (const auto& [key, entry] : checkpoint.entries) {
      if (entry.kind == EntryKind::kTensor) {
        leaves[key.to_string()].push_back({&entry});
      } else if (checkpoint.unreadable.contains(key)) {
        leaves[key.to_string()].push_back({.unreadable = checkpoint.unreadable.at(key)});
      } else if (!is_bookkeeping(entry)) {
        for (auto& [name, leaf] : dcp::leaves_of(key, read_value(reader_, entry))) {
          leaves[name.to_string()].push_back({nullptr, std::move(leaf)});
        }
      }
    }
  }

  ByteSpan read(const Entry& entry, const Box& slab) {
    source_.clear();
    source_.add_tensor(entry, entry.dtype);
    Batch batch;
    batch.add({0, entry.dtype, slab}, kSlabBytes);
    buffer_.resize(std::max<std::size_t>(buffer_.size(), batch.size));
    batch.buffer = std::span(buffer_).first(batch.size);
    source_.fill(batch, scratch_);
    return batch.buffer;
  }

  /// Whether `leaf` is a value that is just the tensor `entry` of this side.
  bool holds_as_value(const Entry& entry, const Leaf& leaf) {
    const auto tag = as_tagged(leaf.value);
    if (!tag || (tag->name != "tensor" && tag->name != "ndarray")) return false;
    const InlineArray array = array_in(*tag);
    return array.dtype == entry.dtype && array.shape == entry.shape &&
           (array.bytes.empty() ||
            std::ranges::equal(array.bytes, read(entry, Box::whole(entry.shape))));
  }

  std::map<std::string, std::vector<Leaf>> leaves;  ///< By dotted name.

 private:
  Reader& reader_;
  RunIndexes indexes_;
  CheckpointSource source_;
  Bytes buffer_;
  Bytes scratch_ = Bytes(CheckpointSource::kScratchBytes);
};

std::string describe(const Leaf& leaf) {
  if (leaf.tensor == nullptr) return abbreviate(leaf.value.to_string());
  return describe(EntryKind::kTensor, leaf.tensor->dtype, leaf.tensor->shape);
}

std::string compare_elements(Side& first, const Entry& a, Side& second, const Entry& b) {
  ElementDiff elements(a.dtype, b.dtype);
  const DType wider = bit_width(a.dtype) > bit_width(b.dtype) ? a.dtype : b.dtype;
  const Grid grid = slabs(wider, Box::whole(a.shape), kSlabBytes);
  for (std::int64_t slab = 0; slab < grid.size(); ++slab) {
    elements.add(first.read(a, grid.cell(slab)), second.read(b, grid.cell(slab)));
  }
  return elements.describe();
}

/// How the two differ; empty if they do not.
std::string compare(Side& first, const Leaf& a, Side& second, const Leaf& b) {
  if (!a.unreadable.empty() || !b.unreadable.empty()) {
    return "not compared: " + std::max(a.unreadable, b.unreadable);
  }
  const auto both = [&] {
    return fmt::format("{} in the first, {} in the second", describe(a), describe(b));
  };
  if (a.tensor == nullptr || b.tensor == nullptr) {
    const bool same = a.tensor != nullptr   ? first.holds_as_value(*a.tensor, b)
                      : b.tensor != nullptr ? second.holds_as_value(*b.tensor, a)
                                            : a.value == b.value;
    return same ? "" : both();
  }
  const Entry& one = *a.tensor;
  const Entry& other = *b.tensor;
  if (one.shape != other.shape || !ElementDiff::can_compare(one.dtype, other.dtype)) return both();
  std::string elements = compare_elements(first, one, second, other);
  if (one.dtype == other.dtype) return elements;
  return fmt::format("{}; {}", both(), elements.empty() ? "the numbers are equal" : elements);
}

}  // namespace

std::vector<std::string> diff(const Checkpoint& first, const Checkpoint& second) {
  std::array sides = {Side(first), Side(second)};
  for (const auto& named : sides[1].leaves) sides[0].leaves[named.first];
  std::vector<std::string> lines;
  for (const auto& [name, as] : sides[0].leaves) {
    const std::vector<Leaf>& bs = sides[1].leaves[name];
    for (std::size_t i = 0; i < std::max(as.size(), bs.size()); ++i) {
      std::string how = i < as.size() ? "only in the first" : "only in the second";
      if (i < as.size() && i < bs.size()) how = compare(sides[0], as[i], sides[1], bs[i]);
      if (!how.empty()) lines.push_back(fmt::format("{}: {}", printable(name), how));
    }
  }
  return lines;
}

}  // namespace shardkeep
