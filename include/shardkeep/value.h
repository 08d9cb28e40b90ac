#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace shardkeep {

using Bytes = std::vector<std::byte>;

/// State that is not a tensor. The grammar is closed, so nothing stored is ever executed.
class Value {
 public:
  /// An integer outside the range of int64, such as the state of a 128-bit generator.
  struct BigInteger {
    bool negative = false;
    Bytes magnitude;  ///< Least significant byte first.
  };
  using List = std::vector<Value>;
  struct Tuple {
    List items;
  };
  /// Keeps its order. Any value can be a key.
  using Map = std::vector<std::pair<Value, Value>>;
  using Variant = std::variant<std::nullptr_t, bool, std::int64_t, BigInteger, double, std::string,
                               Bytes, List, Tuple, Map>;

  Value() = default;
  Value(std::nullptr_t) {}
  template <std::integral T>
  Value(T number) {
    if constexpr (std::same_as<T, bool>) {
      variant_ = number;
    } else if constexpr (std::signed_integral<T>) {
      variant_ = std::int64_t{number};
    } else {
      set_unsigned(number);
    }
  }
  Value(BigInteger number);
  Value(double number) : variant_(number) {}
  Value(std::string text) : variant_(std::move(text)) {}
  Value(std::string_view text) : variant_(std::string(text)) {}
  Value(const char* text) : variant_(std::string(text)) {}
  Value(Bytes bytes) : variant_(std::move(bytes)) {}
  Value(List list) : variant_(std::move(list)) {}
  Value(Tuple tuple) : variant_(std::move(tuple)) {}
  Value(Map map) : variant_(std::move(map)) {}

  const Variant& variant() const { return variant_; }

  /// The content as T: an alternative of Variant, any integer type that it fits, or float.
  /// Throws kMismatch otherwise.
  template <typename T>
  T as() const {
    if constexpr (std::integral<T> && !std::same_as<T, bool>) {
      if constexpr (std::signed_integral<T>) {
        return narrow<T>(as_exactly<std::int64_t>());
      } else {
        return narrow<T>(as_unsigned());
      }
    } else if constexpr (std::floating_point<T>) {
      return static_cast<T>(as_exactly<double>());
    } else {
      return as_exactly<T>();
    }
  }

  /// Written the way Python would, for people to read.
  std::string to_string() const;

  /// Same types and same content. Floats compare by their bits, so a NaN equals itself.
  bool operator==(const Value& other) const;

 private:
  template <typename T>
  const T& as_exactly() const {
    if (!std::holds_alternative<T>(variant_)) refuse_type();
    return std::get<T>(variant_);
  }
  template <typename T, typename Wide>
  T narrow(Wide number) const {
    if (!std::in_range<T>(number)) refuse_type();
    return static_cast<T>(number);
  }
  void set_unsigned(std::uint64_t number);
  std::uint64_t as_unsigned() const;
  [[noreturn]] void refuse_type() const;

  Variant variant_;
};

}  // namespace shardkeep
