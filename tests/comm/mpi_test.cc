#include "shardkeep/mpi.h"

#include "comm/conformance.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

TEST(Mpi, ItConforms) {
  on_ranks(5, [](Job& job) { check_communicator(*job.communicator); });
}

TEST(Mpi, TheNullCommunicatorIsRefused) {
  EXPECT_TRUE(fails([] { mpi::communicator(MPI_COMM_NULL); }, ErrorCode::kInvalidArgument,
                    {"communicator"}));
}

}  // namespace
}  // namespace shardkeep::test
