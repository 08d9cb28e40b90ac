#include "support/cluster.h"

#include <fmt/ranges.h>

#include "support/simulation.h"

namespace shardkeep::test {
namespace {

std::shared_ptr<Storage> storage_of_node(const Path& base, int node, Hook hook) {
  const std::string any = base / "node-";
  const std::string own = fmt::format("{}{}/", any, node);
  return faulty_storage([=, hook = std::move(hook)](auto operation, const Path& path, auto bytes) {
    const std::string text = path.native() + "/";
    EXPECT_TRUE(!text.starts_with(any) || text.starts_with(own)) << own << " used " << text;
    if (hook) hook(operation, path, bytes);
  });
}

ManagerOptions on_node(ManagerOptions options, const Path& base, int node) {
  options.local = base / fmt::format("node-{}", node);
  return options;
}

}  // namespace

TieredRank::TieredRank(const std::shared_ptr<Communicator>& communicator, const Path& base,
                       int node, ManagerOptions options, Hook hook, const Options& limits)
    : rank(communicator->rank()),
      ranks(communicator->size()),
      engine(communicator, storage_of_node(base, node, std::move(hook)), limits),
      manager(manager_of(engine, base / "root", on_node(std::move(options), base, node))) {}

Report TieredRank::save(int step, std::optional<int> number, const SaveOptions& options) {
  return manager.save(step, version(number.value_or(step), rank, ranks).state, options);
}

int TieredRank::restore(const RestoreOptions& options) {
  Memory memory = blank_version(rank, ranks);
  restored = manager.restore(memory.state, options);
  return version_in(memory, rank, ranks);
}

void Cluster::run(const std::vector<int>& nodes,
                  const std::function<void(TieredRank&)>& body) const {
  simulate_network(static_cast<int>(nodes.size()), [&](const auto& network) {
    TieredRank job(tree_communicator(network), base.path(), nodes[network->rank()], options, hook);
    body(job);
  });
}

int Cluster::restore(const std::vector<int>& nodes, const Steps& lost) const {
  int number = kNothing;
  run(nodes, [&](TieredRank& job) {
    number = job.restore();
    EXPECT_EQ(job.restored.lost_steps, lost);
  });
  return number;
}

std::vector<Path> Cluster::files_on(int number, const std::string& prefix) const {
  std::vector<Path> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(node(number))) {
    if (entry.is_regular_file() && is_named(entry.path(), prefix)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

Steps steps_in(const Path& root) {
  Checkpointer checkpointer;
  return Manager(checkpointer, root).steps();
}

testing::AssertionResult warns(const Report& report, const std::vector<std::string>& words) {
  for (const std::string& warning : report.warnings) {
    if (std::ranges::all_of(words, [&](auto& word) { return warning.find(word) != warning.npos; }))
      return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << fmt::format("{}", report.warnings);
}

}  // namespace shardkeep::test
