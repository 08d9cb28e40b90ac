#include "engine/tiers/upload_markers.h"

#include "base/errors.h"
#include "codec/wire.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kUploadChildren = 32;
constexpr std::int64_t kMaxMarkerBytes = 1 << 20;

struct SignOfLife {
  static auto fields(auto& self) { return std::tie(self.upload, self.count); }

  int upload = 0;
  std::int64_t count = 0;
};

struct UploadFailure {
  static auto fields(auto& self) { return std::tie(self.code, self.message, self.rank, self.file); }

  ErrorCode code = ErrorCode::kInternal;
  std::string message;
  std::optional<int> rank;
  std::string file;
};

}  // namespace

UploadMarkers::UploadMarkers(std::shared_ptr<Storage> storage, const Path& root, std::string job,
                             int rank, int ranks, Duration timeout)
    : storage_(std::move(storage)),
      folder_(root / "uploads"),
      job_(std::move(job)),
      rank_(rank),
      ranks_(ranks),
      timeout_(timeout) {}

Path UploadMarkers::marker(int upload, int rank, std::string_view kind) const {
  return folder_ / fmt::format("{}-{}-{}.{}", job_, upload, rank, kind);
}

Path UploadMarkers::life_of(int rank) const {
  return folder_ / fmt::format("{}-{}.alive", job_, rank);
}

void UploadMarkers::announce(int upload, bool is_wanted) {
  if (ranks_ == 1) return;
  storage_->make_folders(folder_);
  storage_->create_marker(marker(upload, 0, is_wanted ? "go" : "skip"));
}

bool UploadMarkers::await_announcement(int upload, const native::Tick& tick) {
  bool is_wanted = false;
  const auto has_come = [&] {
    is_wanted = storage_->status(marker(upload, 0, "go")).has_value();
    return is_wanted || storage_->status(marker(upload, 0, "skip"));
  };
  await(upload, 0, has_come, tick);
  return is_wanted;
}

std::optional<Error> UploadMarkers::await_children(int upload, const native::Tick& tick) {
  std::optional<Error> first;
  const std::int64_t begin = std::min<std::int64_t>(kUploadChildren * rank_ + 1, ranks_);
  const std::int64_t end = std::min<std::int64_t>(begin + kUploadChildren, ranks_);
  for (auto child = static_cast<int>(begin); child < end; ++child) {
    const Path done = marker(upload, child, "done");
    const Path failed = marker(upload, child, "failed");
    bool is_done = false;
    const auto has_come = [&] {
      is_done = storage_->status(done).has_value();
      return is_done || storage_->status(failed);
    };
    await(upload, child, has_come, tick);
    if (!is_done && !first) {
      const auto failure = wire::decode<UploadFailure>(
          read_file(*storage_, marker(upload, child, "why"), kMaxMarkerBytes));
      first = Error(failure.code, failure.message, {.rank = failure.rank, .file = failure.file});
    }
    if (is_done) remove_quietly(*storage_, {done});
  }
  return first;
}

void UploadMarkers::report(int upload, const std::optional<Error>& error) {
  const auto write = [&] {
    storage_->make_folders(folder_);
    if (error) {
      const UploadFailure failure = {error->code(), error->what(), error->rank(), error->file()};
      write_file(*storage_, marker(upload, rank_, "why"), wire::encode(failure));
    }
    storage_->create_marker(marker(upload, rank_, error ? "failed" : "done"));
  };
  const auto refusal = error_from(write);
  if (refusal && refusal->code() != ErrorCode::kNotFound) throw Error(*refusal);
  if (refusal) write();  // Another rank has just removed the empty folder.
}

// A rank that has gone on to a later upload will not answer, and may be waiting for this one.
void UploadMarkers::await(int upload, int rank, const std::function<bool()>& has_come,
                          const native::Tick& tick) {
  using std::chrono::milliseconds;
  const Clock::duration shortest = milliseconds(storage_->profile(folder_).is_remote ? 20 : 2);
  const Clock::duration longest = std::min<Clock::duration>(milliseconds(1000), timeout_ / 8);
  const Clock::time_point start = Clock::now();
  Clock::time_point last_life = start;
  std::int64_t seen = 0;
  while (!has_come()) {
    tick();
    if (Clock::now() - last_life > timeout_) {
      SignOfLife life;
      error_from([&] {
        life = wire::decode<SignOfLife>(read_file(*storage_, life_of(rank), kMaxMarkerBytes));
      });
      if (life.upload > upload || life.count <= std::exchange(seen, life.count)) {
        if (has_come()) return;
        fail(ErrorCode::kTimeout, "rank {} has not been heard of in {} for {:g} s", rank,
             quote(folder_), seconds(timeout_));
      }
      last_life = Clock::now();
    }
    std::this_thread::sleep_for(std::min(std::max((Clock::now() - start) / 8, shortest), longest));
  }
}

// The marker is replaced in one step, so it is never missed.
void UploadMarkers::show_life(int upload) {
  if (!busy_since_) busy_since_ = Clock::now();
  if (ranks_ == 1 || Clock::now() - *busy_since_ < timeout_ / 4) return;
  busy_since_ = Clock::now();
  has_shown_life_ = true;
  const Path draft = marker(0, rank_, "alive");
  error_from([&] {
    storage_->remove(draft);
    if (!storage_->status(parent_of(folder_))) return;
    storage_->make_folders(folder_);
    write_file(*storage_, draft, wire::encode(SignOfLife{upload, ++signs_of_life_}));
    storage_->move(draft, life_of(rank_), true);
  });
}

void UploadMarkers::rest() {
  busy_since_.reset();
  if (std::exchange(has_shown_life_, false)) remove_quietly(*storage_, {life_of(rank_), folder_});
}

void UploadMarkers::clear(int upload) {
  const auto long_ago = std::chrono::system_clock::now() - std::chrono::days(1);
  error_from([&] {
    storage_->list(folder_, [&](const std::string& name) {
      if (!native::is_save_id(name.substr(0, name.find('-')))) return;
      const auto is_old = [&] {
        const auto changed = storage_->status(folder_ / name).value_or(FileStatus()).changed;
        return changed && *changed < long_ago;
      };
      const auto is_over = [&] {
        return !name.ends_with(".alive") && std::stoi(name.substr(job_.size() + 1)) <= upload;
      };
      if (name.starts_with(job_) ? is_over() : is_old()) storage_->remove(folder_ / name);
    });
    if (!storage_->profile(folder_).is_remote) storage_->remove(folder_);
  });
}

}  // namespace shardkeep
