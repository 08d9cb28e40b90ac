#include "engine/save.h"

#include <algorithm>
#include <set>

#include "engine/contents.h"
#include "formats/native/catalog.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// By default, NFS may go on denying for a minute that a new file exists.
constexpr Duration kLongestLag = std::chrono::seconds(90);

/// What only one rank sends to its address.
template <typename T>
struct Sole {
  static auto fields(auto& self) { return std::tie(self.item); }
  void merge(const Sole& /*later*/) {}

  T item;
};

}  // namespace

void Save::begin(const State& state, const Path& path, std::shared_ptr<const RankPlan>& plan) {
  Call call = describe_call("save", state, path);
  call.options =
      fmt::format("{}{}{}{}", async_ ? " asynchronously" : "", overwrite_ ? " with overwrite" : "",
                  compress_ ? ", compressing" : "", check_replicas_ ? ", checking replicas" : "");
  if (retention_) {
    call.options += fmt::format(", keeping {} steps and the multiples of {}", retention_->keep,
                                retention_->keep_every);
    if (retention_->step < 0)
      call.error = Error(ErrorCode::kInvalidArgument, "the step is negative");
  }
  if (!call.error) call.error = error_from([&] { layout().refuse_repeats(); });
  Bytes fingerprint = call.error ? Bytes() : layout().fingerprint();
  call.unchanged = plan && plan->fingerprint == fingerprint;

  const Agreement agreement = team_.open(call);
  id_ = agreement.id;

  if (!agreement.unchanged) {
    plan.reset();
    SavePlan fresh = plan_save(layout(), router_);
    const Owners owners = plan_index(fresh, router_);
    plan = std::make_shared<RankPlan>(RankPlan{std::move(fresh), owners, std::move(fingerprint)});
  }
  plan_ = plan;
  owner_ = plan_->owners.owner_at(rank_);
  team_.attempt([&] {
    outgoing_ = std::make_unique<Outgoing>(state, layout(), plan_->assignments, lazy_, compress_);
    value_checksums_ = checksum_values(state, layout(), plan_->shared_values);
    provide_pool(async_ ? outgoing_->bytes : 0);
    commit_ = std::make_unique<native::Commit>(storage(), folder_, id_, overwrite_);
  });
  compare_replicas();
  or_undo([&] { team_.run("making the folder", step(&Save::prepare_folder, is_coordinator())); });

  for (const std::string& warning : std::exchange(commit_warnings_, {})) recorder_.warn(warning);

  source_ = std::make_unique<MemorySource>(outgoing_->windows, workspace_->devices(), loan_,
                                           async_ ? Reuse::kNotSoon : Reuse::kSoon);
  if (async_) {
    capture_ = std::make_unique<Capture>(*source_, outgoing_->early_pieces, outgoing_->early_bytes,
                                         outgoing_->bytes);
  }
}

void Save::compare_replicas() {
  std::vector<Difference> differences =
      compare_copies(layout(), plan_->shared_values, value_checksums_, router_);
  const auto describe = [&](const Difference& difference) {
    const Holding& holding = layout().holdings()[difference.copy->holding];
    const bool is_tensor = holding.kind == EntryKind::kTensor;
    return fmt::format("{} {}{} differs between rank {} and rank {}",
                       is_tensor ? "the tensor" : "the value", quote(holding.key),
                       is_tensor ? " " + to_string(holding.boxes[difference.copy->shard]) : "",
                       difference.first_rank, difference.other_rank);
  };
  if (!check_replicas_) {
    for (const Difference& difference : differences) {
      recorder_.warn(
          fmt::format("{}, and only that of rank {} is stored; a per-rank value keeps all",
                      describe(difference), difference.first_rank));
    }
    return;
  }
  const auto refuse = [&] {
    if (!differences.empty()) fail(ErrorCode::kInvalidArgument, "{}", describe(differences[0]));
  };
  team_.attempt(refuse, Team::Blame::kNobody);
  std::int64_t bytes = 0;
  for (const Copy& copy : plan_->shared_tensors) {
    const Holding& holding = layout().holdings()[copy.holding];
    bytes += byte_size(holding.dtype, holding.boxes[copy.shard].extent);
  }
  run_phase("check", bytes, "checking its replicas", step(&Save::checksum_shared));
  differences = compare_copies(layout(), plan_->shared_tensors, tensor_checksums_, router_);
  team_.attempt(refuse, Team::Blame::kNobody);
}

Report Save::finish() {
  or_undo([&] { write_and_stage(); });
  publish();
  if (overwrite_ || retention_) clear_away();
  return recorder_.finish();
}

bool Save::capture_early() noexcept {
  capture(Capture::Part::kEarly);
  capture_->open_gate();
  return outgoing_->early_bytes == outgoing_->bytes;
}

void Save::capture_rest() noexcept { capture(Capture::Part::kAll); }

// Only a lazy save relies on the caller to change its tensors from no other streams than theirs.
void Save::capture(Capture::Part part) noexcept {
  const Devices& devices = workspace_->devices();
  if (capture_->await(part, workspace_->timeout())) {
    if (lazy_ && !error_from([&] { devices.lead(); })) return;
    if (devices.settle()) return;
  }
  let_go();
}

void Save::let_go() noexcept {
  Operation::let_go();
  if (capture_) capture_->close();
}

void Save::or_undo(const std::function<void()>& steps) {
  try {
    steps();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kCommunication) undo();
    throw;
  }
}

void Save::write_and_stage() {
  const Team::Outcome written =
      run_phase("write", outgoing_->bytes, "writing its data", step(&Save::write_data, has_file()));
  recorder_.report.bytes = written.bytes;
  recorder_.report.slowest_rank = written.slowest_rank;
  recorder_.report.pool_peak = pool_peak_;
  recorder_.enter("commit");

  announce_file();
  team_.run("writing the index", step(&Save::witness_and_index));
  collect_index_parts();
  team_.run("writing the manifest", step(&Save::stage_manifest, is_coordinator()));
}

// Whether ranks are dealt to hosts in blocks or in turn, one of the two witnesses is on another
// host.
void Save::announce_file() {
  wire::Outbox to_witnesses;
  Mail<Sole<native::DataFile>> to_owner;
  if (has_file()) {
    for (const int witness : std::set{(rank_ + 1) % ranks_, (rank_ + ranks_ / 2) % ranks_}) {
      to_witnesses.send(witness, own_file_);
    }
    const int owner = plan_->owners.rank_for(route_hash(own_file_.id));
    to_owner.post(router_.address_at(owner, {0, own_file_.id}), {own_file_});
  }
  witnessed_files_ = wire::decode_all<native::DataFile>(team_.exchange(to_witnesses.take()));
  for (auto& [address, row] : router_.deliver(std::move(to_owner))) {
    indexed_files_.push_back(std::move(row.item));
  }
}

void Save::collect_index_parts() {
  Mail<Sole<native::IndexPart>> parts;
  if (owner_) {
    parts.post(router_.address_at(0, {0, static_cast<std::uint64_t>(*owner_)}), {own_part_});
  }
  manifest_ = {id_, ranks_, {}};
  if (retention_) manifest_.step = retention_->step;
  for (const auto& [address, part] : router_.deliver(std::move(parts))) {
    manifest_.index.push_back(part.item);
  }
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
}

// The new checkpoint stands whatever happens here, so every failure is only a warning.
void Save::clear_away() {
  const auto error = team_.forgive([&] {
    team_.run("withdrawing old steps", step(&Save::find_leftovers, is_coordinator()));
    leftovers_ = team_.broadcast(leftovers_, 0);
    for (const std::string& warning : leftovers_.warnings) recorder_.warn(warning);
    recorder_.report.removed_steps = leftovers_.steps;
    for (const std::int64_t removed : leftovers_.steps) {
      recorder_.log(LogLevel::kInfo, fmt::format("save: removing step {}", removed));
    }
    if (leftovers_.saves.empty()) return;
    team_.run("removing old files", step(&Save::remove_share));
    team_.run("removing old files", step(&Save::remove_rest, is_coordinator()));
    for (const std::string& warning : commit_warnings_) recorder_.warn(warning);
  });
  if (error) {
    recorder_.warn(fmt::format("the checkpoint is saved, but old files may have been left ({})",
                               error->what()));
  }
}

void Save::undo() {
  let_go();
  team_.tidy("removing its files", step(&Save::remove_own_files));
  team_.tidy("removing the folder",
             step(&Save::remove_remains, is_coordinator() && !team_.has_straggler()));
}

void Save::checksum_shared(Monitor& monitor) {
  tensor_checksums_ = checksum_tensors(layout(), plan_->shared_tensors, workspace_->devices(),
                                       loan_, workspace_->staging(false), monitor);
}

void Save::prepare_folder(Monitor& /*monitor*/) { commit_warnings_ = commit_->prepare(); }

void Save::write_data(Monitor& monitor) {
  const auto create = [&](const std::string& name) {
    await_visible(folder_, std::nullopt, 0, monitor);
    return storage().create(folder_ / name);
  };
  try {
    native::DataWriter writer(create, id_, rank_, std::move(outgoing_->pieces));
    pool_peak_ = async_ ? run_pipeline(writer, *capture_, writer,
                                       workspace_->staging_to_hold(outgoing_->bytes), monitor)
                        : run_pipeline(writer, *source_, writer,
                                       workspace_->staging(writer.is_direct()), monitor);
    loan_.check();  // Had the caller given up waiting, a device copy might have seen a later state.
    own_file_ = writer.finish();
  } catch (...) {
    if (capture_) capture_->close();  // The caller need not wait for the other ranks to hear of it.
    throw;
  }
}

/// An owner has one even if it is empty, since the witnesses of that vouch for its storage.
bool Save::has_file() const { return owner_ || !plan_->assignments.empty(); }

void Save::await_visible(const Path& path, std::optional<std::int64_t> size, int writer,
                         Monitor& monitor) const {
  const Duration patience = std::min(workspace_->timeout() / 2, kLongestLag);
  for (const Backoff backoff(patience, std::chrono::milliseconds(200));; monitor.advance()) {
    const auto status = storage().status(path);
    if (status && size.value_or(status->size) == status->size) return;
    if (is_coordinator()) commit_->check_claim();
    if (!backoff.pause()) {
      fail(ErrorCode::kStorage,
           "{}, which rank {} wrote, cannot be seen here after {:g} s: the storage is not shared "
           "by all ranks, or another job removed it",
           quote(path), writer, seconds(patience));
    }
  }
}

void Save::witness_and_index(Monitor& monitor) {
  // A rank with no file would not otherwise look at the storage. The last rank is always an owner.
  if (!has_file())
    await_visible(folder_ / native::data_name(id_, ranks_ - 1), std::nullopt, ranks_ - 1, monitor);
  for (const native::DataFile& file : witnessed_files_) {
    await_visible(folder_ / file.name_in(id_), file.length, static_cast<int>(file.id), monitor);
  }
  if (owner_) {
    own_part_ =
        native::write_index_part(storage(), folder_, id_, *owner_, plan_->records, indexed_files_);
  }
}

void Save::stage_manifest(Monitor& /*monitor*/) { commit_->stage(manifest_); }

void Save::publish_manifest(Monitor& /*monitor*/) { commit_->publish(); }

void Save::find_leftovers(Monitor& monitor) {
  leftovers_ = commit_->leftovers();
  if (!retention_) return;
  const auto error = error_from([&] {
    native::withdraw_expired(
        storage(), parent_of(folder_), *retention_, [&] { monitor.advance(); }, leftovers_);
  });
  if (const auto unmade =
          error_from([&] { storage().create(folder_ / native::receipt_name(id_))->close(); })) {
    leftovers_.warnings.push_back(
        fmt::format("the step is saved, but has no receipt: {}", unmade->what()));
  }
  if (error) leftovers_.warnings.push_back(fmt::format("old steps were left: {}", error->what()));
}

void Save::remove_share(Monitor& monitor) {
  native::remove_share(storage(), folder_, leftovers_.saves, rank_, [&] { monitor.advance(); });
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
