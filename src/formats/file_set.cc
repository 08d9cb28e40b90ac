#include "formats/file_set.h"

#include "base/errors.h"

namespace shardkeep {

class FileSet::Handle final : public DerivedFile {
 public:
  Handle(FileSet& set, std::uint64_t id) : DerivedFile(set.real(id)->size()), set_(set), id_(id) {}

 private:
  void read_within(std::int64_t offset, std::span<std::byte> buffer) const override {
    set_.real(id_)->read(offset, buffer);
  }

  FileSet& set_;
  const std::uint64_t id_;
};

std::uint64_t FileSet::add(Path path) {
  members_.push_back({std::move(path)});
  return members_.size() - 1;
}

std::vector<Path> FileSet::paths() const {
  std::vector<Path> all;
  all.reserve(members_.size());
  for (const Member& member : members_) all.push_back(member.path);
  return all;
}

SharedFile FileSet::open(std::uint64_t id) { return std::make_shared<Handle>(*this, id); }

SharedFile FileSet::real(std::uint64_t id) {
  return open_.get(id, 1, [&] {
    Member& member = members_[id];
    if (!storage_.status(member.path)) {
      fail(ErrorCode::kCorrupt, "{} is missing, or is a link to nothing", quote(member.path));
    }
    auto file = storage_.open(member.path);
    const std::pair now(file->size(), file->stamp());
    const std::lock_guard lock(mutex_);
    if (member.size_and_stamp.value_or(now) != now) {
      fail(ErrorCode::kReplaced, "{} was replaced while it was being read", quote(member.path));
    }
    member.size_and_stamp = now;
    return file;
  });
}

}  // namespace shardkeep
