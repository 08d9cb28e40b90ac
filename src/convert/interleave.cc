#include "convert/interleave.h"

#include "tensor/copy.h"

namespace shardkeep {
namespace {

/// The box of the mixed tensor that has all the parts of `box`.
Box with_all_parts(Box box, Interleaving interleaving) {
  box.offset[interleaving.axis] *= interleaving.parts;
  box.extent[interleaving.axis] *= interleaving.parts;
  return box;
}

}  // namespace

void deinterleave(Splicer& splicer, const Entry& to, const Entry& mixed, Interleaving interleaving,
                  std::int64_t part, const BoxMap& map) {
  splicer.compute(to, map.to, [=, &mixed, read = splicer.box_reader()](const BoxView& block) {
    const auto [axis, parts] = interleaving;
    const Box box = with_all_parts(map.inverse().apply(block.box), interleaving);
    Bytes bytes = read(mixed, box);
    const View all = dense_view(bytes.data(), mixed.dtype, box.extent);
    copy_elements(block.view, map.apply(all.slice(axis, part, box.extent[axis], parts)));
  });
}

void interleave(Splicer& splicer, const Entry& mixed, const Entry& from, std::size_t axis,
                const std::vector<std::vector<BoxMap>>& parts) {
  const std::int64_t count = std::ssize(parts);
  for (std::size_t run = 0; run < parts[0].size(); ++run) {
    std::vector<BoxMap> maps;
    maps.reserve(count);
    for (const auto& part : parts) maps.push_back(part[run]);
    const auto fill = [=, &from, read = splicer.box_reader()](const BoxView& block) {
      for (std::int64_t part = 0; part < count; ++part) {
        Box own = block.box;
        own.offset[axis] = divide_up(block.box.offset[axis] - part, count);
        own.extent[axis] = divide_up(block.box.end(axis) - part, count) - own.offset[axis];
        if (own.empty()) continue;
        const Box box = maps[part].apply(own);
        Bytes bytes = read(from, box);
        const std::int64_t first = own.offset[axis] * count + part - block.box.offset[axis];
        copy_elements(block.view.slice(axis, first, block.box.extent[axis], count),
                      maps[part].inverse().apply(dense_view(bytes.data(), from.dtype, box.extent)));
      }
    };
    splicer.compute(mixed, with_all_parts(maps[0].from, {axis, count}), fill);
  }
}

}  // namespace shardkeep
