#include "cli/list.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/errors.h"
#include "convert/sizes.h"
#include "formats/checkpoint_source.h"

namespace shardkeep::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Longer values are not read just to be listed.
constexpr std::int64_t kLongestShownValue = 64 << 10;

constexpr std::int64_t kLargestShownGrid = 1 << 16;
constexpr std::size_t kWidestColumn = 120;

std::int64_t stored_bytes(const Entry& entry) {
  return entry.kind != EntryKind::kTensor || entry.tied_to ? 0
                                                           : byte_size(entry.dtype, entry.shape);
}

/// "whole", "4 x 2 pieces" for a grid, or else "7 pieces".
std::string describe_pieces(const Entry& entry) {
  if (entry.tied_to) return "tied to " + printable(entry.tied_to->to_string());
  const std::int64_t count = count_pieces(entry.runs);
  if (count <= 1) return "whole";
  if (count > kLargestShownGrid) return count_of(count, "piece");
  const std::vector<Piece> pieces = pieces_of(entry.runs);
  Dims cuts;
  std::string grid;
  for (std::size_t axis = 0; axis < entry.shape.size(); ++axis) {
    std::set<std::int64_t> offsets;
    for (const Piece& piece : pieces) offsets.insert(piece.box.offset[axis]);
    cuts.push_back(std::ssize(offsets));
    grid += fmt::format("{}{}", axis == 0 ? "" : " x ", offsets.size());
  }
  return (volume(cuts) == std::ssize(pieces) ? grid : std::to_string(pieces.size())) + " pieces";
}

/// A listing is still of use when the data is damaged, so an error is shown in the value's place.
std::string show_value(Reader& reader, const Entry& entry) {
  if (entry.kind == EntryKind::kPerRankValue)
    return "one for each of " + count_of(entry.shape[0], "rank");
  std::string text;
  const auto error = error_from([&] {
    const std::int64_t bytes = reader.bytes_of_value(entry.runs[0].first).box.extent[0];
    text = bytes > kLongestShownValue ? format_size(bytes) : read_value(reader, entry).to_string();
  });
  return error ? fmt::format("unreadable: {}", error->what()) : text;
}

/// As text, since a tree of millions would take many times the memory.
std::string pieces_as_json(const Entry& entry) {
  std::string text;
  for (const Piece& piece : pieces_of(entry.runs)) {
    text +=
        fmt::format(R"({}{{"offset":[{}],"extent":[{}],"file":{}}})", text.empty() ? "" : ",",
                    fmt::join(piece.box.offset, ","), fmt::join(piece.box.extent, ","), piece.file);
  }
  return text;
}

std::string to_json(Reader& reader, const Entry& entry) {
  Json json = {{"name", entry.key.to_string()}, {"path", Json::array()}};
  for (const Key::Step& step : entry.key.steps()) {
    json["path"].push_back(step.kind == Key::Step::Kind::kText ? Json(step.text)
                                                               : Json(step.number));
  }
  if (entry.kind == EntryKind::kValue) {
    json.update({{"kind", "value"}, {"text", show_value(reader, entry)}});
  } else if (entry.kind == EntryKind::kPerRankValue) {
    json.update({{"kind", "per-rank value"}, {"ranks", entry.shape[0]}});
  } else {
    json.update({{"kind", "tensor"},
                 {"dtype", to_string(entry.dtype)},
                 {"shape", entry.shape},
                 {"bytes", byte_size(entry.dtype, entry.shape)}});
    if (entry.tied_to) json["tied_to"] = entry.tied_to->to_string();
  }
  std::string text = json.dump(-1, ' ', true, Json::error_handler_t::replace);
  if (entry.kind == EntryKind::kTensor)
    text.insert(text.size() - 1, R"(,"pieces":[)" + pieces_as_json(entry) + "]");
  return text;
}

}  // namespace

std::string list_as_table(const Checkpoint& checkpoint) {
  std::vector<std::array<std::string, 5>> rows;
  std::vector<std::pair<std::string, std::string>> values;
  std::array<std::size_t, 4> widths = {};
  std::int64_t bytes = 0;
  for (const Entry* entry : sorted_by_name(checkpoint.entries)) {
    const std::string name = printable(entry->key.to_string());
    if (entry->kind != EntryKind::kTensor) {
      values.emplace_back(name, abbreviate(show_value(*checkpoint.reader, *entry)));
      continue;
    }
    rows.push_back({name, std::string(to_string(entry->dtype)), to_string(entry->shape),
                    format_size(byte_size(entry->dtype, entry->shape)), describe_pieces(*entry)});
    for (std::size_t i = 0; i < widths.size(); ++i)
      widths[i] = std::max(widths[i], std::min(rows.back()[i].size(), kWidestColumn));
    bytes += stored_bytes(*entry);
  }
  std::string text;
  for (const auto& row : rows) {
    text += fmt::format("{:<{}}  {:<{}}  {:<{}}  {:>{}}  {}\n", row[0], widths[0], row[1],
                        widths[1], row[2], widths[2], row[3], widths[3], row[4]);
  }
  for (const auto& [name, value] : values) text += fmt::format("{} = {}\n", name, value);
  return text + fmt::format("{}: {} and {}, {} in {}\n", to_string(checkpoint.format),
                            count_of(std::ssize(rows), "tensor"),
                            count_of(std::ssize(values), "value"), format_size(bytes),
                            count_of(std::ssize(checkpoint.data_files), "file"));
}

// One entry at a time: the tree of a whole large index would take many times its text.
std::string list_as_json(const Checkpoint& checkpoint) {
  std::string entries;
  std::int64_t bytes = 0;
  for (const Entry* entry : sorted_by_name(checkpoint.entries)) {
    entries += entries.empty() ? "\n  " : ",\n  ";
    entries += to_json(*checkpoint.reader, *entry);
    bytes += stored_bytes(*entry);
  }
  return fmt::format(R"({{"format":"{}","ranks":{},"files":{},"bytes":{},"entries":[{}{}]}}{})",
                     to_string(checkpoint.format), checkpoint.ranks, checkpoint.data_files.size(),
                     bytes, entries, "\n", "\n");
}

}  // namespace shardkeep::cli
