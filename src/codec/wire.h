#pragma once

// The compact encoding of messages between the ranks of one job. It is never stored.
//
// A struct can travel if it has `static auto fields(auto& self)`, which ties its members.

#include <bit>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "codec/checksum.h"
#include "shardkeep/key.h"
#include "shardkeep/value.h"
#include "tensor/box.h"
#include "tensor/key_codec.h"

namespace shardkeep {

/// Bytes to or from the rank `peer`.
struct Message {
  int peer = 0;
  Bytes bytes;
};

namespace wire {

template <typename T>
concept Number = std::integral<T> || std::is_enum_v<T>;

template <typename T>
concept Record = requires(T& record) { T::fields(record); };

class Writer {
 public:
  explicit Writer(Bytes& bytes) : bytes_(bytes) {}

  void put(const std::string& text);
  void put(const Key& key) { put(KeyCodec::encode(key)); }
  void put(const Box& box);
  void put(double number) { put_varint(std::bit_cast<std::uint64_t>(number)); }
  template <Number T>
  void put(T number) {
    put_varint(static_cast<std::uint64_t>(number));
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(items.size());
    for (const T& item : items) put(item);
  }
  template <typename T>
  void put(const std::optional<T>& item) {
    put(item.has_value());
    if (item) put(*item);
  }
  template <Record T>
  void put(const T& record) {
    std::apply([this](const auto&... field) { (this->put(field), ...); }, T::fields(record));
  }

 private:
  void put_varint(std::uint64_t number);

  Bytes& bytes_;
};

class Reader {
 public:
  explicit Reader(ByteSpan bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }

  void get(std::string& text);
  void get(Key& key);
  void get(Box& box);
  void get(double& number) { number = std::bit_cast<double>(get_varint()); }
  template <Number T>
  void get(T& number) {
    number = static_cast<T>(get_varint());
  }
  template <typename T>
  void get(std::vector<T>& items) {
    items.resize(get_count());
    for (T& item : items) get(item);
  }
  template <typename T>
  void get(std::optional<T>& item) {
    if (get_varint() != 0) get(item.emplace());
  }
  template <Record T>
  void get(T& record) {
    std::apply([this](auto&... field) { (this->get(field), ...); }, T::fields(record));
  }

 private:
  std::uint64_t get_varint();
  std::size_t get_count();

  ByteSpan rest_;
};

template <typename T>
Bytes encode(const T& item) {
  Bytes bytes;
  bytes.reserve(128);
  Writer(bytes).put(item);
  return bytes;
}

template <typename... Items>
Digest digest(const Items&... items) {
  Bytes bytes;
  bytes.reserve(128);
  (Writer(bytes).put(items), ...);
  return digest_of(bytes);
}

template <typename T>
T decode(ByteSpan bytes) {
  T item{};
  Reader(bytes).get(item);
  return item;
}

/// Calls `visit(sender, item)` for every item in `messages`, each of which is a run of T.
template <typename T, typename Visit>
void for_each(const std::vector<Message>& messages, const Visit& visit) {
  for (const Message& message : messages) {
    for (Reader reader(message.bytes); !reader.done();) {
      T item{};
      reader.get(item);
      visit(message.peer, std::move(item));
    }
  }
}

template <typename T>
std::vector<T> decode_all(const std::vector<Message>& messages) {
  std::vector<T> items;
  for_each<T>(messages, [&](int /*sender*/, T item) { items.push_back(std::move(item)); });
  return items;
}

/// Collects items into one message for each rank that is sent any.
class Outbox {
 public:
  template <typename T>
  void send(int peer, const T& item) {
    Writer(bytes_for(peer)).put(item);
  }

  std::vector<Message> take() { return std::move(messages_); }

 private:
  Bytes& bytes_for(int peer);

  std::vector<Message> messages_;  ///< By ascending peer.
};

}  // namespace wire
}  // namespace shardkeep
