#pragma once

// Messages between any ranks, at a cost to each that does not grow with the job.
//
// A letter goes to the rank whose range of hashes has its address. It gets there in hops, through
// ever larger blocks of neighbouring ranks, and at each stop the letters with one address are
// merged into one. So a rank has few peers, and one letter speaks for all that have the same to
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

/// A T can travel, and has `void merge(T later)`. Letters are merged in the order of their ranks.
template <typename T>
struct Letter {
  static auto fields(auto& self) { return std::tie(self.address, self.body); }

  Address address;
  T body;
};

/// The body of a letter whose address says it all.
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
class Mail : public std::map<Address, T> {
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

/// What became of one letter in a tally.
template <typename T>
struct Tallied {
  static auto fields(auto& self) { return std::tie(self.total, self.count, self.position); }
  void merge(Tallied&& later) {
    total.merge(std::move(later.total));
    count += later.count;
  }

  T total;                    ///< All the letters with its address, merged.
  std::int64_t count = 1;     ///< Of those letters.
  std::int64_t position = 0;  ///< Its own among them, by rank.
};

/// The calls that move letters are collective.
class Router {
 public:
  /// Each hop joins at most this many blocks.
  static constexpr int kMaxRadix = 32;

  explicit Router(Peers& peers);

  Peers& peers() const { return peers_; }

  /// An address that leads to `rank`, and keeps 96 bits of `name`.
  Address address_at(int rank, const Digest& name) const;

  /// Returns the mail for this rank.
  template <typename T>
  Mail<T> deliver(Mail<T> mail) const {
    for (const int blocks : blocks_) mail = open<T>(forward(blocks, std::move(mail)));
    return mail;
  }

  /// Returns all of the mail on the last rank. It is merged first, so that this rank gets one
  /// letter for each address. If there is none, it takes one reduction of one number, and all get
  /// nothing.
  template <typename T>
  std::optional<Mail<T>> collect(Mail<T> mail) const {
    if (peers_.sum(mail.size()) == 0) return std::nullopt;
    Mail<T> merged;
    for (auto& [address, body] : deliver(std::move(mail))) {
      merged.post(address_at(peers_.size() - 1, address), std::move(body));
    }
    return deliver(std::move(merged));
  }

  /// Returns an answer for each question. The rank that a merged question reaches calls
  /// `respond(address, question)`. On the way back, `narrow(answer, question)` gives the answer to
  /// each of the questions that were merged, in order, and may change `answer` as it goes.
  template <typename Question, typename Respond, typename Narrow>
  auto ask(const std::vector<Letter<Question>>& questions, const Respond& respond,
           const Narrow& narrow) const {
    using Answer = std::invoke_result_t<Respond, const Address&, Question>;
    Mail<Question> mail;
    for (const auto& [address, question] : questions) mail.post(address, question);
    std::vector<std::vector<Address>> held = {addresses_of(mail)};
    std::vector<std::vector<Message>> arrived;
    for (const int blocks : blocks_) {
      mail = open<Question>(arrived.emplace_back(forward(blocks, std::move(mail))));
      held.push_back(addresses_of(mail));
    }

    // Ranks rise with addresses, so answers come back in the order of `held` and need no address.
    std::vector<Answer> answers;
    answers.reserve(mail.size());
    for (auto& [address, question] : mail) answers.push_back(respond(address, std::move(question)));
    mail.clear();
    const auto answer = [&](const Letter<Question>& letter) -> Answer {
      const auto place = std::ranges::lower_bound(held.back(), letter.address);
      return narrow(answers[place - held.back().begin()], letter.body);
    };
    for (; !arrived.empty(); arrived.pop_back(), held.pop_back()) {
      wire::Outbox outbox;
      wire::for_each<Letter<Question>>(
          arrived.back(), [&](int peer, const auto& letter) { outbox.send(peer, answer(letter)); });
      answers = std::vector<Answer>();
      answers = wire::decode_all<Answer>(peers_.exchange(outbox.take()));
    }
    std::vector<Answer> own;
    own.reserve(questions.size());
    for (const Letter<Question>& letter : questions) own.push_back(answer(letter));
    return own;
  }

  /// Returns `respond(address)` for each of `addresses`, from the rank that it leads to.
  template <typename Respond>
  auto look_up(const std::vector<Address>& addresses, const Respond& respond) const {
    std::vector<Letter<Blank>> questions;
    questions.reserve(addresses.size());
    for (const Address& address : addresses) questions.push_back({address, {}});
    return ask(
        questions, [&](const Address& address, Blank) { return respond(address); },
        [](const auto& answer, Blank) { return answer; });
  }

  /// A reduction for each address, among the ranks that have a letter for it.
  template <typename T>
  std::vector<Tallied<T>> tally(std::vector<Letter<T>> letters) const {
    std::vector<Letter<Tallied<T>>> counted;
    counted.reserve(letters.size());
    for (auto& [address, body] : std::exchange(letters, {})) {
      counted.push_back({address, {std::move(body)}});
    }
    return ask(
        counted, [](const Address&, Tallied<T> all) { return all; },
        [](Tallied<T>& all, const Tallied<T>& some) {
          return Tallied<T>{all.total, all.count,
                            std::exchange(all.position, all.position + some.count)};
        });
  }

 private:
  /// The rank that has `address` in this rank's block, when the job is cut into `blocks`.
  int stop_for(const Address& address, int blocks) const;

  template <typename T>
  std::vector<Message> forward(int blocks, Mail<T> mail) const {
    wire::Outbox outbox;
    for (; !mail.empty(); mail.erase(mail.begin())) {
      auto& [address, body] = *mail.begin();
      outbox.send(stop_for(address, blocks), Letter<T>{address, std::move(body)});
    }
    return peers_.exchange(outbox.take());
  }

  template <typename T>
  static Mail<T> open(const std::vector<Message>& messages) {
    Mail<T> mail;
    wire::for_each<Letter<T>>(messages, [&](int /*sender*/, Letter<T> letter) {
      mail.post(letter.address, std::move(letter.body));
    });
    return mail;
  }

  template <typename T>
  static std::vector<Address> addresses_of(const Mail<T>& mail) {
    std::vector<Address> addresses;
    addresses.reserve(mail.size());
    for (const auto& [address, body] : mail) addresses.push_back(address);
    return addresses;
  }

  Peers& peers_;
  std::vector<int> blocks_;  ///< For each hop. Each divides the one before, and the last is 1.
};

}  // namespace shardkeep
