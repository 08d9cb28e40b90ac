#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

/// The name of a tensor or a value: a path of typed steps into nested state.
///
/// Most keys are one text step, and a string converts to that. Dots mean nothing, so
/// `Key("a.b")` and `Key("a").child("b")` differ, as do `child(25)` and `child("25")`.
class Key {
 public:
  struct Step {
    /// The numbers are part of the file format.
    enum class Kind : std::uint8_t { kText = 0, kInteger = 1, kListIndex = 2, kTupleIndex = 3 };

    Kind kind = Kind::kText;
    std::string text = {};    ///< For kText.
    std::int64_t number = 0;  ///< For the other kinds.
  };

  /// The root, which names nothing until it has a step.
  Key() = default;
  Key(std::string_view text);
  Key(const std::string& text) : Key(std::string_view(text)) {}
  Key(const char* text) : Key(std::string_view(text)) {}

  Key child(std::string_view text) const;
  Key child(std::int64_t number, Step::Kind kind = Step::Kind::kInteger) const;

  std::vector<Step> steps() const;

  /// The steps joined by dots.
  std::string to_string() const;

  /// An order fit for containers. It is not alphabetical.
  std::strong_ordering operator<=>(const Key&) const = default;

 private:
  friend struct KeyCodec;

  std::string encoded_;
};

}  // namespace shardkeep
