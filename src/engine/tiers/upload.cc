#include "engine/tiers/upload.h"

#include "codec/wire.h"
#include "engine/tiers/local_folder.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kUploadBufferBytes = 2 << 20;
constexpr std::int64_t kUploadParts = 3;

/// By default, NFS may go on denying for a minute that a new file exists.
constexpr Duration kLongestDenial = std::chrono::seconds(90);

}  // namespace

UploadWorker::UploadWorker(Job job)
    : job_(std::move(job)),
      storage_(*job_.storage),
      markers_(job_.storage, job_.root, job_.id, job_.rank, job_.ranks, job_.timeout),
      has_seen_root_(job_.rank == 0) {}

UploadOutcome UploadWorker::run(const Upload& upload, Monitor& monitor) {
  tick_ = [&] {
    monitor.advance();
    if (upload.is_cancelled) fail(ErrorCode::kInterrupted, "it was called off");
    markers_.show_life(upload.number);
  };
  folder_ = job_.root / native::step_name(upload.retention.step);
  const Digest id = wire::digest(job_.id, upload.number);
  id_ = fmt::format("{:016x}{:016x}", id.high, id.low);
  UploadOutcome outcome;
  const auto error = error_from([&] { job_.rank == 0 ? lead(upload, outcome) : follow(upload); });
  if (error) outcome.error = blame(*error);
  return outcome;
}

void UploadWorker::rest() {
  markers_.rest();
  buffer_.release();
}

Error UploadWorker::blame(const Error& error) const {
  if (error.rank()) return error;
  const std::string rank = job_.ranks > 1 ? fmt::format("rank {}: ", job_.rank) : "";
  return {error.code(), rank + error.what(), {job_.rank, error.key(), error.file()}};
}

/// A root that is not mounted must not be made anew, and another run's must not get this one's
/// steps.
void UploadWorker::confirm_root() {
  const bool may_lag = !has_seen_root_ && !storage_.profile(job_.root).is_remote;
  const Backoff backoff(may_lag ? std::min(job_.timeout / 2, kLongestDenial) : Duration(0),
                        std::chrono::milliseconds(200));
  std::optional<std::string> run_id;
  while (!(run_id = read_run_id(storage_, job_.root)) && backoff.pause()) tick_();
  has_seen_root_ = true;
  if (run_id != job_.run_id) refuse_other_root(job_.root);
}

void UploadWorker::follow(const Upload& upload) {
  confirm_root();
  auto error = error_from([&] {
    if (upload.is_at_exit) storage_.make_folders(folder_);
    if (upload.is_at_exit || markers_.await_announcement(upload.number, tick_)) send_files(upload);
  });
  const auto silence = error_from([&] {
    const auto below = markers_.await_children(upload.number, tick_);
    if (!error) error = below;
  });
  if (!error) error = silence;
  if (!error) return markers_.report(upload.number, {});
  for (const native::StepFile& file : upload.files)
    remove_quietly(storage_, {folder_ / file.name_in(id_)});
  if (!upload.is_cancelled) error_from([&] { markers_.report(upload.number, blame(*error)); });
  throw Error(*error);
}

// Even if it has failed, it waits for the others, so that none writes after it has tidied up.
void UploadWorker::lead(const Upload& upload, UploadOutcome& outcome) {
  confirm_root();
  native::Retention retention = upload.retention;
  native::Commit commit(storage_, folder_, id_, upload.overwrite);
  std::optional<native::RunUpdate> run;
  auto error = error_from([&] {
    if (!is_wanted(upload, retention, outcome)) return;
    run.emplace(storage_, job_.root, retention);
    // Beside a checkpoint, files that have no claim yet would be taken for waste.
    if (!upload.is_at_exit || !native::has_manifest(storage_, folder_))
      remove(run->find_crash_leftovers(tick_), outcome);
    if (upload.keep_others) commit.keep_others();
    if (!upload.overwrite && run->replaces_abandoned(tick_)) commit.replace_current();
    for (std::string& warning : commit.prepare()) outcome.warnings.push_back(std::move(warning));
  });
  const auto silence = error_from([&] {
    if (!upload.is_at_exit) markers_.announce(upload.number, run && !error);
    if (run && !error) error = error_from([&] { send_files(upload); });
    const auto below = markers_.await_children(upload.number, tick_);
    if (!error) error = below;
  });
  markers_.clear(upload.number);
  if (!error) error = silence;
  if (upload.is_at_exit && (!run || error))
    error_from([&] { native::remove_files_of(storage_, folder_, id_, [] {}); });
  if (!run && !error) return;

  native::Manifest manifest = upload.manifest;
  manifest.save_id = id_;
  bool may_stand = false;
  if (!error) {
    error = error_from([&] {
      if (upload.is_at_exit) count_files(upload);
      run->complete(manifest, manifest.metric, tick_);
      commit.stage(manifest);
      may_stand = true;
      commit.publish();
    });
  }
  if (error && !(may_stand && native::Commit::may_have_published(*error))) commit.abandon();
  // Another job may have sent the same step meanwhile.
  if (error && error->code() == ErrorCode::kAlreadyExists && !is_wanted(upload, retention, outcome))
    return;
  if (error) throw Error(*error);

  outcome.root_id = id_;
  const auto untidy = error_from([&] {
    native::Leftovers leftovers = commit.leftovers();
    run->finish(manifest, tick_, leftovers);
    remove(leftovers, outcome);
  });
  if (untidy) outcome.warnings.push_back(fmt::format("old files may have been left ({})", *untidy));
}

/// Adds to `retention` the steps in the root that this one abandons or replaces.
bool UploadWorker::is_wanted(const Upload& upload, native::Retention& retention,
                             UploadOutcome& outcome) {
  const native::TierInfo& own = *upload.manifest.tier;
  retention.abandons = upload.manifest.abandoned;
  for (const native::Step& step : native::survey_once(storage_, job_.root, tick_).steps) {
    if (!step.tier) continue;
    const bool is_rival = step.number == retention.step;
    if (is_rival && step.tier->sequence == own.sequence) outcome.root_id = step.id.save_id;
    if (is_rival ? step.tier->sequence >= own.sequence : step.tier->abandons(retention.step, own))
      return false;
    const bool is_replaced =
        is_rival &&
        std::ranges::count(upload.manifest.abandoned, step.id.folder, &native::StepId::folder) > 0;
    if (is_replaced || own.abandons(step.number, *step.tier)) retention.abandons.push_back(step.id);
  }
  return true;
}

// A damaged file is found here, before it can take the place of a good step.
void UploadWorker::send_files(const Upload& upload) {
  EarlierCopies copies;
  for (const native::StepFile& file : upload.files) {
    const Path to = folder_ / file.name_in(id_);
    if (!earlier_.share(storage_, file, to)) {
      const std::int64_t for_parts = kUploadParts * storage_.profile(to).part_bytes(file.length);
      buffer_.reserve(kUploadBufferBytes + for_parts);
      const std::span buffer = buffer_.memory().first(kUploadBufferBytes);
      const auto from = native::open_checked(
          storage_, upload.source / file.name_in(upload.manifest.save_id), file, buffer, tick_);
      const auto copy =
          storage_.create(to, {file.length, buffer_.memory().subspan(buffer.size(), for_parts)});
      append_file(*copy, *from, buffer, [&](std::int64_t /*bytes*/) { tick_(); });
      copy->finish();
    }
    if (job_.is_incremental) copies.add(storage_, file, to);
    tick_();
  }
  earlier_ = std::move(copies);
}

/// No claim has guarded the files that came early.
void UploadWorker::count_files(const Upload& upload) {
  std::int64_t found = 0;
  storage_.list(folder_, [&](const std::string& name) {
    found += native::StepFile::named(name, id_) ? 1 : 0;
    tick_();
  });
  if (found == upload.manifest.tier->files) return;
  fail(ErrorCode::kStorage, "{} has {} of its {} files; another job may have swept it",
       quote(folder_), found, upload.manifest.tier->files);
}

void UploadWorker::remove(const native::Leftovers& leftovers, UploadOutcome& outcome) {
  const auto add = [](auto& to, const auto& more) {
    to.insert(to.end(), more.begin(), more.end());
  };
  add(outcome.removed_steps, leftovers.steps);
  add(outcome.warnings, leftovers.warnings);
  add(outcome.warnings, native::remove_rest(storage_, folder_, leftovers.saves, tick_));
}

}  // namespace shardkeep
