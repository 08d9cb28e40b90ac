#include "engine/save/save.h"

#include <algorithm>
#include <set>

#include "engine/save/metric.h"
#include "formats/native/catalog.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// By default, NFS may go on denying for a minute that a new file exists.
constexpr Duration kLongestLag = std::chrono::seconds(90);

}  // namespace

void Save::begin(const State& state, const Path& path, RankPlans& plans,
                 const std::optional<Error>& refusal) {
  Call call = describe_call("save", state, path);
  call.options =
      fmt::format("{}{}{}{}{}", async_ ? " asynchronously" : "", lazy_ ? " and lazily" : "",
                  overwrite_ ? " with overwrite" : "", compress_ ? ", compressing" : "",
                  check_replicas_ ? ", checking replicas" : "");
  if (keep_others_) call.options += ", beside other files";
  if (retention_) {
    call.options += fmt::format(", keeping {} steps and the multiples of {}", retention_->keep,
                                retention_->keep_every);
    if (retention_->keep_best > 0) {
      call.options +=
          fmt::format(", and the {} with the {} metric", retention_->keep_best,
                      retention_->best == ManagerOptions::Best::kMin ? "least" : "greatest");
    }
    if (is_incremental()) call.options += ", incrementally";
    if (retention_->step < 0)
      call.error = Error(ErrorCode::kInvalidArgument, "the step is negative");
  }
  if (refusal) call.error = refusal;
  if (!call.error) call.error = error_from([&] { layout().refuse_repeats(); });
  Bytes fingerprint = call.error ? Bytes() : layout().fingerprint();
  call.unchanged = plans.given && plans.given->fingerprint == fingerprint;

  const Agreement agreement = group_.open(call);
  id_ = agreement.id;
  choose_folder();
  use_plan(plans.given, agreement.unchanged, std::move(fingerprint));
  group_.attempt([&] {
    prepare_outgoing(state);
    replica_check_ = std::make_unique<ReplicaCheck>(state, layout(), *plan_, check_replicas_,
                                                    checksum(bytes_of(id_)));
    commit_ = std::make_unique<native::Commit>(storage(), folder_, id_, overwrite_);
    if (keep_others_) commit_->keep_others();
    if (retention_ && shares_folder()) run_.emplace(storage(), parent_of(folder_), *retention_);
  });
  if (replicas_differ()) keep_own_copies(state, plans.separated);
  replica_check_.reset();
  if (run_) clear_after_crashes();
  coordinator_.prepare();

  source_ = std::make_unique<MemorySource>(outgoing_->box_views, workspace_->devices(), lease_,
                                           async_ ? Reuse::kNotSoon : Reuse::kSoon);
  if (async_) {
    capture_ = std::make_unique<Capture>(*source_, outgoing_->early_pieces, outgoing_->early_bytes,
                                         outgoing_->bytes,
                                         [this](auto scratch) { confirm_unchanged(scratch); });
  }
}

void Save::use_plan(std::shared_ptr<const RankPlan>& plan, bool unchanged, Bytes fingerprint) {
  if (!unchanged) {
    plan.reset();
    SavePlan fresh = plan_save(layout(), router_, Unlike::kLeaveOut);
    const Owners owners = plan_index(fresh, router_);
    plan = std::make_shared<RankPlan>(RankPlan{std::move(fresh), owners, std::move(fingerprint)});
  }
  plan_ = plan;
  owner_ = plan_->owners.owner_at(rank_);
}

void Save::prepare_outgoing(const State& state) {
  outgoing_ = std::make_unique<Outgoing>(state, layout(), plan_->assignments, lazy_, compress_);
  provide_pool_for_outgoing(async_ && !is_incremental());
}

void Save::provide_pool_for_outgoing(bool to_hold) {
  provide_pool(to_hold ? outgoing_->bytes : 0,
               storage().profile(folder_).part_bytes(outgoing_->bytes));
}

bool Save::replicas_differ() {
  constexpr const char* kDoing = "checking its replicas";
  if (check_replicas_) {
    run_phase("check", replica_check_->bytes(), kDoing, step(&Save::read_replicas));
  } else if (ranks_ > 1) {
    group_.run(kDoing, step(&Save::read_replicas, replica_check_->bytes() > 0));
  }
  return replica_check_->compare(group_, router_);
}

void Save::keep_own_copies(const State& state, std::shared_ptr<const RankPlan>& plan) {
  group_.run("reading what differs between the ranks", step(&Save::read_own_copies));
  State separated;
  Bytes fingerprint;
  const auto error = error_from([&] {
    separated = replica_check_->separate(state, rank_);
    take_in(separated);
    fingerprint = layout().fingerprint();
  });
  const bool unchanged = group_.least(plan && plan->fingerprint == fingerprint ? 1 : 0, error) == 1;
  use_plan(plan, unchanged, std::move(fingerprint));
  group_.attempt([&] { prepare_outgoing(separated); });
}

Report Save::finish() {
  if (const auto warning = coordinator_.commit()) recorder_.warn(*warning);
  if (increment_) *retention_->baseline = increment_->finish();
  return recorder_.finish();
}

bool Save::capture_early() noexcept {
  capture(Capture::Part::kEarly);
  capture_->open_gate();
  const bool is_all = !outgoing_->has_late_pieces();
  if (is_all && lazy_ && on_captured_) error_from(on_captured_);
  return is_all;
}

void Save::capture_rest() noexcept { capture(Capture::Part::kAll); }

// To make the views' streams wait would not do: the caller may write from any other.
void Save::capture(Capture::Part part) noexcept {
  if (!capture_->await(part, workspace_->timeout()) || !workspace_->devices().settle()) let_go();
}

// A device copies in order, so once the samples have been read again, so has all the rest.
void Save::confirm_unchanged(std::span<std::byte> scratch) {
  Monitor unwatched;
  change_check_->verify({workspace_->devices(), lease_, scratch, unwatched});
  if (on_captured_) on_captured_();
}

void Save::let_go() noexcept {
  Operation::let_go();
  if (capture_) capture_->close();
}

void Save::prepare() {
  group_.run("making the folder", step(&Save::prepare_folder, leads_folder()));
  for (const std::string& warning : std::exchange(commit_warnings_, {})) recorder_.warn(warning);
  if (is_incremental()) leave_out_unchanged();
  if (lazy_) group_.run("sampling its tensors", step(&Save::sample_late_tensors));
}

// Links are made before the call returns, so the caller may then remove the last step. A bucket's
// copies take long, and follow the writing.
void Save::leave_out_unchanged() {
  increment_ = std::make_unique<Increment>(
      storage(), rank_, std::exchange(*retention_->baseline, {}),
      native::Baseline{folder_, id_, plan_->fingerprint, compress_, {}, {}, {}});
  const bool follows = increment_->follows_last(group_);
  if (follows) run_phase("compare", 0, "comparing its tensors", step(&Save::compare_with_last));
  increment_->choose_slots(layout(), *plan_, *outgoing_, router_);
  if (follows && !is_remote()) {
    group_.run("linking its unchanged files", step(&Save::link_unchanged, has_file()));
    if (group_.least(has_linked_ ? 1 : 0, {}) == 0) {
      group_.run("removing its links",
                 [self = shared_from_this(), this](Monitor& /*monitor*/) { increment_->forgo(); });
      recorder_.warn(fmt::format(
          "the save is not incremental, since the last step's files cannot be linked into {}",
          quote(folder_)));
    }
  }
  group_.attempt([&] {
    increment_->narrow(*outgoing_);
    if (async_) provide_pool_for_outgoing(true);
  });
}

void Save::write() {
  has_begun_writing_ = true;
  const ProcessGroup::Outcome written =
      run_phase("write", outgoing_->bytes, "writing its data", step(&Save::write_data, has_file()));
  recorder_.report.bytes = written.bytes;
  recorder_.report.slowest_rank = written.slowest_rank;
  recorder_.report.pool_peak = pool_peak_;
  if (copy_refusal_)
    recorder_.warn(fmt::format("unchanged files were fetched and sent again: {}", *copy_refusal_));
}

void Save::confirm() {
  recorder_.enter("commit");
  announce_files();
  group_.run("writing the index", step(&Save::witness_and_index));
  collect_index_parts();
  if (retention_) metric_ = mean_metric(retention_->metric, router_);
  complete_manifest();
  group_.run("writing the manifest", step(&Save::stage_manifest, leads_folder()));
}

// Whether ranks are dealt to hosts in blocks or in turn, one of the two witnesses is on another
// host.
void Save::announce_files() {
  wire::Outbox to_witnesses;
  PacketMap<Sole<native::DataFile>> to_owner;
  for (const native::DataFile& file : own_files_) {
    for (const int witness : std::set{(rank_ + 1) % ranks_, (rank_ + ranks_ / 2) % ranks_}) {
      if (shares_folder()) to_witnesses.send(witness, file);
    }
    const int owner = plan_->owners.rank_for(route_hash(file.id));
    to_owner.post(router_.address_at(owner, {0, file.id}), {file});
  }
  witnessed_files_ = wire::decode_all<native::DataFile>(group_.exchange(to_witnesses.take()));
  for (auto& [address, row] : router_.deliver(std::move(to_owner))) {
    indexed_files_.push_back(std::move(row.item));
  }
}

void Save::collect_index_parts() {
  PacketMap<Sole<native::IndexPart>> parts;
  if (owner_) {
    parts.post(router_.address_at(0, {0, static_cast<std::uint64_t>(*owner_)}), {own_part_});
  }
  manifest_ = {id_, ranks_, {}};
  for (const auto& [address, part] : router_.deliver(std::move(parts))) {
    manifest_.index.push_back(part.item);
  }
}

void Save::publish() { group_.run("committing", step(&Save::publish_manifest, leads_folder())); }

bool Save::may_have_published(const Error& error) {
  return native::Commit::may_have_published(error);
}

void Save::clear_after_crashes() {
  group_.run("looking for what crashes left", step(&Save::find_crash_leftovers, is_coordinator()));
  remove_leftovers();
}

void Save::collect() {
  if (!overwrite_ && !retention_) return;
  group_.run("withdrawing old steps", step(&Save::find_leftovers, is_coordinator()));
  remove_leftovers();
}

void Save::remove_leftovers() {
  leftovers_ = group_.broadcast(leftovers_, 0);
  for (const std::string& warning : leftovers_.warnings) recorder_.warn(warning);
  for (const std::int64_t removed : leftovers_.steps) {
    recorder_.report.removed_steps.push_back(removed);
    recorder_.log(LogLevel::kInfo, fmt::format("save: removing step {}", removed));
  }
  if (leftovers_.saves.empty()) return;
  group_.run("removing old files", step(&Save::remove_share));
  group_.run("removing old files", step(&Save::remove_rest, is_coordinator()));
  for (const std::string& warning : std::exchange(commit_warnings_, {})) recorder_.warn(warning);
}

void Save::undo() {
  let_go();
  group_.tidy("removing its files", step(&Save::remove_own_files, has_begun_writing_));
  group_.tidy("removing the folder",
              step(&Save::remove_remains, leads_folder() && !group_.has_straggler()));
}

ViewReader Save::view_reader(Monitor& monitor) {
  return {workspace_->devices(), lease_, workspace_->staging(false).memory, monitor};
}

void Save::read_replicas(Monitor& monitor) { replica_check_->read_replicas(view_reader(monitor)); }

void Save::read_own_copies(Monitor& monitor) {
  replica_check_->read_own_copies(view_reader(monitor));
}

void Save::sample_late_tensors(Monitor& monitor) {
  change_check_ = std::make_unique<ChangeCheck>(layout(), *outgoing_, checksum(bytes_of(id_)),
                                                view_reader(monitor));
}

void Save::find_crash_leftovers(Monitor& monitor) {
  leftovers_ = run_->find_crash_leftovers([&] { monitor.advance(); });
}

void Save::prepare_folder(Monitor& monitor) {
  if (run_ && !overwrite_ && run_->replaces_abandoned([&] { monitor.advance(); }))
    commit_->replace_current();
  commit_warnings_ = commit_->prepare();
}

void Save::compare_with_last(Monitor& monitor) {
  MemorySource source(outgoing_->box_views, workspace_->devices(), lease_, Reuse::kSoon);
  increment_->compare(*outgoing_, source, workspace_->staging(false), monitor);
}

void Save::link_unchanged(Monitor& monitor) {
  await_file({folder_}, monitor);
  const auto link = [&](const Path& from, const Path& to) {
    monitor.advance();
    return storage().share(from, to);
  };
  has_linked_ = false;  // If the storage is at fault, writing will say so.
  error_from([&] { has_linked_ = increment_->take_over(link); });
}

// The caller's memory has been let go, so what the store will not copy passes through this process.
void Save::copy_unchanged(Monitor& monitor) {
  const Staging staging = workspace_->staging_to_write(false);
  increment_->take_over([&](const Path& from, const Path& to) {
    bool is_copied = false;
    const auto refusal = error_from([&] { is_copied = storage().share(from, to); });
    if (is_copied) return true;
    if (refusal) copy_refusal_ = refusal;
    const auto old = storage().open(from);
    const auto copy = storage().create(to, {old->size(), staging.parts});
    append_file(*copy, *old, staging.memory.first(staging.batch_bytes),
                [&](std::int64_t /*bytes*/) { monitor.advance(); });
    copy->finish();
    return true;
  });
}

void Save::write_data(Monitor& monitor) {
  const Staging to_hold = workspace_->staging_to_hold(outgoing_->bytes);
  const std::span parts = async_ ? to_hold.parts : workspace_->staging_to_write(false).parts;
  const auto create = [&](const std::string& name) {
    if (!is_remote()) await_file({folder_}, monitor);
    return storage().create(folder_ / name, {outgoing_->bytes, parts});
  };
  try {
    RankWriter writer(create, id_, rank_, std::move(outgoing_->pieces),
                      increment_ ? increment_->apart() : RankWriter::Apart(),
                      increment_ ? &increment_->digests() : nullptr);
    pool_peak_ = async_ ? run_pipeline(writer, *capture_, writer, to_hold, monitor)
                        : run_pipeline(writer, *source_, writer,
                                       workspace_->staging_to_write(writer.is_direct()), monitor);
    pool_peak_ += std::min(std::ssize(parts), outgoing_->bytes);
    // Had the caller given up waiting, a device copy might have seen a later state.
    lease_.check();
    own_files_ = writer.finish();
  } catch (...) {
    if (capture_) capture_->close();  // The caller need not wait for the other ranks to hear of it.
    throw;
  }
  if (!increment_) return;
  if (is_remote()) copy_unchanged(monitor);
  increment_->note_files(own_files_, monitor);
}

/// An owner has one even if it is empty, since the witnesses of that vouch for its storage.
bool Save::has_file() const { return owner_ || !plan_->assignments.empty(); }

void Save::await_file(const Awaited& file, Monitor& monitor) const {
  await_visible(storage(), file, std::min(workspace_->timeout() / 2, kLongestLag), [&] {
    if (leads_folder()) commit_->check_claim();
    monitor.advance();
  });
}

void Save::witness_and_index(Monitor& monitor) {
  // A rank with no file would not otherwise look at the storage. The last rank is always an owner.
  if (!has_file() && shares_folder())
    await_file({folder_ / native::data_name(id_, ranks_ - 1), ranks_ - 1}, monitor);
  for (const native::DataFile& file : witnessed_files_) {
    await_file({folder_ / file.name_in(id_), static_cast<int>(file.id), file.length}, monitor);
  }
  const auto write_part = [&](const std::vector<Record>& records) {
    own_part_ = native::write_index_part(storage(), folder_, id_, *owner_, records, indexed_files_);
  };
  if (owner_)
    increment_ ? write_part(increment_->in_slots(plan_->records)) : write_part(plan_->records);
}

void Save::stage_manifest(Monitor& monitor) {
  if (run_) run_->complete(manifest_, metric_, [&] { monitor.advance(); });
  commit_->stage(manifest_);
}

void Save::publish_manifest(Monitor& /*monitor*/) { commit_->publish(); }

void Save::find_leftovers(Monitor& monitor) {
  leftovers_ = commit_->leftovers();
  if (run_) run_->finish(manifest_, [&] { monitor.advance(); }, leftovers_);
}

void Save::remove_share(Monitor& monitor) {
  native::remove_share(storage(), folder_, leftovers_.saves, rank_,
                       is_incremental() ? native::kSlots : 1, [&] { monitor.advance(); });
}

void Save::remove_rest(Monitor& monitor) {
  commit_warnings_ =
      native::remove_rest(storage(), folder_, leftovers_.saves, [&] { monitor.advance(); });
}

void Save::remove_own_files(Monitor& /*monitor*/) {
  remove_quietly(storage(), {folder_ / native::data_name(id_, rank_)});
  if (owner_) remove_quietly(storage(), {folder_ / native::index_name(id_, *owner_)});
}

void Save::remove_remains(Monitor& /*monitor*/) { commit_->abandon(); }

}  // namespace shardkeep
