#include "formats/safetensors/dcp_shards.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "formats/damage.h"
#include "formats/rank_files.h"
#include "storage/files.h"
#include "tensor/packing.h"

namespace shardkeep::safetensors {

std::optional<std::map<std::string, Dims>> take_dcp_offsets(Header& header) {
  const auto note = header.metadata.extract("DCP_SHARDING_INFO");
  if (note.empty()) return {};
  header.metadata.erase("DCP_VERSION");
  return about(
      [] { return "what DCP noted in it"; },
      [&] {
        const hub::Json places = hub::parse_object(bytes_of(note.mapped()));
        std::map<std::string, Dims> offsets;
        for (const Tensor& tensor : header.tensors) {
          const hub::Json& place = hub::member(places, tensor.name.c_str());
          const Dims& offset = offsets[tensor.name] = hub::counts_in(place, "saved_offsets");
          check_shape(offset);
          if (offset.size() != tensor.shape.size())
            fail(ErrorCode::kCorrupt, "{} has the wrong number of offsets", quote(tensor.name));
        }
        return offsets;
      });
}

void add_dcp_shards(const std::map<std::string, Dims>& offsets, Entries found, Entries& all) {
  for (auto& [key, entry] : found) {
    const Box box = {offsets.at(key.to_string()), entry.shape};
    Entry& whole = all.emplace(key, entry.without_runs()).first->second;
    if (whole.dtype != entry.dtype || whole.shape.size() != box.axes()) {
      fail(ErrorCode::kCorrupt, "another file has {} as {}", quote(key),
           describe(whole.kind, whole.dtype, whole.shape));
    }
    if (entry.runs.empty()) continue;
    for (std::size_t axis = 0; axis < box.axes(); ++axis)
      whole.shape[axis] = std::max(whole.shape[axis], box.end(axis));
    check_tensor(whole.dtype, whole.shape);
    check_box(whole.dtype, whole.shape, box);
    entry.runs[0].first.box = box;
    whole.runs.push_back(entry.runs[0]);
  }
}

int count_dcp_ranks(const hub::Members& members) {
  static const std::regex pattern(R"(shard-(\d{1,6})-model-(\d{1,6})-of-(\d{1,6})\.safetensors)");
  std::set<std::string> ranks;
  std::set<std::string> parts;
  int rank_count = 0;
  int part_count = 0;
  for (const std::string& name : members.files) {
    std::smatch numbers;
    if (!std::regex_match(name, numbers, pattern)) continue;
    if (part_count != 0 && part_count != std::stoi(numbers[3]))
      refuse_mixture(members.path_of(members.files[0]), members.path_of(name),
                     "they count their parts differently");
    rank_count = std::max(rank_count, std::stoi(numbers[1]));
    part_count = std::stoi(numbers[3]);
    ranks.insert(fmt::format("shard-{}-*", numbers.str(1)));
    parts.insert(fmt::format("*-model-{}-of-*", numbers.str(2)));
  }
  // A rank writes only the parts that it has something for.
  require_rank_files(members.folder, ranks, rank_count,
                     [](std::int64_t rank) { return fmt::format("shard-{:05}-*", rank + 1); });
  require_rank_files(members.folder, parts, part_count,
                     [](std::int64_t part) { return fmt::format("*-model-{:05}-of-*", part + 1); });
  return std::max(rank_count, 1);
}

void check_not_overwritten(Storage& storage, const Path& index, const Entries& all) {
  const hub::Json json = hub::parse_leniently(read_file(storage, index, hub::kMaxJsonBytes));
  const hub::Json::json_pointer total("/metadata/total_size");
  std::int64_t bytes = 0;
  for (const auto& [key, entry] : all) bytes += byte_size(entry.dtype, entry.shape);
  if (!json.contains(total) || !json[total].is_number() || json[total] <= bytes) return;
  fail(ErrorCode::kCorrupt,
       "{} counts {} bytes, and its files have {}: several ranks of DCP overwrote each other's "
       "parts, as they do without save_distributed=True",
       quote(index), hub::dump(json[total]), bytes);
}

}  // namespace shardkeep::safetensors
