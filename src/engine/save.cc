#include "engine/save.h"

#include <algorithm>
#include <set>

#include "codec/value_codec.h"
#include "formats/native/catalog.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// By default, NFS may go on denying for a minute that a new file exists.
constexpr Duration kLongestLag = std::chrono::seconds(90);

}  // namespace

Report Save::run(const State& state, const Path& path, std::shared_ptr<const RankPlan>& plan) {
  Call call = describe_call("save", state, path);
  call.options = options_.overwrite ? " with overwrite" : "";
  Bytes fingerprint = call.error ? Bytes() : layout().fingerprint();
  call.unchanged = plan && plan->fingerprint == fingerprint;
  call.metadata_bytes = fingerprint.size();
  const Agreement agreement = team_.open(call);
  id_ = agreement.id;

  if (!agreement.unchanged) {
    plan.reset();
    plan = make_plan(std::move(fingerprint), Owners(ranks_, agreement.metadata_bytes));
  }
  plan_ = plan;
  owner_ = plan_->owners.owner_at(rank_);
  team_.attempt([&] { collect_pieces(state); });

  commit_ = std::make_unique<native::Commit>(storage(), folder_, id_, options_.overwrite);
  try {
    write_and_stage();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kCommunication) undo();
    throw;
  }
  publish();
  return {bytes_written_, warnings_};
}

std::shared_ptr<const RankPlan> Save::make_plan(Bytes fingerprint, const Owners& owners) {
  auto plan = std::make_shared<RankPlan>(RankPlan{std::move(fingerprint), owners});
  const std::vector<Message> requests = team_.exchange(layout().requests(owners));
  SavePlan owned;
  team_.attempt(
      [&] {
        if (const auto owner = owners.owner_at(rank_)) owned = plan_save(requests, *owner);
      },
      Team::Blame::kNobody);
  plan->entries = std::move(owned.entries);
  plan->assignments = wire::decode_all<Assignment>(team_.exchange(std::move(owned.replies)));
  std::ranges::sort(plan->assignments, {}, &Assignment::ordinal);
  return plan;
}

void Save::collect_pieces(const State& state) {
  for (const Assignment& assignment : plan_->assignments) {
    const Holding& holding = layout().holdings()[assignment.holding];
    if (holding.kind == EntryKind::kTensor) {
      windows_.push_back(
          {holding.boxes[assignment.shard], layout().views(holding)[assignment.shard]});
      pieces_.push_back({assignment.ordinal, holding.dtype, assignment.box});
    } else {
      Bytes& bytes = encoded_values_.emplace_back(
          about([&] { return quote(holding.key); },
                [&] { return encode_value(state.value(holding.key)); }));
      windows_.push_back(window_on(bytes));
      pieces_.push_back({assignment.ordinal, DType::kU8, windows_.back().box});
    }
  }
}

void Save::write_and_stage() {
  team_.run("making the folder", step(&Save::prepare_folder, is_coordinator()));
  team_.run("writing its data", step(&Save::write_data));

  const std::vector<int> witnesses = witnesses_of(rank_);
  std::set<int> audience(witnesses.begin(), witnesses.end());
  audience.insert(plan_->owners.rank_for(route_hash(own_file_.id)));
  wire::Outbox outbox;
  for (const int peer : audience) outbox.send(peer, own_file_);
  announced_files_ = wire::decode_all<native::DataFile>(team_.exchange(outbox.take()));
  team_.run("writing the index", step(&Save::witness_and_index));

  std::vector<Message> parts;
  if (owner_) parts.push_back({0, wire::encode(own_part_)});
  manifest_ = {id_, ranks_, wire::decode_all<native::IndexPart>(team_.exchange(std::move(parts)))};
  std::ranges::reverse(manifest_.index);  // Owners are numbered from the last rank down.
  team_.run("writing the manifest", step(&Save::stage_manifest, is_coordinator()));
}

void Save::publish() {
  try {
    team_.run("committing", step(&Save::publish_manifest, is_coordinator()));
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kCommunication) throw;
    if (native::Commit::may_have_published(error)) {
      fail(error.code(),
           "{}; the path holds either what it held before or the whole new checkpoint",
           error.what());
    }
    undo();
    throw;
  }
  if (!options_.overwrite) return;
  if (team_.tidy("removing old files", step(&Save::retire_replaced, is_coordinator()))) {
    warnings_.emplace_back("files of the checkpoint that was replaced may have been left");
  } else {
    warnings_.insert(warnings_.end(), retire_warnings_.begin(), retire_warnings_.end());
  }
}

void Save::undo() {
  let_go();
  team_.tidy("removing its files", step(&Save::remove_own_files));
  team_.tidy("removing the folder",
             step(&Save::remove_remains, is_coordinator() && !team_.has_straggler()));
}

void Save::prepare_folder(Monitor& /*monitor*/) { commit_->prepare(); }

void Save::write_data(Monitor& monitor) {
  await_visible(folder_, std::nullopt, 0, monitor);
  native::DataWriter writer(storage(), folder_, id_, rank_, std::move(pieces_));
  MemorySource source(windows_, workspace_->devices(), loan_);
  run_pipeline(writer, source, writer, workspace_->staging(writer.is_direct()), monitor);
  own_file_ = writer.finish();
  bytes_written_ = monitor.bytes();
}

/// Whether ranks are dealt to hosts in blocks or in turn, one of these is on another host.
std::vector<int> Save::witnesses_of(int rank) const {
  return {(rank + 1) % ranks_, (rank + ranks_ / 2) % ranks_};
}

void Save::await_visible(const Path& path, std::optional<std::int64_t> size, int writer,
                         Monitor& monitor) const {
  const Duration patience = std::min(workspace_->timeout() / 2, kLongestLag);
  for (const Backoff backoff(patience, std::chrono::milliseconds(200));; monitor.advance()) {
    const auto status = storage().status(path);
    if (status && size.value_or(status->size) == status->size) return;
    if (!backoff.pause()) {
      fail(ErrorCode::kStorage,
           "{}, which rank {} wrote, cannot be seen here after {:g} s: the storage is not shared "
           "by all ranks",
           quote(path), writer, seconds(patience));
    }
  }
}

void Save::witness_and_index(Monitor& monitor) {
  std::vector<native::DataFile> table;
  for (const native::DataFile& file : announced_files_) {
    const auto writer = static_cast<int>(file.id);
    if (std::ranges::count(witnesses_of(writer), rank_) > 0) {
      await_visible(folder_ / file.name, file.length, writer, monitor);
    }
    if (plan_->owners.rank_for(route_hash(file.id)) == rank_) table.push_back(file);
  }
  if (owner_) {
    own_part_ = native::write_index_part(storage(), folder_, id_, *owner_, plan_->entries, table);
  }
}

void Save::stage_manifest(Monitor& /*monitor*/) { commit_->stage(manifest_); }

void Save::publish_manifest(Monitor& /*monitor*/) { commit_->publish(); }

void Save::retire_replaced(Monitor& monitor) {
  retire_warnings_ = commit_->retire([&] { monitor.advance(); });
}

void Save::remove_own_files(Monitor& /*monitor*/) {
  remove_quietly(storage(), {folder_ / native::data_name(id_, rank_)});
  if (owner_) remove_quietly(storage(), {folder_ / native::index_name(id_, *owner_)});
}

void Save::remove_remains(Monitor& /*monitor*/) { commit_->abandon(); }

}  // namespace shardkeep
