#include "codec/wire.h"

#include <algorithm>

#include "base/errors.h"
#include "tensor/key_codec.h"

namespace shardkeep::wire {
namespace {

[[noreturn]] void refuse() {
  fail(ErrorCode::kInternal, "a message is malformed; do all ranks run the same Shardkeep?");
}

}  // namespace

void Writer::put_varint(std::uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes_.push_back(static_cast<std::byte>(number | 0x80));
  bytes_.push_back(static_cast<std::byte>(number));
}

void Writer::put(const std::string& text) {
  put(text.size());
  const ByteSpan bytes = bytes_of(text);
  bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
}

void Writer::put(const Box& box) {
  put(box.offset);
  put(box.extent);
}

std::uint64_t Reader::get_varint() {
  std::uint64_t number = 0;
  for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
    const auto byte = std::to_integer<std::uint64_t>(rest_.front());
    rest_ = rest_.subspan(1);
    number |= (byte & 0x7f) << shift;
    if (byte < 0x80) return number;
  }
  refuse();
}

std::size_t Reader::get_count() {
  const std::uint64_t count = get_varint();
  if (count > rest_.size()) refuse();
  return count;
}

void Reader::get(std::string& text) {
  const std::size_t size = get_count();
  text = text_of(rest_.first(size));
  rest_ = rest_.subspan(size);
}

void Reader::get(Key& key) {
  const std::size_t size = get_count();
  key = KeyCodec::decode(text_of(rest_.first(size)));
  rest_ = rest_.subspan(size);
}

void Reader::get(Box& box) {
  get(box.offset);
  get(box.extent);
}

Bytes& Outbox::bytes_for(int peer) {
  auto place = std::ranges::lower_bound(messages_, peer, {}, &Message::peer);
  if (place == messages_.end() || place->peer != peer) place = messages_.insert(place, {peer, {}});
  return place->bytes;
}

}  // namespace shardkeep::wire
