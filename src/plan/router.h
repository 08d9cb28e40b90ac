#pragma once

// Messages between any ranks, at a cost to each that does not grow with the job.
//
// A packet goes to the rank whose range of hashes has its address. It gets there in hops, through
// ever larger blocks of neighbouring ranks, and at each stop the packets with one address are
// merged into one. So a rank has few peers, and one packet speaks for all that have the same to
// say.

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "plan/peers.h"

namespace shardkeep {

using Address = Digest;

/// A T can travel, and has `void merge(T later)`. Packets are merged in the order of their ranks.
template <typename T>
struct Packet {
  static auto fields(auto& self) { return std::tie(self.address, self.body); }

  Address address;
  T body;
};

/// The body of a packet whose address says it all.
struct Blank {
  static auto fields(auto& /*self*/) { return std::tie(); }
  void merge(Blank /*later*/) {}
};

/// What only one rank sends to its address.
template <typename T>
struct Sole {
  static auto fields(auto& self) { return std::tie(self.item); }
  void merge(const Sole& /*later*/) {}

  T item;
};

template <typename T>
class PacketMap : public std::map<Address, T> {
 public:
  void post(const Address& address, T body) {
    const auto place = this->lower_bound(address);
    if (place != this->end() && place->first == address) {
      place->second.merge(std::move(body));
    } else {
      this->emplace_hint(place, address, std::move(body));
    }
  }
};

/// What became of one packet in a keyed reduction.
template <typename T>
struct Reduced {
  static auto fields(auto& self) { return std::tie(self.total, self.count, self.position); }
  void merge(Reduced&& later) {
    total.merge(std::move(later.total));
    count += later.count;
  }

  T total;                    ///< All the packets with its address, merged.
  std::int64_t count = 1;     ///< Of those packets.
  std::int64_t position = 0;  ///< Its own among them, by rank.
};

/// The calls that move packets are collective.
class Router {
 public:
  /// Each hop joins at most this many blocks.
  static constexpr int kMaxRadix = 32;

  explicit Router(Peers& peers);

  Peers& peers() const { return peers_; }

  /// An address that leads to `rank`, and keeps 96 bits of `name`.
  Address address_at(int rank, const Digest& name) const;

  /// Returns the packets for this rank.
  template <typename T>
  PacketMap<T> deliver(PacketMap<T> packets) const {
    for (const int blocks : blocks_) packets = open<T>(forward(blocks, std::move(packets)));
    return packets;
  }

  /// Returns all of the packets on the last rank. They are merged first, so that this rank gets one
  /// packet for each address. If there is none, it takes one reduction of one number, and all get
  /// nothing.
  template <typename T>
  std::optional<PacketMap<T>> collect(PacketMap<T> packets) const {
    if (peers_.sum(packets.size()) == 0) return std::nullopt;
    PacketMap<T> merged;
    for (auto& [address, body] : deliver(std::move(packets))) {
      merged.post(address_at(peers_.size() - 1, address), std::move(body));
    }
    return deliver(std::move(merged));
  }

  /// Returns all of the packets on every rank, merged by address.
  template <typename T>
  std::vector<T> share_all(PacketMap<T> packets) const {
    auto collected = collect(std::move(packets));
    if (!collected) return {};
    std::vector<T> all;
    for (auto& [address, body] : *collected) all.push_back(std::move(body));
    return peers_.broadcast(all, peers_.size() - 1);
  }

  /// Returns an answer for each question. The rank that a merged question reaches calls
  /// `respond(address, question)`. On the way back, `narrow(answer, question)` gives the answer to
  /// each of the questions that were merged, in order, and may change `answer` as it goes.
  template <typename Question, typename Respond, typename Narrow>
  auto ask(const std::vector<Packet<Question>>& questions, const Respond& respond,
           const Narrow& narrow) const {
    using Answer = std::invoke_result_t<Respond, const Address&, Question>;
    std::vector<Packet<Question>> packets = questions;
    std::ranges::stable_sort(packets, {}, &Packet<Question>::address);
    merge_neighbours(packets);
    std::vector<std::vector<Address>> held = {addresses_of(packets)};
    std::vector<std::vector<Message>> arrived;
    for (const int blocks : blocks_) {
      packets = open_sorted<Question>(arrived.emplace_back(forward(blocks, std::move(packets))));
      held.push_back(addresses_of(packets));
    }

    // Ranks rise with addresses, so answers come back in the order of `held` and need no address.
    std::vector<Answer> answers;
    answers.reserve(packets.size());
    for (auto& [address, question] : packets)
      answers.push_back(respond(address, std::move(question)));
    packets = decltype(packets)();
    const auto answer = [&](const Packet<Question>& packet) -> Answer {
      const auto place = std::ranges::lower_bound(held.back(), packet.address);
      return narrow(answers[place - held.back().begin()], packet.body);
    };
    for (; !arrived.empty(); arrived.pop_back(), held.pop_back()) {
      wire::Outbox outbox;
      wire::for_each<Packet<Question>>(
          arrived.back(), [&](int peer, const auto& packet) { outbox.send(peer, answer(packet)); });
      answers = std::vector<Answer>();
      const std::vector<Message> replies = peers_.exchange(outbox.take());
      answers.reserve(held[held.size() - 2].size());
      wire::for_each<Answer>(replies,
                             [&](int /*peer*/, Answer one) { answers.push_back(std::move(one)); });
    }
    std::vector<Answer> own;
    own.reserve(questions.size());
    for (const Packet<Question>& packet : questions) own.push_back(answer(packet));
    return own;
  }

  /// Returns `respond(address)` for each of `addresses`, from the rank that it leads to.
  template <typename Respond>
  auto look_up(const std::vector<Address>& addresses, const Respond& respond) const {
    std::vector<Packet<Blank>> questions;
    questions.reserve(addresses.size());
    for (const Address& address : addresses) questions.push_back({address, {}});
    return ask(
        questions, [&](const Address& address, Blank) { return respond(address); },
        [](const auto& answer, Blank) { return answer; });
  }

  /// A reduction for each address, among the ranks that have a packet for it.
  template <typename T>
  std::vector<Reduced<T>> reduce_by_key(std::vector<Packet<T>> packets) const {
    std::vector<Packet<Reduced<T>>> counted;
    counted.reserve(packets.size());
    for (auto& [address, body] : std::exchange(packets, {})) {
      counted.push_back({address, {std::move(body)}});
    }
    return ask(
        counted, [](const Address&, Reduced<T> all) { return all; },
        [](Reduced<T>& all, const Reduced<T>& some) {
          return Reduced<T>{all.total, all.count,
                            std::exchange(all.position, all.position + some.count)};
        });
  }

 private:
  /// The rank that has `address` in this rank's block, when the job is cut into `blocks`.
  int stop_for(const Address& address, int blocks) const;

  template <typename T>
  std::vector<Message> forward(int blocks, PacketMap<T> packets) const {
    wire::Outbox outbox;
    for (; !packets.empty(); packets.erase(packets.begin())) {
      auto& [address, body] = *packets.begin();
      outbox.send(stop_for(address, blocks), Packet<T>{address, std::move(body)});
    }
    return peers_.exchange(outbox.take());
  }

  template <typename T>
  std::vector<Message> forward(int blocks, std::vector<Packet<T>> packets) const {
    wire::Outbox outbox;
    for (const Packet<T>& packet : std::exchange(packets, {}))
      outbox.send(stop_for(packet.address, blocks), packet);
    return peers_.exchange(outbox.take());
  }

  /// Merges those that have one address, and are next to each other.
  template <typename T>
  static void merge_neighbours(std::vector<Packet<T>>& packets) {
    std::size_t kept = 0;
    for (std::size_t i = 0; i < packets.size(); ++i) {
      if (kept > 0 && packets[kept - 1].address == packets[i].address) {
        packets[kept - 1].body.merge(std::move(packets[i].body));
      } else if (kept++ != i) {
        packets[kept - 1] = std::move(packets[i]);
      }
    }
    packets.resize(kept);
  }

  /// The packets of each message are sorted by address, and so is the result.
  template <typename T>
  static std::vector<Packet<T>> open_sorted(const std::vector<Message>& messages) {
    std::vector<Packet<T>> packets;
    for (const Message& message : messages) {
      const auto earlier = std::ssize(packets);
      for (wire::Reader reader(message.bytes); !reader.done();) reader.get(packets.emplace_back());
      std::ranges::inplace_merge(packets, packets.begin() + earlier, {}, &Packet<T>::address);
      merge_neighbours(packets);
    }
    return packets;
  }

  template <typename T>
  static PacketMap<T> open(const std::vector<Message>& messages) {
    PacketMap<T> packets;
    wire::for_each<Packet<T>>(messages, [&](int /*sender*/, Packet<T> packet) {
      packets.post(packet.address, std::move(packet.body));
    });
    return packets;
  }

  template <typename T>
  static std::vector<Address> addresses_of(const std::vector<Packet<T>>& packets) {
    std::vector<Address> addresses;
    addresses.reserve(packets.size());
    for (const auto& [address, body] : packets) addresses.push_back(address);
    return addresses;
  }

  Peers& peers_;
  std::vector<int> blocks_;  ///< For each hop. Each divides the one before, and the last is 1.
};

}  // namespace shardkeep
