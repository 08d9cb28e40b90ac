#include "engine/tiers/local_save.h"

#include <cmath>

#include "formats/native/filenames.h"

namespace shardkeep {

void LocalSave::choose_folder() { folder_ = run_folder_ / SaveFolder{number_, id_}.name(); }

void LocalSave::prepare() {
  group_.run("clearing its local folder", step(&LocalSave::clear_folder, node_.leads()));
  Save::prepare();
}

void LocalSave::write() {
  Save::write();
  std::int64_t bytes = 0;
  for (const native::DataFile& row : own_files_) {
    written_.push_back(native::StepFile::of(row));
    bytes += row.length;
  }
  peer_copies_ =
      std::make_shared<PeerCopies>(group_, workspace_, folder_, id_, tiers_->earlier_copies());
  if (!node_.holders.empty()) recorder_.enter("copy", bytes * std::ssize(node_.holders));
  for (const int holder : node_.holders)
    peer_copies_->copy(written_, holder, [&](std::int64_t sent) { recorder_.progress(sent); });
}

void LocalSave::complete_manifest() {
  std::vector<native::StepFile> part;
  if (owner_) written_.push_back(part.emplace_back(native::StepFile::of(*owner_, own_part_)));
  for (const int holder : node_.holders) peer_copies_->copy(part, holder, {});
  for (const native::StepFile& file : written_) held_bytes_ += file.length;
  for (const native::StepFile& file : peer_copies_->received()) held_bytes_ += file.length;
  group_.run("measuring its local folder", step(&LocalSave::measure_room, node_.leads()));

  const auto files = static_cast<std::int64_t>(group_.sum(written_.size()));
  const bool is_nan = std::isnan(metric_.value_or(0));
  Bytes manifest;
  if (is_coordinator()) {
    if (!is_nan) manifest_.metric = metric_;
    tiers_->complete(manifest_, number_, files);
    manifest = native::encode_manifest(manifest_);
  }
  group_.broadcast_bytes(manifest, 0);
  manifest_ = native::decode_manifest(manifest);
  may_have_manifest_ = true;
  if (group_.broadcast(is_nan, 0))
    recorder_.warn(
        fmt::format("the metric of step {} is NaN, so it is saved without one", number_));
}

void LocalSave::collect() {
  const auto saved = std::make_shared<LocalStep>();
  saved->folder = folder_;
  saved->manifest = manifest_;
  saved->node = node_.index;
  saved->has_peers = node_.count > 1;
  for (const native::StepFile& file : written_) saved->held.push_back({file, true});
  for (const native::StepFile& file : peer_copies_->received()) saved->held.push_back({file});
  saved->number = number_;
  saved->has_all_files = saved->is_described = saved->is_current = saved->is_own = true;
  saved->overwrite = overwrite_;
  saved->keep_others = keep_others_;

  Report news = tiers_->add(saved, peer_copies_->copies(), lacks_room_, group_);
  for (const std::string& warning : news.warnings) recorder_.warn(warning);
  recorder_.report.removed_steps = std::move(news.removed_steps);
}

// The manifests go first, or a crash would leave a step that seems to have been lost.
void LocalSave::undo() {
  if (may_have_manifest_)
    group_.tidy("withdrawing the manifest", step(&LocalSave::withdraw_manifest, node_.leads()));
  Save::undo();
}

void LocalSave::withdraw_manifest(Monitor& /*monitor*/) {
  storage().withdraw(folder_ / native::kManifestName);
}

// If the folder is at fault, writing will say so.
void LocalSave::clear_folder(Monitor& monitor) {
  SweepReport removed;
  error_from([&] {
    remove_cut_short(storage(), run_folder_, known_, [&] { monitor.advance(); }, removed);
  });
}

void LocalSave::measure_room(Monitor& /*monitor*/) {
  const std::int64_t for_two_steps = 2 * held_bytes_ * node_.ranks;
  lacks_room_ = storage().free_bytes(folder_).value_or(for_two_steps) < for_two_steps;
}

}  // namespace shardkeep
