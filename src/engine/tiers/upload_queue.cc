#include "engine/tiers/upload_queue.h"

#include "engine/save/unreported_failure.h"

namespace shardkeep {
namespace {

Error failure_to_upload(const LocalStep& step, const Error& cause) {
  return make_error(cause.code(), "cannot upload step {} to {}: {}", step.number,
                    quote(step.root_folder), cause);
}

bool is_for_good(const Error& failure) {
  return failure.code() == ErrorCode::kCorrupt || failure.code() == ErrorCode::kAlreadyExists;
}

}  // namespace

bool UploadQueue::has(const std::shared_ptr<LocalStep>& step) const {
  return std::ranges::count(entries_, step, &Entry::step) > 0;
}

void UploadQueue::add(const std::shared_ptr<LocalStep>& step) {
  if (step->is_described && step->root_id.empty() && !has(step)) entries_.push_back({step});
}

void UploadQueue::start() {
  for (Entry& entry : entries_) {
    if (!entry.upload) entry.upload = start(*entry.step);
  }
}

// A job that has only found the step may be one that evaluates, and must remove nothing.
std::shared_ptr<Upload> UploadQueue::start(const LocalStep& step) {
  auto upload = std::make_shared<Upload>();
  upload->number = ++uploads_;
  upload->source = step.folder;
  upload->manifest = step.manifest;
  for (const ScatteredStep::Copy& copy : step.held) {
    if (copy.uploads) upload->files.push_back(copy.file);
  }
  if (step.is_own) upload->retention = retention_;
  upload->retention.step = step.number;
  upload->overwrite = step.overwrite;
  upload->keep_others = step.keep_others || !step.overwrite;
  upload->is_at_exit = is_closing_;
  uploader_.add(upload);
  return upload;
}

std::vector<Error> UploadQueue::settle(ProcessGroup& group, Report& report) {
  std::vector<Error> failures;
  has_mended_ = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const std::shared_ptr<Upload> upload = entry->upload;
    const bool has_ended = upload && upload->has_ended();
    const UploadOutcome own = has_ended ? upload->outcome.get() : UploadOutcome();
    bool is_over = group.least(has_ended && !own.error ? rank_ : 1, {}) == 0;
    if (is_over) {
      const UploadOutcome outcome = group.broadcast(own, 0);
      entry->step->root_id = outcome.root_id;
      for (const std::string& warning : outcome.warnings) report.warnings.push_back(warning);
      for (const std::int64_t step : outcome.removed_steps) report.removed_steps.push_back(step);
    } else if (const auto error = group.first_error(own.error)) {
      const Error failure = failure_to_upload(*entry->step, *error);
      if (turn_to_other_copy(*entry->step, *error, group)) {
        has_mended_ = true;
        report.warnings.push_back(fmt::format("{}; another copy is sent", failure));
      } else {
        failures.push_back(failure);
        is_over = is_for_good(failure);
      }
      uploader_.cancel(std::exchange(entry->upload, nullptr));
    }
    entry = is_over ? entries_.erase(entry) : std::next(entry);
  }
  return failures;
}

bool UploadQueue::turn_to_other_copy(LocalStep& step, const Error& error,
                                     ProcessGroup& group) const {
  if (!may_be_of_one_copy(error)) return false;
  ScatteredStep::Copy* const copy = step.find(Path(error.file()).filename());
  const bool is_spare = copy != nullptr && copy->is_good() && !copy->uploads;
  const std::uint64_t other = group.least(is_spare ? rank_ : group.size(), {});
  if (std::cmp_equal(other, group.size())) return false;
  if (copy == nullptr) return true;
  copy->is_damaged |= copy->uploads;
  copy->uploads = std::cmp_equal(other, rank_);
  return true;
}

// No rank sends anything before rank 0 has announced it, so that one can still call it off.
std::vector<std::int64_t> UploadQueue::shorten(ProcessGroup& group, std::size_t most,
                                               const std::function<bool(std::int64_t)>& is_needed) {
  std::vector<std::int64_t> skipped;
  std::size_t later = 0;
  for (std::size_t i = entries_.size(); i-- > 0;) {
    const auto [step, upload] = entries_[i];
    const bool is_spared = ++later <= std::max<std::size_t>(most, 1) || is_needed(step->number);
    if (is_spared && step->is_current && !step->is_abandoned) continue;
    if (upload && !group.broadcast(rank_ == 0 && uploader_.withdraw(upload), 0)) continue;
    if (upload) uploader_.cancel(upload);
    if (step->is_current && !step->is_abandoned) skipped.insert(skipped.begin(), step->number);
    entries_.erase(entries_.begin() + static_cast<std::ptrdiff_t>(i));
  }
  return skipped;
}

std::optional<Error> UploadQueue::finish(ProcessGroup& group, Report& report) {
  for (const Error& failure : settle(group, report)) {
    if (is_for_good(failure)) return failure;
    report.warnings.emplace_back(failure.what());
  }
  while (!entries_.empty()) {
    start();
    std::vector<std::shared_ptr<Upload>> watched;
    watched.reserve(entries_.size());
    for (const Entry& entry : entries_) watched.push_back(entry.upload);
    auto error = error_from([&] { group.run("uploading", uploader_.await(std::move(watched))); });
    if (error && error->code() == ErrorCode::kCommunication) throw Error(*error);
    const std::vector<Error> failures = settle(group, report);
    if (!failures.empty()) return failures[0];
    if (error && !has_mended_ && !entries_.empty()) return error;
  }
  return std::nullopt;
}

void UploadQueue::close(Storage& storage, const native::Tick& tick) {
  is_closing_ = true;
  start();
  const Task waiting(uploader_.await({}));
  while (!waiting.wait_for(std::chrono::milliseconds(50)) &&
         waiting.monitor().idle_time() < timeout_) {
    tick();
  }
  for (const auto& [step, upload] : std::exchange(entries_, {})) {
    const auto error =
        upload->has_ended()
            ? upload->outcome.get().error
            : make_error(ErrorCode::kTimeout, "no progress for {:g} s", seconds(timeout_));
    bool is_deleted = false;  // By a program that has cleared its folders away.
    error_from([&, &folder = step->folder] { is_deleted = error && !storage.status(folder); });
    if (error && !is_deleted) std::ignore = UnreportedFailure(failure_to_upload(*step, *error));
  }
}

}  // namespace shardkeep
