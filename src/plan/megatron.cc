#include "shardkeep/megatron.h"

#include <algorithm>

#include "base/errors.h"
#include "tensor/box.h"

namespace shardkeep::megatron {
namespace {

Index checked(Index index, const char* what) {
  if (index.number < 0 || index.number >= index.count) {
    fail(ErrorCode::kInvalidArgument, "there is no {} {} among {}", what, index.number,
         index.count);
  }
  return index;
}

std::int64_t divide(std::int64_t whole, const char* what, std::int64_t parts) {
  if (parts < 1 || whole < 0 || whole % parts != 0) {
    fail(ErrorCode::kInvalidArgument, "{} {} cannot be cut into {} equal parts", whole, what,
         parts);
  }
  return whole / parts;
}

std::vector<Index> share_of(std::int64_t count, const char* what, Index rank) {
  std::vector<Index> own(divide(count, what, rank.count));
  std::int64_t number = rank.number * std::ssize(own);
  for (Index& index : own) index = {number++, count};
  return own;
}

std::size_t axis_of(Cut cut) { return cut == Cut::kRow ? 1 : 0; }
std::int64_t count_parts(Cut cut) { return cut == Cut::kGated ? 2 : 1; }

}  // namespace

Layout::Layout(int rank, int ranks, Parallelism parallelism) {
  checked({rank, ranks}, "rank");
  const std::int64_t per_stage = divide(ranks, "ranks", parallelism.pipeline);
  const std::int64_t groups = divide(per_stage, "ranks of a stage", parallelism.tensor);
  divide(groups, "data-parallel ranks", parallelism.expert);
  tensor_ = {rank % parallelism.tensor, parallelism.tensor};
  expert_ = {rank / parallelism.tensor % parallelism.expert, parallelism.expert};
  pipeline_ = {rank / per_stage, parallelism.pipeline};
}

Layout::Layout(Index tensor, Index pipeline, Index expert)
    : tensor_(checked(tensor, "tensor-parallel rank")),
      pipeline_(checked(pipeline, "stage")),
      expert_(checked(expert, "expert-parallel rank")) {}

std::vector<Index> Layout::layers(std::int64_t count) const {
  return share_of(count, "layers", pipeline_);
}

std::vector<Index> Layout::experts(std::int64_t count) const {
  return share_of(count, "experts", expert_);
}

Dims Layout::local_shape(const Parameter& parameter) const {
  Dims shape = parameter.shape;
  check_shape(shape);
  if (parameter.cut == Cut::kNone) return shape;
  const std::size_t axis = axis_of(parameter.cut);
  if (axis >= shape.size()) {
    fail(ErrorCode::kInvalidArgument, "{} has no axis {} to cut", to_string(shape), axis);
  }
  const std::int64_t parts = count_parts(parameter.cut);
  shape[axis] = parts * divide(shape[axis], axis == 0 ? "rows" : "columns", parts * tensor_.count);
  return shape;
}

std::vector<Placement> Layout::placements(const Parameter& parameter) const {
  const Dims local = local_shape(parameter);
  Placement first = {.padded = parameter.cut == Cut::kVocabulary};
  for (const std::optional<Index>& stacked : {parameter.layer, parameter.expert}) {
    if (!stacked) continue;
    first.offset.push_back(checked(*stacked, "layer or expert").number);
    first.global_shape.push_back(stacked->count);
  }
  const std::size_t axis = first.offset.size() + axis_of(parameter.cut);
  first.global_shape.insert(first.global_shape.end(), parameter.shape.begin(),
                            parameter.shape.end());
  first.offset.resize(first.global_shape.size());
  if (parameter.cut == Cut::kNone) return {first};
  first.offset[axis] = tensor_.number * local[axis_of(parameter.cut)] / count_parts(parameter.cut);
  if (parameter.cut != Cut::kGated) return {first};
  Placement second = first;
  second.offset[axis] += parameter.shape[0] / 2;
  return {first, second};
}

void Layout::add(State& state, const Key& key, const Parameter& parameter,
                 const View& local) const {
  const auto places = about([&] { return quote(key); }, [&] { return placements(parameter); });
  if (local.shape != local_shape(parameter)) {
    fail(ErrorCode::kInvalidArgument, "{}: this rank's part is {}, but the view is {}", quote(key),
         to_string(local_shape(parameter)), to_string(local.shape));
  }
  if (places.size() == 1) return state.add(key, local, places[0]);
  state.add(key, local.slice(0, 0, local.shape[0] / 2), places[0]);
  state.add(key, local.slice(0, local.shape[0] / 2, local.shape[0]), places[1]);
}

void Layout::add_range(State& state, const Key& key, const Parameter& parameter, const View& flat,
                       std::int64_t start) const {
  auto places = about([&] { return quote(key); }, [&] { return placements(parameter); });
  Dims extent = local_shape(parameter);
  if (flat.shape.size() != 1 || start < 0 || flat.shape[0] > volume(extent) - start) {
    fail(ErrorCode::kInvalidArgument, "{}: {} from {} on is no range of this rank's {} elements",
         quote(key), to_string(flat.shape), start, volume(extent));
  }
  if (places.size() == 2) extent[0] /= 2;
  extent.insert(extent.begin(), places[0].global_shape.size() - extent.size(), 1);
  std::int64_t first = -start;  // Where in `flat` the place would begin.
  for (Placement& place : places) {
    const std::int64_t begin = std::max<std::int64_t>(first, 0);
    const std::int64_t end = std::min(first + volume(extent), flat.shape[0]);
    place.flat = {extent, begin - first};
    if (begin < end) state.add(key, flat.slice(0, begin, end), place);
    first += volume(extent);
  }
}

}  // namespace shardkeep::megatron
