#include "storage/posix/file_system.h"

#include <set>

#include "base/errors.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

Path spare_of(const Path& path) { return path.native() + ".new"; }

class StandAloneFile final : public WritableFile {
 public:
  StandAloneFile(FileSystem& system, const Path& path)
      : system_(system), folder_(parent_of(path)), file_(system.create_file(path)) {}

  void append(std::span<const ByteSpan> parts) override { file_->append(parts); }
  void finish() override {
    file_->finish();
    system_.sync_with_parent(folder_);
  }

 private:
  FileSystem& system_;
  const Path folder_;
  const std::unique_ptr<OutputStream> file_;
};

}  // namespace

std::unique_ptr<WritableFile> FileSystem::create(const Path& path, const NewFile& options) {
  if (options.stands_alone) return std::make_unique<StandAloneFile>(*this, path);
  return create_file(path);
}

void FileSystem::sync_with_parent(const Path& folder) {
  sync_folder(parent_of(folder));
  sync_folder(folder);
}

std::vector<Path> FileSystem::make_unsynced_folders(const Path& folder) {
  if (is_folder_or_free(*this, folder)) return {};
  const Path parent = parent_of(folder);
  std::vector<Path> made = parent == folder ? std::vector<Path>() : make_unsynced_folders(parent);
  if (make_folder(folder)) made.insert(made.begin(), folder);
  return made;
}

// The innermost is left to the commit, so that a save in the background does not wait for a sync.
std::vector<Path> FileSystem::make_folders(const Path& folder) {
  std::vector<Path> made = make_unsynced_folders(folder);
  try {
    for (const Path& outer : made) {
      if (outer != folder) sync_folder(parent_of(outer));
    }
  } catch (const Error&) {
    remove_quietly(*this, made);
    throw;
  }
  return made;
}

void FileSystem::erase(const std::vector<Path>& paths) {
  std::set<Path> folders;
  for (const Path& path : paths) {
    remove(path);
    folders.erase(path);
    folders.insert(parent_of(path));
  }
  for (const Path& folder : folders) sync_folder(folder);
}

void FileSystem::stage(const Proposal& proposal) {
  const Path folder = parent_of(proposal.path);
  sync_folder(parent_of(folder));
  write_file(*this, proposal.draft, proposal.bytes);
  sync_folder(folder);
  if (!proposal.may_replace) return;
  if (const auto spare = read_spare(proposal.path)) retire_spare(proposal.path, spare->bytes, true);
}

void FileSystem::commit(const Proposal& proposal) {
  try {
    rename_into_place(proposal);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    copy_into_place(proposal);
  }
}

void FileSystem::rename_into_place(const Proposal& proposal) {
  try {
    rename(proposal.draft, proposal.path, proposal.may_replace);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kAlreadyExists && error.code() != ErrorCode::kNotFound) throw;
    // NFS repeats a request whose reply was lost, and then trips over what it did itself.
    Bytes standing;
    const auto unread = error_from(
        [&] { standing = read_committed(proposal.path, std::ssize(proposal.bytes)).bytes; });
    if (unread && unread->code() == ErrorCode::kStorage) throw Error(*unread);
    if (!std::ranges::equal(standing, proposal.bytes)) throw;
  }
  sync_folder(parent_of(proposal.path));
}

// Writing the spare is the commit. Whoever looked too early to see it has removed the draft by
// then.
void FileSystem::copy_into_place(const Proposal& proposal) {
  const Path spare = spare_of(proposal.path);
  if (!proposal.may_replace && has_committed(proposal.path))
    fail(ErrorCode::kAlreadyExists, "{} exists", quote(proposal.path));
  if (status(spare)) remove(spare);  // It is torn.
  write_file(*this, spare, proposal.bytes);
  sync_folder(parent_of(spare));
  if (!status(proposal.draft)) {
    erase({spare});
    fail(ErrorCode::kNotFound, "{} has been removed", quote(proposal.draft));
  }
  try {
    retire_spare(proposal.path, proposal.bytes, proposal.may_replace);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kAlreadyExists) throw;
    if (proposal.may_replace) fail(ErrorCode::kStorage, "another job is saving here: {}", error);
    erase({spare});
    throw;
  }
  remove_quietly(*this, {proposal.draft});
}

void FileSystem::retire_spare(const Path& path, ByteSpan bytes, bool replace) {
  if (replace) remove(path);
  write_file(*this, path, bytes);
  sync_folder(parent_of(path));
  erase({spare_of(path)});
}

std::optional<Committed> FileSystem::read_spare(const Path& path) {
  const Path spare = spare_of(path);
  if (!status(spare)) return std::nullopt;
  try {
    Bytes bytes = read_file(*this, spare, kMaxCommittedBytes);
    if (is_sealed(bytes)) return Committed{spare, std::move(bytes)};
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
  }
  return std::nullopt;
}

bool FileSystem::has_committed(const Path& path) {
  return status(path) || read_spare(path) || status(path);  // The spare may just have gone.
}

Committed FileSystem::read_committed(const Path& path, std::int64_t max_bytes) {
  if (auto spare = read_spare(path)) return *std::move(spare);
  return {path, read_file(*this, path, max_bytes)};
}

void FileSystem::withdraw(const Path& path) {
  erase({path});
  if (status(spare_of(path))) erase({spare_of(path)});
}

bool FileSystem::settle(const Path& path) {
  if (read_spare(path)) return false;  // Its bytes cannot be synced from here.
  sync_folder(parent_of(path));
  return true;
}

void FileSystem::move(const Path& from, const Path& to, bool replace) {
  sync_with_parent(parent_of(to));
  rename(from, to, replace);
  sync_folder(parent_of(to));
}

// A reflink is tried first, since harm to one copy then spares the other.
bool FileSystem::share(const Path& from, const Path& to) {
  if (clone(from, to)) return true;
  const auto found = status(from);
  return link(found && found->is_link ? std::filesystem::canonical(from) : from, to);
}

}  // namespace shardkeep
