// Collective calls in which no rank has more than 2 log2(N) links.

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "comm/network.h"

namespace shardkeep {
namespace {

enum class Collective : std::uint8_t { kMinimum, kSum, kBroadcast, kExchange };

/// The receiver must know how much to expect, so every message begins with one of these. Most fit
/// in it, and the rest of a longer one follows.
struct Frame {
  std::uint64_t length = 0;
  Collective collective = {};
  std::array<std::byte, 1015> start = {};
};
static_assert(sizeof(Frame) == 1024);

/// A place in a binary tree whose nodes are numbered in preorder. A child is then a power of two
/// after its parent, and so a neighbour.
struct TreeNode {
  TreeNode(int node, int size) {
    int step = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));  // To the right.
    for (int at = 0; at != node; step /= 2) {
      parent = at;
      at += node < at + step ? 1 : step;
    }
    if (step > 1 && node + 1 < size) children.push_back(node + 1);
    if (step > 1 && node + step < size) children.push_back(node + step);
  }

  int parent = kNoPeer;
  std::vector<int> children;
};

/// A message of an exchange, on its way.
struct Parcel {
  static auto fields(auto& self) { return std::tie(self.sender, self.distance, self.bytes); }

  int sender = 0;
  int distance = 0;  ///< From the sender to the receiver.
  std::string bytes;
};

/// All ranks agree on the order of any two links, so none wait for each other in a circle. Of the
/// links of one length, every other one can be made at once.
void sort_for_connecting(int rank, std::vector<int>& peers) {
  std::ranges::sort(peers, {}, [&](int peer) {
    const int length = std::abs(peer - rank);
    return std::pair(length, std::min(peer, rank) / length % 2);
  });
}

class TreeCommunicator final : public Communicator {
 public:
  explicit TreeCommunicator(std::shared_ptr<Network> network)
      : network_(std::move(network)), rank_(network_->rank()), size_(network_->size()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int ranks_on_host() const override { return network_->ranks_on_host(); }

  void minimum(std::span<std::uint64_t> numbers, Duration timeout) override {
    reduce(Collective::kMinimum, numbers, timeout);
  }

  std::uint64_t sum(std::uint64_t number, Duration timeout) override {
    reduce(Collective::kSum, {&number, 1}, timeout);
    return number;
  }

  void broadcast(Bytes& bytes, int root, Duration timeout) override {
    const TreeNode node(ahead_of(rank_, -root), size_);
    if (rank_ != root)
      bytes = pass(Collective::kBroadcast, kNoPeer, {}, ahead_of(root, node.parent), timeout);
    for (const int child : node.children)
      pass(Collective::kBroadcast, ahead_of(root, child), bytes, kNoPeer, timeout);
  }

  // This is Bruck's algorithm: in round k, a parcel goes 2^k ranks further if its distance has that
  // bit. So a rank hears from one rank in each round, and need not know the senders.
  std::vector<Message> exchange(std::vector<Message> outgoing, Duration timeout) override {
    std::vector<Parcel> parcels;
    for (; !outgoing.empty(); outgoing.pop_back()) {
      const auto& [peer, bytes] = outgoing.back();
      parcels.push_back({rank_, ahead_of(peer, -rank_), std::string(text_of(bytes))});
    }
    for (int hop = 1; hop < size_; hop *= 2) {
      const Bytes arrived = pass(Collective::kExchange, ahead_of(rank_, hop), pack(parcels, hop),
                                 ahead_of(rank_, -hop), timeout);
      for (wire::Reader reader(arrived); !reader.done();) reader.get(parcels.emplace_back());
    }
    std::vector<Message> incoming;
    for (; !parcels.empty(); parcels.pop_back()) {
      const ByteSpan bytes = bytes_of(parcels.back().bytes);
      incoming.push_back({parcels.back().sender, Bytes(bytes.begin(), bytes.end())});
    }
    std::ranges::sort(incoming, {}, &Message::peer);
    return incoming;
  }

  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    if (to == rank_) {
      copy_bytes(sent, received.data());
      return;
    }
    std::erase_if(extra_links_, [&](int peer) {
      if (peer != to && peer != from) network_->disconnect(peer);
      return peer != to && peer != from;
    });
    std::vector<int> peers;
    if (!sent.empty()) peers.push_back(to);
    if (!received.empty()) peers.push_back(from);
    sort_for_connecting(rank_, peers);
    for (const int peer : peers) {
      if (is_neighbour(peer)) continue;
      extra_links_.insert(peer);
      network_->connect(peer, timeout);
    }
    if (!peers.empty()) network_->transfer(to, sent, from, received, timeout);
  }

  std::shared_ptr<Communicator> duplicate() override {
    return tree_communicator(network_->duplicate());
  }

  void abandon(const Error& reason) noexcept override { network_->abandon(reason); }

 private:
  int ahead_of(int rank, int distance) const { return (rank + distance + size_) % size_; }

  bool is_neighbour(int peer) const {
    return std::has_single_bit(static_cast<unsigned>(ahead_of(peer, -rank_))) ||
           std::has_single_bit(static_cast<unsigned>(ahead_of(rank_, -peer)));
  }

  /// Up the tree and down again. Ranks 0 and 1 swap what they have, which saves a step.
  void reduce(Collective collective, std::span<std::uint64_t> numbers, Duration timeout) {
    if (size_ == 1) return;
    const auto own = [&] { return wire::encode(std::vector(numbers.begin(), numbers.end())); };
    const auto take = [&](const Bytes& message, bool is_result) {
      const auto others = wire::decode<std::vector<std::uint64_t>>(message);
      if (others.size() != numbers.size()) refuse_other_call();
      std::ranges::transform(numbers, others, numbers.begin(), [&](auto ours, auto theirs) {
        if (is_result) return theirs;
        return collective == Collective::kSum ? ours + theirs : std::min(ours, theirs);
      });
    };
    TreeNode node(rank_, size_);
    std::erase(node.children, 1);
    for (const int child : node.children)
      take(pass(collective, kNoPeer, {}, child, timeout), false);
    const int above = rank_ == 0 ? 1 : node.parent;
    take(pass(collective, above, own(), above, timeout), rank_ > 1);
    for (const int child : node.children) pass(collective, child, own(), kNoPeer, timeout);
  }

  /// Takes the parcels that go on by `hop` out of `parcels`.
  static Bytes pack(std::vector<Parcel>& parcels, int hop) {
    const auto leaving = std::ranges::partition(
        parcels, [&](const Parcel& parcel) { return (parcel.distance & hop) == 0; });
    constexpr std::size_t kMostOverhead = 20;
    std::size_t length = 0;
    for (const Parcel& parcel : leaving) length += parcel.bytes.size() + kMostOverhead;
    Bytes bytes;
    bytes.reserve(length);
    for (const Parcel& parcel : leaving) wire::Writer(bytes).put(parcel);
    parcels.erase(leaving.begin(), leaving.end());
    return bytes;
  }

  /// Sends a message of any length to `to`, and returns one from `from`. Either may be kNoPeer.
  Bytes pass(Collective collective, int to, ByteSpan message, int from, Duration timeout) {
    Frame out = {message.size(), collective};
    Frame in = {0, collective};
    const ByteSpan start = message.first(std::min(message.size(), out.start.size()));
    std::ranges::copy(start, out.start.begin());
    network_->transfer(to, std::as_bytes(std::span(&out, to == kNoPeer ? 0 : 1)), from,
                       std::as_writable_bytes(std::span(&in, from == kNoPeer ? 0 : 1)), timeout);
    if (in.collective != collective) refuse_other_call();

    Bytes received(in.length);
    const std::size_t framed = std::min(received.size(), in.start.size());
    std::copy_n(in.start.begin(), framed, received.begin());
    if (start.size() < message.size() || framed < received.size()) {
      network_->transfer(to, message.subspan(start.size()), from,
                         std::span(received).subspan(framed), timeout);
    }
    return received;
  }

  [[noreturn]] void refuse_other_call() {
    const Error error = make_error(ErrorCode::kCommunication,
                                   "rank {} and a neighbour are in different calls", rank_);
    abandon(error);
    throw Error(error);
  }

  const std::shared_ptr<Network> network_;
  const int rank_;
  const int size_;
  std::set<int> extra_links_;  ///< They last while `transfer` keeps its peers.
};

}  // namespace

std::vector<int> neighbours(int rank, int size) {
  std::set<int> unique;
  for (int distance = 1; distance < size; distance *= 2)
    unique.insert({(rank + distance) % size, (rank - distance + size) % size});
  std::vector<int> peers(unique.begin(), unique.end());
  sort_for_connecting(rank, peers);
  return peers;
}

std::shared_ptr<Communicator> tree_communicator(std::shared_ptr<Network> network) {
  return std::make_shared<TreeCommunicator>(std::move(network));
}

}  // namespace shardkeep
