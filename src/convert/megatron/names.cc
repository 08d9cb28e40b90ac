#include "convert/megatron/names.h"

#include <charconv>
#include <memory>

namespace shardkeep::megatron {

std::string without_wrapper(std::string name) {
  constexpr std::string_view kWrapper = "module.";
  if (name.starts_with(kWrapper)) name.erase(0, kWrapper.size());
  return name;
}

std::string bias_of(std::string_view weight) {
  constexpr std::string_view kWeight = "weight";
  if (!weight.ends_with(kWeight)) return std::string(weight) + "_bias";
  return std::string(weight.substr(0, weight.size() - kWeight.size())) + "bias";
}

std::optional<LayerName> split_layer(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return {};
  name.remove_prefix(prefix.size());
  std::uint16_t layer = 0;
  const char* end = std::to_address(name.end());
  const auto parsed = std::from_chars(std::to_address(name.begin()), end, layer);
  if (parsed.ec != std::errc() || parsed.ptr == end || *parsed.ptr != '.')
    return LayerName{{}, std::string(name)};
  return LayerName{layer, {parsed.ptr + 1, end}};
}

}  // namespace shardkeep::megatron
