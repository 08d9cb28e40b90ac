#include "convert/diff.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "formats/checkpoint_source.h"
#include "formats/safetensors/header.h"
#include "tensor/cast.h"
#include "tensor/errors.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kSlabBytes = 8 << 20;

/// One of the two checkpoints, read a slab at a time.
class Side {
 public:
  explicit Side(const Checkpoint& checkpoint) : reader_(*checkpoint.reader), source_(reader_) {}

  Value value(const Entry& entry) const { return read_value(reader_, entry); }

  ByteSpan read(const Entry& entry, const Box& slab) {
    source_.clear();
    source_.add_tensor(entry);
    Batch batch;
    batch.add({0, entry.dtype, slab}, kSlabBytes);
    batch.buffer = std::span(buffer_).first(batch.size);
    source_.fill(batch, scratch_);
    return batch.buffer;
  }

 private:
  Reader& reader_;
  CheckpointSource source_;
  Bytes buffer_ = Bytes(kSlabBytes);
  Bytes scratch_ = Bytes(CheckpointSource::kScratchBytes);
};

struct Tally {
  /// A packed dtype is counted in bytes.
  void add(DType dtype, ByteSpan first, ByteSpan second) {
    constexpr std::size_t kGroup = 1024;
    const std::size_t size = std::max(bit_width(dtype) / 8, 1);
    total += std::ssize(first) / static_cast<std::int64_t>(size);
    for (std::size_t done = 0; done < first.size(); done += kGroup * size) {
      const std::size_t count = std::min(kGroup, (first.size() - done) / size);
      const std::array bytes = {first.data() + done, second.data() + done};
      if (std::memcmp(bytes[0], bytes[1], count * size) == 0) continue;
      std::array<std::array<double, kGroup>, 2> numbers = {};
      for (std::size_t side = 0; side < 2 && can_cast(dtype); ++side) {
        copy_elements(
            dense_view(numbers[side].data(), DType::kF64, {static_cast<std::int64_t>(count)}),
            dense_view(const_cast<std::byte*>(bytes[side]), dtype,
                       {static_cast<std::int64_t>(count)}));
      }
      for (std::size_t i = 0; i < count; ++i) {
        if (std::memcmp(bytes[0] + i * size, bytes[1] + i * size, size) == 0) continue;
        ++different;
        const double gap = std::abs(numbers[0][i] - numbers[1][i]);
        if (std::isnan(gap) || gap > largest) largest = gap;
      }
    }
  }

  std::int64_t total = 0;
  std::int64_t different = 0;
  double largest = 0;  ///< Stays NaN once it is.
};

/// How the two differ; empty if they do not.
std::string compare(Side& first, const Entry& a, Side& second, const Entry& b) {
  if (a.kind != b.kind ||
      (a.kind == EntryKind::kTensor && (a.dtype != b.dtype || a.shape != b.shape))) {
    return fmt::format("{} in the first, {} in the second", describe(a.kind, a.dtype, a.shape),
                       describe(b.kind, b.dtype, b.shape));
  }
  if (a.kind != EntryKind::kTensor) {
    const Value one = first.value(a);
    const Value other = second.value(b);
    if (one == other) return {};
    return fmt::format("{} in the first, {} in the second", abbreviate(one.to_string()),
                       abbreviate(other.to_string()));
  }
  Tally tally;
  const Grid grid = slabs(a.dtype, Box::whole(a.shape), kSlabBytes);
  for (std::int64_t slab = 0; slab < grid.size(); ++slab) {
    tally.add(a.dtype, first.read(a, grid.cell(slab)), second.read(b, grid.cell(slab)));
  }
  if (tally.different == 0) return {};
  return fmt::format("{} of {} {} differ{}", tally.different, tally.total,
                     bit_width(a.dtype) < 8 ? "bytes" : "elements",
                     can_cast(a.dtype) ? fmt::format(", by at most {:g}", tally.largest) : "");
}

}  // namespace

std::vector<std::string> diff(const Checkpoint& first, const Checkpoint& second) {
  std::map<std::string, std::array<std::vector<const Entry*>, 2>> by_name;
  for (const auto& [key, entry] : first.entries) by_name[key.to_string()][0].push_back(&entry);
  for (const auto& [key, entry] : second.entries) by_name[key.to_string()][1].push_back(&entry);
  std::array sides = {Side(first), Side(second)};
  std::vector<std::string> lines;
  for (const auto& named : by_name) {
    const auto& [as, bs] = named.second;
    for (std::size_t i = 0; i < std::max(as.size(), bs.size()); ++i) {
      const Entry& either = i < as.size() ? *as[i] : *bs[i];
      if (either.kind == EntryKind::kValue && either.key == safetensors::kMetadataName) continue;
      std::string how = i < as.size() ? "only in the first" : "only in the second";
      if (i < as.size() && i < bs.size()) how = compare(sides[0], *as[i], sides[1], *bs[i]);
      if (!how.empty()) lines.push_back(fmt::format("{}: {}", printable(named.first), how));
    }
  }
  return lines;
}

}  // namespace shardkeep
