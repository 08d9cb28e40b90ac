#include "formats/pytorch/sharded_tensors.h"

#include <algorithm>

#include "base/errors.h"
#include "formats/pytorch/tensors.h"

namespace shardkeep::pytorch {
namespace {

const Object& item_of(const Object& sequence, std::size_t position) {
  if (position >= sequence.sequence().size())
    fail(ErrorCode::kCorrupt, "its pickle lacks a part of it");
  return *sequence.sequence()[position];
}

/// An axis that was flattened from several has a tuple of lengths.
std::int64_t length_of_axis(const Object& lengths) {
  const Dims all = lengths.kind == Object::Kind::kInteger ? Dims{lengths.number} : lengths.counts();
  check_shape(all);
  return volume(all);
}

/// PyTorch has kept it in three ways.
Dims shape_of_mesh(const Object& mesh) {
  if (const Object* ranks = mesh.find("mesh")) return read_tensor(*ranks).shape;
  const Object& layout = mesh.at("_layout");
  const Object* axes = layout.find("axes");
  Dims shape;
  for (const Object* axis : (axes != nullptr ? *axes : layout.at("shape")).sequence())
    shape.push_back(length_of_axis(axes != nullptr ? axis->at("shape") : *axis));
  return shape;
}

void refuse_unusual_order(const Object& spec) {
  for (const Object* entry : spec.get("shard_order").items) {
    if (!std::ranges::is_sorted(entry->argument(1).counts()))
      fail(ErrorCode::kUnsupported, "it is a DTensor that is cut in another order than its mesh's");
  }
}

/// Each axis of the mesh cuts what those before it left, as torch.chunk does.
Box box_of_dtensor(const Object& spec, const Dims& shape) {
  refuse_unusual_order(spec);
  const Dims mesh = shape_of_mesh(spec.at("mesh"));
  const Dims coordinates = spec.at("mesh").at("_coordinate_on_dim").counts();
  const Object::Items& placements = spec.at("placements").sequence();
  if (placements.size() != mesh.size() || !fits({coordinates, Dims(mesh.size(), 1)}, mesh))
    fail(ErrorCode::kCorrupt, "its placements do not fit its mesh");
  Box box = Box::whole(shape);
  for (std::size_t i = 0; i < mesh.size(); ++i) {
    const std::string_view name = placements[i]->name();
    if (name.ends_with(".Replicate") || mesh[i] == 1) continue;
    if (!name.ends_with(".Shard")) {
      fail(ErrorCode::kUnsupported,
           "it is a DTensor with the placement {}, which Shardkeep does not join",
           abbreviate(printable(name.substr(name.rfind('.') + 1))));
    }
    std::int64_t axis = placements[i]->at("dim").integer();
    if (axis < 0) axis += std::ssize(shape);
    if (axis < 0 || axis >= std::ssize(shape))
      fail(ErrorCode::kCorrupt, "it is cut along no axis of its own");
    const std::int64_t chunk = divide_up(box.extent[axis], mesh[i]);
    const std::int64_t start = std::min(chunk * coordinates[i], box.extent[axis]);
    box.offset[axis] += start;
    box.extent[axis] = std::min(chunk, box.extent[axis] - start);
  }
  return box;
}

}  // namespace

// The call is _rebuild_from_type_v2(function, class, arguments, state).
std::optional<LocalShards> read_local_shards(const Object& object) {
  const std::string_view type = is_tensor(object) ? object.argument(1).name() : "";
  const bool is_dtensor = type.ends_with(".DTensor");
  if (!is_dtensor && !type.ends_with(".ShardedTensor")) return {};
  LocalShards local = {item_of(object.argument(2), 2).counts(), {}};
  check_shape(local.global_shape);
  const Object& state = object.argument(3);
  if (is_dtensor) {
    const Object& slots = item_of(state, 1);
    const Object& spec = slots.at("_spec");
    if (!spec.at("mesh").at("_coordinate_on_dim").is_none())  // Or the rank is not in the mesh.
      local.shards.push_back(
          {box_of_dtensor(spec, local.global_shape), &slots.at("_local_tensor")});
    return local;
  }
  for (const Object* shard : item_of(state, 0).sequence()) {
    const Object& place = shard->at("metadata");
    local.shards.push_back({{place.at("shard_offsets").counts(), place.at("shard_sizes").counts()},
                            &shard->at("tensor")});
    check_shape(local.shards.back().box.extent);
  }
  return local;
}

}  // namespace shardkeep::pytorch
