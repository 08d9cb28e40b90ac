#include "convert/mean_reader.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/errors.h"
#include "convert/running_mean.h"
#include "engine/pipeline/pipeline.h"
#include "tensor/cast.h"
#include "tensor/copy.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

/// The file ids of the pieces, which say what their ordinals count.
constexpr std::uint64_t kRecipeFile = 0;
constexpr std::uint64_t kValueFile = 1;

/// A stored chunk that straddles two rounds is read twice, so fewer and larger buffers are better
/// than one for each thread.
BufferPool buffers_within(std::int64_t memory) {
  constexpr std::int64_t kWanted = 24 << 20;
  constexpr std::int64_t kLargest = 48 << 20;
  const std::int64_t count = std::clamp<std::int64_t>(memory / kWanted, 1, choose_threads(0));
  return {count, std::min(memory / count, kLargest)};
}

/// A complex number is averaged as two real ones.
DType real_dtype(DType dtype) { return dtype == DType::kC64 ? DType::kF32 : dtype; }

std::span<double> as_doubles(std::span<std::byte> bytes) {
  return {reinterpret_cast<double*>(bytes.data()), bytes.size() / sizeof(double)};
}

}  // namespace

/// As many boxes as one buffer has room for. Each input is asked for all of them at once.
class MeanReader::Round {
 public:
  Round(MeanReader& reader, std::span<std::byte> buffer, std::span<std::byte> space)
      : reader_(reader), buffer_(buffer), space_(space) {}

  /// `target` is filled by the time that `finish` returns.
  void add(const Recipe& recipe, const BoxView& target) {
    const Widths widths = widths_of(recipe);
    const DType dtype = recipe.terms[0]->dtype;
    const std::int64_t elements = (std::ssize(buffer_) - kMostPadding) * 8 / widths.total();
    const Grid grid = slabs(dtype, target.box, elements * bit_width(dtype) / 8);
    for (std::int64_t i = 0; i < grid.size(); ++i) {
      const Box box = grid.cell(i);
      const auto bytes = [&](std::int64_t bits) { return volume(box.extent) * bits / 8; };
      if (used_ + bytes(widths.total()) + kMostPadding > std::ssize(buffer_)) finish();
      Part& part = parts_.emplace_back(Part{&recipe, {box, target.view_of(box)}});
      part.term = take(bytes(widths.term));
      part.result = take(bytes(widths.result));
      const std::span spare = take(bytes(widths.spare));
      if (recipe.rule == Rule::kMean)
        part.mean.emplace(recipe.terms.size(), as_doubles(part.result), as_doubles(spare));
    }
  }

  /// Fills the targets, and makes room for more.
  void finish() {
    for (std::size_t input = 0; input < reader_.inputs_.size(); ++input) take_in(input);
    for (Part& part : parts_)
      about([&] { return quote(part.recipe->terms[0]->key); }, [&] { deliver(part); });
    parts_.clear();
    used_ = 0;
  }

 private:
  static constexpr std::int64_t kAlign = 64;
  static constexpr std::int64_t kMostPadding = 3 * kAlign;

  /// What an element takes in the buffer, in bits.
  struct Widths {
    std::int64_t total() const { return term + result + spare; }

    std::int64_t term = 0;
    std::int64_t result = 0;
    std::int64_t spare = 0;
  };

  struct Part {
    const Recipe* recipe;
    BoxView target;
    std::span<std::byte> term = {};    ///< Of the input that was read last.
    std::span<std::byte> result = {};  ///< The sums or, for kEqual, the first term.
    std::optional<RunningMean> mean = {};
  };

  static Widths widths_of(const Recipe& recipe) {
    const DType dtype = recipe.terms[0]->dtype;
    if (recipe.rule == Rule::kEqual) return {bit_width(dtype), bit_width(dtype)};
    Widths widths = {.result = dtype == DType::kC64 ? 128 : 64};
    for (const Entry* term : recipe.terms) {
      widths.term = std::max<std::int64_t>(widths.term, bit_width(term->dtype));
      if (term->dtype == DType::kF64) widths.spare = 64;
    }
    return widths;
  }

  std::span<std::byte> take(std::int64_t bytes) {
    return buffer_.subspan(std::exchange(used_, used_ + round_up(bytes, kAlign)), bytes);
  }

  void take_in(std::size_t input) {
    CheckpointSource source(*reader_.inputs_[input].checkpoint.reader, reader_.indexes_);
    Batch batch = {{}, used_, buffer_.first(used_)};
    std::vector<Part*> takers;
    for (Part& part : parts_) {
      if (input >= part.recipe->terms.size()) continue;
      const Entry& term = *part.recipe->terms[input];
      source.add_tensor(term, term.dtype);
      batch.blocks.push_back(
          {takers.size(), term.dtype, part.target.box, part.term.data() - buffer_.data()});
      takers.push_back(&part);
    }
    source.fill(batch, space_);
    for (const Block& block : batch.blocks) {
      Part& part = *takers[block.item];
      if (part.mean) {
        part.mean->add(real_dtype(block.dtype), batch.bytes_of(block));
      } else if (input == 0) {
        std::ranges::copy(part.term, part.result.begin());
      } else if (std::memcmp(part.term.data(), part.result.data(), part.term.size()) != 0) {
        refuse_unequal(*part.recipe->terms[0], input);
      }
    }
  }

  [[noreturn]] void refuse_unequal(const Entry& entry, std::size_t input) const {
    fail(ErrorCode::kMismatch,
         "{} differs between {} and {}, and it has no mean, since its elements of {} are quantized "
         "or are indices or a mask; dequantize the checkpoints first, or leave it out with "
         "--exclude",
         quote(entry.key), quote(reader_.inputs_[0].path), quote(reader_.inputs_[input].path),
         to_string(entry.dtype));
  }

  static void deliver(Part& part) {
    View made =
        dense_view(part.result.data(), part.recipe->terms[0]->dtype, part.target.box.extent);
    if (part.mean) {
      const std::span means = part.mean->finish();
      if (made.dtype == DType::kC64) {
        cast(DType::kF32, part.term.data(), DType::kF64, part.result.data(), std::ssize(means));
        made.data = part.term.data();
      } else {
        made.dtype = DType::kF64;
      }
    }
    copy_elements(part.target.view, made);
  }

  MeanReader& reader_;
  const std::span<std::byte> buffer_;
  const std::span<std::byte> space_;
  std::vector<Part> parts_;
  std::int64_t used_ = 0;  ///< Of the buffer.
};

MeanReader::MeanReader(std::vector<Input> inputs, std::int64_t memory)
    : inputs_(std::move(inputs)), buffers_(buffers_within(memory)) {}

std::vector<Run> MeanReader::add_tensor(Rule rule, std::vector<const Entry*> terms) {
  const Box whole = Box::whole(terms[0]->shape);
  if (whole.empty()) return {};
  recipes_.push_back({rule, std::move(terms)});
  return {Run{{whole, kRecipeFile, recipes_.size() - 1}}};
}

std::vector<Run> MeanReader::add_value(const Entry& value) {
  std::vector<Run> runs;
  for (const Piece& piece : pieces_of(value.runs)) {
    runs.push_back({{piece.box, kValueFile, values_.size()}});
    values_.push_back(piece);
  }
  return runs;
}

Piece MeanReader::bytes_of_value(const Piece& piece) {
  return {first().bytes_of_value(values_[piece.ordinal]).box, kValueFile, piece.ordinal};
}

void MeanReader::read(const std::vector<Fetch>& fetches, std::span<std::byte> space) {
  std::vector<Fetch> of_values;
  for (const Fetch& fetch : fetches) {
    if (fetch.piece.file != kValueFile) continue;
    of_values.emplace_back(fetch).piece = first().bytes_of_value(values_[fetch.piece.ordinal]);
  }
  first().read(of_values, space);
  if (of_values.size() == fetches.size()) return;
  buffers_.use([&](std::span<std::byte> buffer) {
    Round round(*this, buffer, space);
    for (const Fetch& fetch : fetches) {
      if (fetch.piece.file != kRecipeFile) continue;
      for (const BoxView& target : fetch.targets) round.add(recipes_[fetch.piece.ordinal], target);
    }
    round.finish();
  });
}

void MeanReader::postpone_checks() {
  for (const Input& input : inputs_) input.checkpoint.reader->postpone_checks();
}

void MeanReader::finish_checks() {
  for (const Input& input : inputs_) input.checkpoint.reader->finish_checks();
}

std::unique_ptr<Scan> MeanReader::scan(const std::vector<Fetch>& /*fetches*/) {
  fail(ErrorCode::kInternal, "a mean can be read, but not scanned");
}

}  // namespace shardkeep
