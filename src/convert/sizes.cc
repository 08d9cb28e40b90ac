#include "convert/sizes.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "base/errors.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPrefixes = "KMGTP";

/// 0 for an unknown unit.
double bytes_in(std::string unit) {
  std::erase(unit, ' ');
  std::ranges::transform(unit, unit.begin(),
                         [](unsigned char letter) { return std::toupper(letter); });
  if (unit.empty() || unit == "B") return 1;
  const std::size_t prefix = kPrefixes.find(unit[0]);
  const std::string rest = unit.substr(1);
  if (prefix == std::string_view::npos ||
      !(rest.empty() || rest == "B" || rest == "I" || rest == "IB"))
    return 0;
  return std::pow(rest == "B" ? 1000 : 1024, prefix + 1);
}

}  // namespace

std::int64_t parse_size(std::string_view text) {
  double number = 0;
  const char* begin = std::to_address(text.begin());
  const char* end = begin + text.size();
  const char* unit = std::from_chars(begin, end, number, std::chars_format::fixed).ptr;
  const double bytes = number * bytes_in(std::string(unit, end));
  if (bytes >= 1 && bytes < 0x1p62) return std::llround(bytes);
  fail(ErrorCode::kInvalidArgument, "{} is not a size such as 512MiB or 5GB",
       quote(std::string(text)));
}

std::string format_size(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double number = static_cast<double>(bytes) / 1024;
  std::size_t prefix = 0;
  for (; number >= 1024 && prefix + 1 < kPrefixes.size(); ++prefix) number /= 1024;
  return fmt::format("{:.2f} {}iB", number, kPrefixes[prefix]);
}

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace shardkeep
