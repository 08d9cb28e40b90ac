#include "engine/tiers/run_identity.h"

#include "engine/tiers/local_folder.h"

namespace shardkeep {
namespace {

std::vector<std::string> gather_local_runs(ProcessGroup& group,
                                           const std::shared_ptr<Storage>& storage,
                                           const Path& root, const Path& local) {
  const auto own = std::make_shared<std::vector<std::string>>();
  group.run("listing its local runs", [=](Monitor& /*monitor*/) {
    error_from([&] { *own = list_local_runs(*storage, local, root); });  // It is listed again.
  });
  PacketMap<Sole<std::string>> packets;
  for (const std::string& id : *own) packets.post(wire::digest(id), {id});
  std::vector<std::string> all;
  for (auto& [id] : Router(group).share_all(std::move(packets))) all.push_back(std::move(id));
  return all;
}

}  // namespace

RunIdentity identify_run(ProcessGroup& group, const std::shared_ptr<Storage>& storage,
                         const Path& root, const Path& local, const RunIdentity& known,
                         bool creates) {
  RunIdentity run = {known.id, gather_local_runs(group, storage, root, local), known.root_error};
  const auto id = std::make_shared<std::string>();
  const Task::Work read = [=, others = run.others, expected = known.id](Monitor& /*monitor*/) {
    *id = read_run_id(*storage, root).value_or("");
    if (!expected.empty() && *id != expected) refuse_other_root(root);
    if (id->empty() && !others.empty() && !storage->status(root)) {
      fail(ErrorCode::kNotFound,
           "{} does not exist, but nodes have steps of a run there in {}; to resume, mount it or "
           "move "
           "it back, and to start afresh, make it or delete that folder on each node",
           quote(root), quote(local_run_folder(local, root, others[0])));
    }
    if (id->empty() && creates) *id = create_run_id(*storage, root);
  };
  if (!run.root_error) {
    run.root_error = error_from(
        [&] { group.run("reading the run's id", group.rank() == 0 ? read : Task::Work()); });
  }
  if (!run.root_error) {
    run.id = group.broadcast(*id, 0);
  } else if (run.root_error->code() != ErrorCode::kStorage ||
             (run.id.empty() && run.others.size() != 1)) {
    group.refuse(*run.root_error);
  } else if (run.id.empty()) {
    run.id = run.others[0];
  }
  std::erase(run.others, run.id);
  return run;
}

}  // namespace shardkeep
