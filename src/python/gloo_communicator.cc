#include "python/gloo_communicator.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace shardkeep::python {
namespace {

Bytes copy_of(nb::handle buffer) {
  const auto held = nb::borrow<nb::bytearray>(buffer);
  const auto* start = static_cast<const std::byte*>(held.data());
  return {start, start + held.size()};
}

nb::bytearray copy_of(const Bytes& bytes) { return nb::bytearray(bytes.data(), bytes.size()); }

/// Metadata is handed over as copies, since a call that fails may go on writing to them.
class PythonCommunicator final : public Communicator {
 public:
  explicit PythonCommunicator(nb::object gloo)
      : rank_(nb::cast<int>(gloo.attr("rank"))),
        size_(nb::cast<int>(gloo.attr("size"))),
        ranks_on_host_(nb::cast<int>(gloo.attr("ranks_on_host"))),
        gloo_(share(std::move(gloo))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int ranks_on_host() const override { return ranks_on_host_; }

  void minimum(std::span<std::uint64_t> numbers, Duration timeout) override {
    using Numbers = std::vector<std::uint64_t>;
    const Numbers least = talk([&] {
      const Numbers own(numbers.begin(), numbers.end());
      return nb::cast<Numbers>(gloo_->attr("minimum")(own, seconds(timeout)));
    });
    std::ranges::copy(least, numbers.begin());
  }

  std::uint64_t sum(std::uint64_t number, Duration timeout) override {
    return talk(
        [&] { return nb::cast<std::uint64_t>(gloo_->attr("sum")(number, seconds(timeout))); });
  }

  void broadcast(Bytes& bytes, int root, Duration timeout) override {
    bytes = talk(
        [&] { return copy_of(gloo_->attr("broadcast")(copy_of(bytes), root, seconds(timeout))); });
  }

  std::vector<Message> exchange(std::vector<Message> outgoing, Duration timeout) override {
    return talk([&] {
      nb::dict sent;
      for (const Message& message : std::exchange(outgoing, {})) {
        sent[nb::int_(message.peer)] = copy_of(message.bytes);
      }
      std::vector<Message> incoming;
      for (const nb::handle pair : gloo_->attr("exchange")(sent, seconds(timeout))) {
        incoming.push_back({nb::cast<int>(pair[0]), copy_of(pair[1])});
      }
      return incoming;
    });
  }

  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    talk([&] {
      gloo_->attr("transfer")(to, lend_memory(sent.data(), sent.size()), from,
                              lend_memory(received.data(), received.size()), seconds(timeout));
    });
  }

  std::shared_ptr<Communicator> duplicate() override {
    return talk([&] { return communicator(gloo_->attr("duplicate")()); });
  }

 private:
  template <typename Work>
  std::invoke_result_t<Work> talk(const Work& work) {
    return in_python(ErrorCode::kCommunication, work);
  }

  const int rank_;
  const int size_;
  const int ranks_on_host_;
  const Shared gloo_;
};

}  // namespace

std::shared_ptr<Communicator> communicator(nb::object gloo) {
  return std::make_shared<PythonCommunicator>(std::move(gloo));
}

}  // namespace shardkeep::python
