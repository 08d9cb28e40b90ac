#include "shardkeep/dtype.h"

#include <array>

#include "base/errors.h"

namespace shardkeep {
namespace {

struct Traits {
  std::string_view name;
  int bits;
};

// In the order of the enumerators.
constexpr auto kTraits = std::to_array<Traits>({
    {"BOOL", 8},    {"U8", 8},      {"I8", 8},          {"U16", 16},        {"I16", 16},
    {"U32", 32},    {"I32", 32},    {"U64", 64},        {"I64", 64},        {"F16", 16},
    {"BF16", 16},   {"F32", 32},    {"F64", 64},        {"C64", 64},        {"F8_E4M3", 8},
    {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F4", 4},
    {"F6_E2M3", 6}, {"F6_E3M2", 6},
});

const Traits& traits_of(DType dtype) {
  const auto number = static_cast<std::size_t>(dtype);
  if (number >= kTraits.size()) fail(ErrorCode::kUnsupported, "unknown dtype number {}", number);
  return kTraits[number];
}

}  // namespace

int bit_width(DType dtype) { return traits_of(dtype).bits; }

std::string_view to_string(DType dtype) { return traits_of(dtype).name; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t number = 0; number < kTraits.size(); ++number) {
    if (kTraits[number].name == name) return static_cast<DType>(number);
  }
  return std::nullopt;
}

}  // namespace shardkeep
