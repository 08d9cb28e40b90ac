#include "comm/communicator.h"

namespace shardkeep {
namespace {

class SingleProcess final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  int ranks_on_host() const override { return 1; }
  void minimum(std::span<std::uint64_t> /*numbers*/, Duration /*timeout*/) override {}
  std::uint64_t sum(std::uint64_t number, Duration /*timeout*/) override { return number; }
  void broadcast(Bytes& /*bytes*/, int /*root*/, Duration /*timeout*/) override {}
  std::vector<Message> exchange(std::vector<Message> outgoing, Duration /*timeout*/) override {
    return outgoing;
  }
  void transfer(int /*to*/, ByteSpan sent, int /*from*/, std::span<std::byte> received,
                Duration /*timeout*/) override {
    std::copy(sent.begin(), sent.end(), received.begin());
  }
  std::shared_ptr<Communicator> duplicate() override { return single_process(); }
};

}  // namespace

std::shared_ptr<Communicator> single_process() { return std::make_shared<SingleProcess>(); }

}  // namespace shardkeep
