#include "convert/fit_config.h"

#include <algorithm>

#include "convert/float32.h"
#include "formats/checkpoint_source.h"
#include "formats/hub/config.h"
#include "tensor/cast.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

/// A wider dtype than most weights have rounds none, and in a quantized model most floats may be
/// scales. Either will do if some weight has it.
bool suits(DType declared, DType main, const hub::ModelConfig& config, const Entries& entries) {
  const auto has_it = [&](const auto& keyed) { return keyed.second.dtype == declared; };
  return declared == main || ((config.is_quantized || bit_width(declared) > bit_width(main)) &&
                              std::ranges::any_of(entries, has_it));
}

/// Whether it has an lm_head that equals none of the embeddings it could be tied to.
bool has_own_head(const Checkpoint& checkpoint, const Edited& edited, Monitor& monitor) {
  for (const auto& [key, head] : checkpoint.entries) {
    if (head.kind != EntryKind::kTensor || !key.to_string().ends_with("lm_head.weight")) continue;
    bool has_embedding = false;
    bool is_tied = false;
    for (const auto& [other_key, other] : checkpoint.entries) {
      if (is_tied || other.kind != EntryKind::kTensor) continue;
      const std::string name = other_key.to_string();
      if (!glob_matches("*embed*.weight", name) && !name.ends_with("wte.weight")) continue;
      has_embedding = true;
      is_tied = have_same_numbers(checkpoint, edited, head, other, monitor);
    }
    if (has_embedding && !is_tied) return true;
  }
  return false;
}

}  // namespace

bool have_same_numbers(const Checkpoint& checkpoint, const Edited& edited, const Entry& first,
                       const Entry& second, Monitor& monitor) {
  if (first.shape != second.shape) return false;
  if (first.tied_to.value_or(first.key) == second.tied_to.value_or(second.key)) return true;
  if (first.dtype != second.dtype && !(can_cast(first.dtype) && can_cast(second.dtype)))
    return false;
  const DType dtype = first.dtype == second.dtype ? first.dtype : DType::kF64;
  RunIndexes indexes;
  CheckpointSource source(*checkpoint.reader, indexes);
  source.add_tensor(first, edited.origin_of(first).dtype);
  source.add_tensor(second, edited.origin_of(second).dtype);
  Bytes scratch(CheckpointSource::kScratchBytes);
  const auto read = [&](std::size_t item, const Box& box) {
    Bytes bytes(byte_size(dtype, box.extent));
    Batch batch = {{{item, dtype, box}}, std::ssize(bytes), bytes};
    source.fill(batch, scratch);
    return bytes;
  };
  const Grid grid = slabs(dtype, Box::whole(first.shape), kMaxBlockBytes);
  for (std::int64_t slab = 0; slab < grid.size(); ++slab, monitor.advance()) {
    if (read(0, grid.cell(slab)) != read(1, grid.cell(slab))) return false;
  }
  return true;
}

Bytes fit_config(ByteSpan config, const Checkpoint& checkpoint, const Edited& edited,
                 Monitor& monitor) {
  const hub::ModelConfig said = hub::read_config(config);
  Bytes text(config.begin(), config.end());
  const auto main = main_dtype(checkpoint.entries);
  const auto is_right = [&](DType dtype) { return suits(dtype, *main, said, checkpoint.entries); };
  if (main && !std::ranges::all_of(said.dtypes, is_right)) text = hub::with_dtype(text, *main);
  if (said.ties_head && has_own_head(checkpoint, edited, monitor)) text = hub::with_own_head(text);
  return text;
}

}  // namespace shardkeep
