#include "storage/s3/commit.h"

#include "base/errors.h"
#include "storage/files.h"
#include "storage/s3/object.h"

namespace shardkeep::s3 {
namespace {

constexpr int kConflict = 409;
constexpr int kConditionFailed = 412;
constexpr int kNotImplemented = 501;

Fields condition_for(const std::string& version) {
  return {version.empty() ? Fields::value_type("If-None-Match", "*")
                          : Fields::value_type("If-Match", version)};
}

[[noreturn]] void refuse_taken(const Path& path) {
  fail(ErrorCode::kAlreadyExists, "another job has written {}", quote(path));
}

}  // namespace

void Committer::probe(const Path& path, ByteSpan bytes) {
  {
    const MutexLock lock(mutex_);
    if (enforces_.contains(bucket_of(path))) return;
  }
  const Response again = client_.send({kPut, path, {}, condition_for(""), bytes});
  const bool enforces = again.status == kConditionFailed || again.status == kConflict;
  // Some stores refuse the header, and GCS allows one write to an object in a second.
  if (!enforces && again.status != kNotImplemented && again.status != 400) again.ok();
  const MutexLock lock(mutex_);
  enforces_[bucket_of(path)] = enforces;
}

bool Committer::enforces_conditions(const Path& path) {
  const MutexLock lock(mutex_);
  const auto found = enforces_.find(bucket_of(path));
  return found == enforces_.end() || found->second;
}

bool Committer::exists(const Path& path) {
  const Response response = client_.send({kHead, path});
  return !response.is_absent() && response.ok().is_ok();
}

std::optional<Committed> Committer::read(const Path& path) {
  try {
    const Tail tail = read_tail(client_, path, kMaxCommittedBytes);
    const ByteSpan bytes = bytes_of(tail.bytes);
    return Committed{path, {bytes.begin(), bytes.end()}, tail.version};
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    return std::nullopt;
  }
}

// After a lost reply the client tries again, and fails the condition if the first try has won. So
// whatever the failure, what is there says who won.
void Committer::put_if(const Path& path, ByteSpan bytes, const std::string& version) {
  constexpr int kMostTries = 4;
  const auto has_changed = [&](const std::optional<Committed>& standing) {
    return (standing ? standing->version : "") != version;
  };
  bool is_conditional = enforces_conditions(path);
  for (int tries = 1;; ++tries) {
    if (!is_conditional && has_changed(read(path))) refuse_taken(path);
    const Response put =
        client_.send({kPut, path, {}, is_conditional ? condition_for(version) : Fields(), bytes});
    if (put.is_ok()) return;
    const std::optional<Committed> standing = read(path);
    if (standing && std::ranges::equal(standing->bytes, bytes)) return;
    if (is_conditional && has_changed(standing)) refuse_taken(path);
    // Two puts that race may both be told to try again, and some stores know only If-None-Match.
    if (tries == kMostTries || (put.status != kConflict && put.status != kNotImplemented))
      fail(ErrorCode::kStorage, "{}", *put.error);
    is_conditional = is_conditional && put.status != kNotImplemented;
  }
}

// Whoever takes the save for dead removes its draft, looks for the commit, and then removes its
// files. So if the draft is still there after the put, they will see that.
void Committer::commit(const Proposal& proposal) {
  if (!exists(proposal.draft))
    fail(ErrorCode::kNotFound, "{} has been removed", quote(proposal.draft));
  const bool replaces = proposal.may_replace && proposal.seen != nullptr;
  put_if(proposal.path, proposal.bytes, replaces ? proposal.seen->version : "");
  if (!exists(proposal.draft)) return back_out(proposal);
  client_.send({kDelete, proposal.draft});
}

void Committer::back_out(const Proposal& proposal) {
  const std::optional<Committed> standing = read(proposal.path);
  if (standing && !std::ranges::equal(standing->bytes, proposal.bytes)) {
    return;  // It did stand, and the job that has replaced it is removing its files.
  }
  if (standing && proposal.may_replace && proposal.seen != nullptr) {
    put_if(proposal.path, proposal.seen->bytes, standing->version);
  } else if (standing) {
    client_.send({kDelete, proposal.path}).ok();
  }
  fail(ErrorCode::kNotFound, "{} has been removed", quote(proposal.draft));
}

}  // namespace shardkeep::s3
