#include "python/splices.h"

#include <nanobind/stl/vector.h>

#include <map>

#include "python/values.h"

namespace shardkeep::python {
namespace {

void add_spliced(const State::Shard& shard, const Splice& splice, State& state) {
  const auto& [key, view, placement] = shard;
  const Dims& shape = placement.global_shape.empty() ? view.shape : placement.global_shape;
  if (shape != splice.from_shape) {
    fail(ErrorCode::kMismatch, "{} has the shape {}, but the model's configuration gives it {}",
         quote(key), to_string(shape), to_string(splice.from_shape));
  }
  if (volume(view.shape) == 0) return;
  const Box box = {placement.offset.empty() ? Dims(shape.size(), 0) : placement.offset, view.shape};
  if (placement.flat || !fits(box, shape)) {
    fail(ErrorCode::kUnsupported, "{} is stored in parts, and this shard is no box of it",
         quote(key));
  }
  const std::optional<Box> part = intersect(box, splice.map.from);
  if (!part) return;
  state.add(splice.to, splice.map.apply(BoxView{box, view}.view_of(*part)),
            {splice.to_shape, splice.map.apply(*part).offset});
}

}  // namespace

std::vector<Splice> to_splices(const nb::list& splices) {
  const auto dims = [](nb::handle object, const char* name) {
    return nb::cast<Dims>(object.attr(name));
  };
  const auto box = [&](nb::handle side) { return Box{dims(side, "offset"), dims(side, "extent")}; };
  std::vector<Splice> all;
  all.reserve(splices.size());
  for (const nb::handle each : splices) {
    const nb::object from = each.attr("source");
    const nb::object to = each.attr("target");
    const Splice& splice = all.emplace_back(Splice{to_key(from.attr("key")),
                                                   dims(from, "shape"),
                                                   to_key(to.attr("key")),
                                                   dims(to, "shape"),
                                                   {box(from), box(to), dims(each, "axes")}});
    splice.map.check(splice.from_shape, splice.to_shape);
  }
  return all;
}

State spliced(const State& state, const std::vector<Splice>& splices) {
  std::map<Key, std::vector<const Splice*>> by_source;
  for (const Splice& splice : splices) by_source[splice.from].push_back(&splice);
  State result;
  for (const State::Shard& shard : state.shards()) {
    const auto found = by_source.find(shard.key);
    if (found == by_source.end()) {
      result.add(shard.key, shard.view, shard.placement);
      continue;
    }
    for (const Splice* splice : found->second) add_spliced(shard, *splice, result);
  }
  for (const auto& [key, item] : state.values())
    item.per_rank ? result.set_per_rank(key, item.value) : result.set(key, item.value);
  return result;
}

}  // namespace shardkeep::python
