#include "shardkeep/key.h"

#include <bit>
#include <utility>

#include "base/errors.h"
#include "tensor/key_codec.h"

namespace shardkeep {
namespace {

static_assert(std::endian::native == std::endian::little,
              "Keys and tensor bytes are stored as they lie in memory");

template <typename T>
void append(std::string& bytes, T number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

std::string_view take_bytes(std::string_view& rest, std::size_t count) {
  if (rest.size() < count) fail(ErrorCode::kCorrupt, "a key is cut short");
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

template <typename T>
T take(std::string_view& rest) {
  T number{};
  take_bytes(rest, sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

/// Throws if `rest` is malformed.
template <typename Visit>
void for_each_step(std::string_view rest, const Visit& visit) {
  using Kind = Key::Step::Kind;
  while (!rest.empty()) {
    const auto kind = take<Kind>(rest);
    if (kind > Kind::kTupleIndex) fail(ErrorCode::kCorrupt, "a key has an unknown step");
    if (kind == Kind::kText) {
      const auto length = take<std::uint32_t>(rest);
      visit(kind, take_bytes(rest, length), 0);
    } else {
      visit(kind, std::string_view(), take<std::int64_t>(rest));
    }
  }
}

}  // namespace

Key::Key(std::string_view text) : Key(Key().child(text)) {}

Key Key::child(std::string_view text) const {
  Key key;
  key.encoded_.reserve(encoded_.size() + sizeof(Step::Kind) + sizeof(std::uint32_t) + text.size());
  key.encoded_ = encoded_;
  append(key.encoded_, Step::Kind::kText);
  append(key.encoded_, static_cast<std::uint32_t>(text.size()));
  key.encoded_ += text;
  return key;
}

Key Key::child(std::int64_t number, Step::Kind kind) const {
  if (kind == Step::Kind::kText) return child(std::to_string(number));
  Key key = *this;
  append(key.encoded_, kind);
  append(key.encoded_, number);
  return key;
}

std::vector<Key::Step> Key::steps() const {
  std::vector<Step> steps;
  for_each_step(encoded_, [&](Step::Kind kind, std::string_view text, std::int64_t number) {
    steps.push_back({kind, std::string(text), number});
  });
  return steps;
}

std::string Key::to_string() const {
  std::string text;
  const char* separator = "";
  for (const Step& step : steps()) {
    text += std::exchange(separator, ".");
    text += step.kind == Step::Kind::kText ? step.text : std::to_string(step.number);
  }
  return text;
}

Key KeyCodec::decode(std::string_view bytes) {
  Key key;
  key.encoded_ = bytes;
  for_each_step(bytes, [](auto... /*step*/) {});
  return key;
}

}  // namespace shardkeep
