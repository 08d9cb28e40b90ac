#include "shardkeep/value.h"

#include <bit>
#include <cstring>
#include <limits>

#include "base/errors.h"
#include "tensor/tagged.h"

namespace shardkeep {
namespace {

/// The magnitude, if it fits in 64 bits.
std::optional<std::uint64_t> small_magnitude(const Value::BigInteger& number) {
  if (number.magnitude.size() > sizeof(std::uint64_t)) return std::nullopt;
  std::uint64_t result = 0;
  for (std::size_t i = 0; i < number.magnitude.size(); ++i) {
    result |= std::to_integer<std::uint64_t>(number.magnitude[i]) << (8 * i);
  }
  return result;
}

struct Printer {
  std::string operator()(std::nullptr_t) const { return "None"; }
  std::string operator()(bool truth) const { return truth ? "True" : "False"; }
  std::string operator()(std::int64_t number) const { return std::to_string(number); }
  std::string operator()(const std::string& text) const { return quote(text); }
  std::string operator()(const Value::List& list) const { return "[" + join(list) + "]"; }
  std::string operator()(const Value::Tuple& tuple) const { return "(" + join(tuple.items) + ")"; }

  std::string operator()(double number) const {
    const std::string text = fmt::format("{}", number);
    return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
  }
  std::string operator()(const Value::BigInteger& number) const {
    std::string text = number.negative ? "-0x" : "0x";
    for (std::size_t i = number.magnitude.size(); i-- > 0;) {
      text += fmt::format("{:02x}", std::to_integer<int>(number.magnitude[i]));
    }
    return text;
  }
  std::string operator()(const Bytes& bytes) const {
    std::string text = "b'";
    for (const std::byte byte : bytes) text += fmt::format("\\x{:02x}", std::to_integer<int>(byte));
    return text + "'";
  }
  std::string operator()(const Value::Map& map) const {
    std::string text;
    for (const auto& [key, value] : map) {
      text += (text.empty() ? "" : ", ") + key.to_string() + ": " + value.to_string();
    }
    return "{" + text + "}";
  }

  std::string operator()(const Tagged& item) const {
    const std::span fields = item.fields;
    if (item.name == "global" && fields.size() == 2) {
      std::string text = fields[0].to_string() + "." + fields[1].to_string();
      std::erase(text, '\'');
      return text;
    }
    if (item.name == "object" && fields.size() > 3) {
      return fields[0].to_string() + fields[1].to_string() +
             (fields[3] == Value() ? "" : " with " + fields[3].to_string());
    }
    return fmt::format("{}({})", printable(item.name), join(fields));
  }

  static std::string join(std::span<const Value> items) {
    std::string text;
    for (const Value& item : items) text += (text.empty() ? "" : ", ") + item.to_string();
    return text;
  }
};

template <typename T>
bool same(const T& a, const T& b) {
  return a == b;
}
bool same(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b);
}
bool same(const Value::BigInteger& a, const Value::BigInteger& b) {
  return a.negative == b.negative && a.magnitude == b.magnitude;
}
bool same(const Value::Tuple& a, const Value::Tuple& b) { return a.items == b.items; }

}  // namespace

// Each integer has one form, so that equal numbers compare equal.
Value::Value(BigInteger number) {
  while (!number.magnitude.empty() && number.magnitude.back() == std::byte{0}) {
    number.magnitude.pop_back();
  }
  constexpr std::uint64_t kLargest = std::numeric_limits<std::int64_t>::max();
  const auto magnitude = small_magnitude(number);
  if (magnitude && *magnitude <= kLargest + (number.negative ? 1 : 0)) {
    variant_ = static_cast<std::int64_t>(number.negative ? -*magnitude : *magnitude);
  } else {
    variant_ = std::move(number);
  }
}

void Value::set_unsigned(std::uint64_t number) {
  Bytes magnitude(sizeof number);
  std::memcpy(magnitude.data(), &number, sizeof number);
  *this = BigInteger{.negative = false, .magnitude = std::move(magnitude)};
}

std::uint64_t Value::as_unsigned() const {
  const auto* big = std::get_if<BigInteger>(&variant_);
  if (big == nullptr) return narrow<std::uint64_t>(as_exactly<std::int64_t>());
  const auto magnitude = small_magnitude(*big);
  if (big->negative || !magnitude) refuse_type();
  return *magnitude;
}

void Value::refuse_type() const {
  fail(ErrorCode::kMismatch, "the value {} does not fit the type asked for",
       abbreviate(to_string()));
}

std::string Value::to_string() const {
  const auto tag = as_tagged(*this);
  return tag ? Printer{}(*tag) : std::visit(Printer{}, variant_);
}

bool Value::operator==(const Value& other) const {
  return variant_.index() == other.variant_.index() &&
         std::visit(
             [&]<typename T>(const T& own) { return same(own, std::get<T>(other.variant_)); },
             variant_);
}

}  // namespace shardkeep
