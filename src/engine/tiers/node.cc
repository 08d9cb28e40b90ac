#include "engine/tiers/node.h"

#include "storage/files.h"

namespace shardkeep {
namespace {

struct Greatest {
  static auto fields(auto& self) { return std::tie(self.number); }
  void merge(Greatest later) { number = std::max(number, later.number); }

  int number = 0;
};

struct Sighting {
  int first_rank = 0;
  std::optional<Error> error = {};
};

Sighting sight_others(ProcessGroup& group, const std::shared_ptr<Storage>& storage,
                      const Path& local, const std::string& id) {
  const std::string prefix = fmt::format("rank-{}-", id);
  const Path marker = local / fmt::format("{}{}", prefix, group.rank());
  const auto seen = std::make_shared<Sighting>(Sighting{group.rank()});
  group.run("marking its local folder", [=](Monitor& /*monitor*/) {
    seen->error = error_from([&] {
      storage->make_folders(local);
      storage->create_marker(marker);
    });
  });
  group.run("listing its local folder", [=](Monitor& /*monitor*/) {
    if (seen->error) return;
    seen->error = error_from([&] {
      storage->list(local, [&](const std::string& name) {
        if (!name.starts_with(prefix)) return;
        seen->first_rank = std::min(seen->first_rank, std::stoi(name.substr(prefix.size())));
      });
    });
  });
  group.run("removing its marker",
            [=](Monitor& /*monitor*/) { remove_quietly(*storage, {marker}); });
  return *seen;
}

// The nodes that share files are spread evenly over the job, since neighbours often fail together.
// Where `copies` divides their number they form closed groups, so fewer losses are fatal.
std::vector<int> find_copy_holders(const Node& node, int copies, const Router& router) {
  std::vector<int> nodes;
  for (std::int64_t copy = 1; copy < copies; ++copy)
    nodes.push_back(static_cast<int>((node.index + copy * node.count / copies) % node.count));

  std::vector<Packet<Greatest>> packets = {{wire::digest(node.index), {node.ranks}}};
  for (const int other : nodes) packets.push_back({wire::digest(other), {}});
  const auto sizes = router.reduce_by_key(std::move(packets));

  packets = {{wire::digest(node.index, node.position), {router.peers().rank()}}};
  for (std::size_t i = 0; i < nodes.size(); ++i)
    packets.push_back({wire::digest(nodes[i], node.position % sizes[i + 1].total.number), {}});
  std::vector<int> holders;
  for (const auto& found : router.reduce_by_key(std::move(packets)))
    holders.push_back(found.total.number);
  holders.erase(holders.begin());
  return holders;
}

}  // namespace

Node find_node(ProcessGroup& group, const std::shared_ptr<Storage>& storage, const Path& local,
               const std::string& id, int copies) {
  const Router router(group);
  const Sighting seen = sight_others(group, storage, local, id);
  const Address own = wire::digest(seen.first_rank);
  const Reduced<Blank> place = router.reduce_by_key<Blank>({{own, {}}})[0];
  Node node = {.position = static_cast<int>(place.position),
               .ranks = static_cast<int>(place.count),
               .error = seen.error,
               .is_certain = group.sum(seen.error ? 1 : 0) == 0};
  node.count = static_cast<int>(group.sum(node.leads() ? 1 : 0));
  const auto among_leaders = router.reduce_by_key(std::vector<Packet<Blank>>(node.leads() ? 1 : 0));
  const int index = node.leads() ? static_cast<int>(among_leaders[0].position) : 0;
  node.index = router.reduce_by_key<Greatest>({{own, {index}}})[0].total.number;
  node.holders = find_copy_holders(node, std::min(copies, node.count), router);
  return node;
}

}  // namespace shardkeep
