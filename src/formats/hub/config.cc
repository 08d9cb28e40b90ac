#include "formats/hub/config.h"

#include <regex>

#include "formats/pytorch/dtypes.h"
#include "tensor/errors.h"

namespace shardkeep::hub {
namespace {

/// The comma or brace after the field of an object that starts at `position`.
std::size_t end_of_field(std::string_view text, std::size_t position) {
  for (int depth = 0; position < text.size(); ++position) {
    const char letter = text[position];
    if (depth == 0 && (letter == ',' || letter == '}')) break;
    if (letter == '{') ++depth;
    if (letter == '}') --depth;
  }
  return position;
}

}  // namespace

// As text, since Python writes NaN and Infinity in these files, and JSON has neither. A model with
// several parts has a dtype for each.
Bytes with_dtype(ByteSpan config, DType dtype) {
  const std::regex field(R"re(("(?:torch_)?dtype"\s{0,9}:\s{0,9})"b?float\d\d")re");
  const auto changed = [&](std::string_view part) {
    return std::regex_replace(std::string(part), field,
                              fmt::format("$1\"{}\"", pytorch::names_of(dtype).torch));
  };
  const std::string_view all = text_of(config);
  const std::size_t start = std::min(all.find(R"("quantization_config")"), all.size());
  const std::size_t end = end_of_field(all, start);
  const std::string text = changed(all.substr(0, start)).append(all.substr(start, end - start)) +
                           changed(all.substr(end));
  return {bytes_of(text).begin(), bytes_of(text).end()};
}

}  // namespace shardkeep::hub
