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
  paths_.push_back(std::move(path));
  return paths_.size() - 1;
}

std::vector<Path> FileSet::paths() const { return {paths_.begin(), paths_.end()}; }

SharedFile FileSet::open(std::uint64_t id) { return std::make_shared<Handle>(*this, id); }

SharedFile FileSet::real(std::uint64_t id) {
  return open_.get(id, 1, [&] {
    if (!storage_.status(path(id))) {
      fail(ErrorCode::kCorrupt, "{} is missing, or is a link to nothing", quote(path(id)));
    }
    auto file = storage_.open(path(id));
    const std::pair now(file->size(), file->stamp());
    const MutexLock lock(mutex_);
    if (versions_.try_emplace(id, now).first->second != now) {
      fail(ErrorCode::kReplaced, "{} was replaced while it was being read", quote(path(id)));
    }
    return file;
  });
}

}  // namespace shardkeep
