#include "support/job.h"

#include <array>
#include <map>

#include "shardkeep/mpi.h"

namespace shardkeep::test {
namespace {

constexpr Duration kPatience = std::chrono::minutes(3);

/// Waits go through communicators of ours, since MPI's own would spin on the few cores.
struct World {
  World() {
    for (int ranks = 1; ranks <= kWorldSize; ++ranks) {
      MPI_Comm_split(MPI_COMM_WORLD, all->rank() < ranks ? 0 : MPI_UNDEFINED, 0, &first[ranks]);
      if (all->rank() < ranks) side[ranks] = mpi::communicator(first[ranks]);
    }
    Bytes name = wire::encode(own_folder.path().string());
    all->broadcast(name, 0, kPatience);
    folder = wire::decode<std::string>(name);
  }

  std::shared_ptr<Communicator> all = mpi::communicator(MPI_COMM_WORLD);
  std::map<int, MPI_Comm> first;
  std::map<int, std::shared_ptr<Communicator>> side;
  TempFolder own_folder;
  Path folder;
  int paths = 0;
};

std::unique_ptr<World> world;

}  // namespace

Job::Job(std::shared_ptr<Communicator> own, std::shared_ptr<Communicator> side)
    : rank(own->rank()),
      size(own->size()),
      communicator(std::move(own)),
      checkpointer(communicator, {.timeout = std::chrono::minutes(1)}),
      side_(std::move(side)) {}

std::int64_t Job::sum(std::int64_t number) const {
  wire::Outbox outbox;
  for (int peer = 0; peer < size; ++peer) outbox.send(peer, number);
  std::int64_t total = 0;
  wire::for_each<std::int64_t>(side_->exchange(outbox.take(), kPatience),
                               [&](int /*peer*/, std::int64_t part) { total += part; });
  return total;
}

testing::AssertionResult Job::all_fail(const std::function<void()>& work, ErrorCode code,
                                       const std::vector<std::string>& words) const {
  const auto error = error_from(work);
  const std::string message = error ? error->what() : "";
  Bytes first = wire::encode(message);
  side_->broadcast(first, 0, kPatience);
  if (wire::decode<std::string>(first) != message) {
    return testing::AssertionFailure() << "rank 0 got \"" << wire::decode<std::string>(first)
                                       << "\", and rank " << rank << " \"" << message << "\"";
  }
  return is_error(error, code, words);
}

void on_ranks(int ranks, const std::function<void(Job&)>& body) {
  if (world->all->rank() < ranks) {
    SCOPED_TRACE(fmt::format("on rank {} of {}", world->all->rank(), ranks));
    Job job(mpi::communicator(world->first.at(ranks)), world->side.at(ranks));
    if (const auto error = error_from([&] { body(job); })) ADD_FAILURE() << error->what();
  }
  everywhere(true);
}

bool everywhere(bool holds) {
  std::array<std::uint64_t, 1> least = {holds ? 1U : 0U};
  world->all->minimum(least, kPatience);
  return least[0] == 1;
}

Path new_shared_path() { return world->folder / fmt::format("checkpoint-{}", ++world->paths); }

}  // namespace shardkeep::test

int main(int argc, char** argv) {
  using shardkeep::test::world;
  int level = 0;
  const bool multiple = argc > 1 && std::string_view(argv[1]) == "--thread-multiple";
  MPI_Init_thread(&argc, &argv, multiple ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &level);
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size != shardkeep::test::kWorldSize) {
    fmt::print(stderr, "run this on {} ranks\n", shardkeep::test::kWorldSize);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  world = std::make_unique<shardkeep::test::World>();
  if (world->all->rank() != 0) GTEST_FLAG_SET(brief, true);
  testing::InitGoogleTest(&argc, argv);
  const bool passed = shardkeep::test::everywhere(RUN_ALL_TESTS() == 0);
  world.reset();
  MPI_Finalize();
  return passed ? 0 : 1;
}
