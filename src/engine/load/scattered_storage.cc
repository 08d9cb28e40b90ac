#include "engine/load/scattered_storage.h"

#include <algorithm>

namespace shardkeep {

ScatteredStorage::ScatteredStorage(std::shared_ptr<ScatteredStep> step, ProcessGroup& group,
                                   const std::shared_ptr<Workspace>& workspace)
    : step_(std::move(step)),
      storage_(workspace->storage()),
      manifest_(native::encode_manifest(step_->manifest)),
      peer_reads_(std::make_shared<PeerReads>(group, workspace, step_->folder)) {}

void ScatteredStorage::refuse() {
  fail(ErrorCode::kInternal, "the files of a local step can only be read");
}

void ScatteredStorage::locate(const std::vector<Wanted>& wanted, const Router& router,
                              ProcessGroup& group) {
  std::vector<native::StepFile> files;
  files.reserve(wanted.size());
  for (const Wanted& each : wanted) files.push_back(each.file);
  const auto holders = find_holders(*step_, files, router);
  const bool is_in_root = !step_->root_id.empty();
  std::uint64_t from_peers = 0;
  std::int64_t near = 0;
  std::int64_t far = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::string name = files[i].name_in(step_->manifest.save_id);
    const auto own = std::ranges::find(holders[i], step_->node, &CopyHolder::node);
    Place place = {.length = files[i].length, .has_other = holders[i].size() > 1 || is_in_root};
    if (own != holders[i].end()) {
      place.holder = own->rank;
      place.path = step_->folder / name;
      near += wanted[i].weight;
    } else if (!holders[i].empty()) {
      place.holder = holders[i][group.rank() % holders[i].size()].rank;
      far += wanted[i].weight;
      ++from_peers;
    } else if (is_in_root) {
      place.path = step_->root_folder / files[i].name_in(step_->root_id);
      far += storage_.profile(place.path).is_remote ? wanted[i].weight : 0;
    } else {
      continue;
    }
    places_[name] = std::move(place);
  }
  // A rank that reads nearly all from its own node does best to read as from any folder.
  if (far > near / 16) profile_ = {.is_remote = true, .requests_in_flight = 8};
  if (group.sum(from_peers) > 0) {
    peer_reads_->start();
  } else {
    group.set_service(nullptr);
  }
}

std::unique_ptr<ReadableFile> ScatteredStorage::open(const Path& path, std::int64_t tail_bytes) {
  const auto found = places_.find(path.filename());
  if (found == places_.end()) fail(ErrorCode::kReplaced, "no node has {} any more", quote(path));
  const Place& place = found->second;
  if (place.path.empty()) return peer_reads_->open(place.holder, found->first, place.length);
  return open_copy(storage_, place.path, tail_bytes);
}

bool ScatteredStorage::pass_over(const Error& error, ProcessGroup& group) {
  const std::string name = Path(error.file()).filename();
  const auto found = places_.find(name);
  const bool has_other = found != places_.end() && found->second.has_other;
  const int holder = group.broadcast(has_other ? found->second.holder : kNoPeer, *error.rank());
  if (holder == kNoPeer) return false;
  if (holder == group.rank()) step_->find(name)->is_damaged = true;
  step_->warnings.push_back(
      fmt::format("a copy on the node of rank {} was passed over for another: {}", holder, error));
  return true;
}

}  // namespace shardkeep
