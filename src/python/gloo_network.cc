#include "python/gloo_network.h"

#include <ifaddrs.h>
#include <nanobind/stl/vector.h>
#include <net/if.h>
#include <netdb.h>

#include <array>

#include "python/values.h"

namespace shardkeep::python {
namespace {

/// Its duplicates use the same links on a second channel. They are for calls that the caller's
/// thread makes during a background save, so they never run at the same time as each other.
class GlooNetwork final : public Network {
 public:
  explicit GlooNetwork(nb::object gloo)
      : rank_(nb::cast<int>(gloo.attr("rank"))),
        size_(nb::cast<int>(gloo.attr("size"))),
        ranks_on_host_(nb::cast<int>(gloo.attr("ranks_on_host"))),
        gloo_(share(std::move(gloo))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int ranks_on_host() const override { return ranks_on_host_; }

  void connect(int peer, Duration timeout) override {
    talk([&] { return gloo_->attr("connect")(peer, seconds(timeout)); });
  }

  void disconnect(int peer) override {
    talk([&] { return gloo_->attr("disconnect")(peer); });
  }

  void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                Duration timeout) override {
    talk([&] {
      return gloo_->attr("transfer")(channel_, to, lend_memory(sent.data(), sent.size()), from,
                                     lend_memory(received.data(), received.size()),
                                     seconds(timeout));
    });
  }

  std::shared_ptr<Network> duplicate() override {
    auto other = std::make_shared<GlooNetwork>(*this);
    other->channel_ = 1;
    return other;
  }

  void abandon(const Error& reason) noexcept override {
    error_from(
        [&] { talk([&] { return gloo_->attr("abandon")(printable(reason.what()).c_str()); }); });
  }

 private:
  /// `call` returns an Error, or None.
  template <typename Call>
  static void talk(const Call& call) {
    in_python(ErrorCode::kCommunication, [&] {
      if (const nb::object error = call(); !error.is_none()) throw to_error(error);
    });
  }

  const int rank_;
  const int size_;
  const int ranks_on_host_;
  const Shared gloo_;
  int channel_ = 0;
};

/// The names and addresses of those that are up, in the order in which NCCL sees them.
nb::list network_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  nb::list found;
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || (one->ifa_flags & IFF_RUNNING) == 0) continue;
    std::array<char, NI_MAXHOST> address = {};
    const bool is_ip = ::getnameinfo(one->ifa_addr, sizeof(sockaddr_storage), address.data(),
                                     address.size(), nullptr, 0, NI_NUMERICHOST) == 0;
    if (is_ip) found.append(nb::make_tuple(from_text(one->ifa_name), from_text(address.data())));
  }
  return found;
}

}  // namespace

std::shared_ptr<Network> network(nb::object gloo) {
  return std::make_shared<GlooNetwork>(std::move(gloo));
}

void bind_network(nb::module_& module) {
  module.def("neighbours", neighbours);
  module.def("network_interfaces", network_interfaces);
}

}  // namespace shardkeep::python
