#include "support/simulated_disk.h"

#include <algorithm>
#include <random>

#include "base/errors.h"

namespace shardkeep::test {
namespace {

class Readable final : public ReadableFile {
 public:
  explicit Readable(std::string contents) : contents_(std::move(contents)) {}

  std::int64_t size() const override { return std::ssize(contents_); }
  std::uint64_t stamp() const override { return checksum(bytes_of(contents_)); }
  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    if (offset > size() - std::ssize(buffer)) fail(ErrorCode::kCorrupt, "a file is cut short");
    std::ranges::copy(bytes_of(contents_).subspan(offset, buffer.size()), buffer.begin());
  }

 private:
  const std::string contents_;
};

struct Lock final : FileLock {
  std::shared_ptr<void> held = std::make_shared<int>();
};

/// All the subsets of a few things. Of more: every prefix, each alone, all but each, and some
/// others.
std::vector<std::vector<bool>> subsets(std::size_t things) {
  std::vector<std::vector<bool>> all;
  const auto add = [&](const auto& has) {
    std::vector<bool>& subset = all.emplace_back();
    for (std::size_t i = 0; i < things; ++i) subset.push_back(has(i));
  };
  if (things <= 6) {
    for (unsigned bits = 0; bits < 1U << things; ++bits) {
      add([&](std::size_t i) { return (bits >> i & 1) != 0; });
    }
    return all;
  }
  std::mt19937 random(things);
  for (std::size_t n = 0; n <= things; ++n) {
    add([&](std::size_t /*i*/) { return random() % 2 == 0; });
    add([&](std::size_t i) { return i == n; });
    add([&](std::size_t i) { return i != n; });
    add([&](std::size_t i) { return i < n; });
  }
  return all;
}

}  // namespace

class SimulatedDisk::Writable final : public OutputStream {
 public:
  Writable(SimulatedDisk& disk, int node) : disk_(disk), node_(node) {}

  void append(std::span<const ByteSpan> parts) override {
    const std::lock_guard lock(disk_.mutex_);
    for (const ByteSpan part : parts) disk_.tree_[node_].contents += text_of(part);
    disk_.history_.push_back(disk_.tree_);
  }
  bool is_direct() const override { return false; }
  void sync() override {
    const std::lock_guard lock(disk_.mutex_);
    disk_.sync(node_);
  }
  void close() override {}

 private:
  SimulatedDisk& disk_;
  const int node_;
};

void SimulatedDisk::reset(const Image& image) {
  const std::lock_guard lock(mutex_);
  tree_ = {{.is_folder = true}};
  for (const auto& [path, contents] : image) {
    Node& folder = tree_[existing(path.parent_path())];
    folder.names[path.filename()] = folder.durable_names[path.filename()] =
        static_cast<int>(tree_.size());
    tree_.push_back({!contents, contents.value_or(""), contents ? contents->size() : 0});
  }
  history_ = {tree_};
  syncs = 0;
}

void SimulatedDisk::apply(const Names& change, Names& names) {
  for (const auto& [name, node] : change) {
    names[name] = node;
    if (node == kNone) names.erase(name);
  }
}

Image SimulatedDisk::image_of(Tree tree, const std::vector<bool>& surviving, Unsynced unsynced) {
  std::size_t next = 0;
  for (Node& node : tree) {
    for (const Names& change : node.changes) {
      if (surviving.empty() || surviving[next++]) apply(change, node.durable_names);
    }
    const std::size_t size = node.contents.size();
    if (unsynced == Unsynced::kTorn) node.contents.resize((node.synced + size) / 2);
    if (unsynced == Unsynced::kLost || unsynced == Unsynced::kZeroed)
      node.contents.resize(node.synced);
    if (unsynced == Unsynced::kZeroed) node.contents.resize(size);
  }
  Image image;
  const std::function<void(const Path&, const Node&)> walk = [&](const Path& path,
                                                                 const Node& folder) {
    for (const auto& [name, number] : folder.durable_names) {
      const Node& node = tree[number];
      image[path / name] = node.is_folder ? std::nullopt : std::optional(node.contents);
      walk(path / name, node);
    }
  };
  walk("/", tree[0]);
  return image;
}

Image SimulatedDisk::image() const {
  const std::lock_guard lock(mutex_);
  return image_of(tree_, {}, Unsynced::kKept);
}

std::size_t SimulatedDisk::operations() const {
  const std::lock_guard lock(mutex_);
  return history_.size() - 1;
}

std::vector<Image> SimulatedDisk::after_crash(std::size_t operations) const {
  const std::lock_guard lock(mutex_);
  const Tree& tree = history_.at(operations);
  std::size_t changes = 0;
  bool is_dirty = false;
  for (const Node& node : tree) {
    changes += node.changes.size();
    is_dirty = is_dirty || node.synced < node.contents.size();
  }
  std::vector<Image> images;
  for (const std::vector<bool>& surviving : subsets(changes)) {
    for (const Unsynced unsynced :
         {Unsynced::kLost, Unsynced::kTorn, Unsynced::kZeroed, Unsynced::kKept}) {
      if (is_dirty || unsynced == Unsynced::kKept)
        images.push_back(image_of(tree, surviving, unsynced));
    }
  }
  return images;
}

int SimulatedDisk::find(const Path& path) const {
  int node = 0;
  for (const Path& name : path.relative_path()) {
    if (name == "." || name.empty()) continue;
    const auto found = tree_[node].names.find(name);
    if (found == tree_[node].names.end()) return kNone;
    node = found->second;
  }
  return node;
}

int SimulatedDisk::existing(const Path& path) const {
  const int node = find(path);
  if (node == kNone) fail(ErrorCode::kNotFound, "{} does not exist", quote(path));
  return node;
}

void SimulatedDisk::refuse_taken(const Path& path) const {
  if (find(path) != kNone) fail(ErrorCode::kAlreadyExists, "{} exists", quote(path));
}

void SimulatedDisk::change(const Path& folder, const Names& change) {
  Node& node = tree_[existing(folder)];
  apply(change, node.names);
  node.changes.push_back(change);
  history_.push_back(tree_);
}

int SimulatedDisk::add(const Path& path, Node node) {
  const auto number = static_cast<int>(tree_.size());
  tree_.push_back(std::move(node));
  change(path.parent_path(), {{path.filename(), number}});
  return number;
}

void SimulatedDisk::sync(int node) {
  if (syncs++ != ignored_sync) {
    tree_[node].synced = tree_[node].contents.size();
    tree_[node].durable_names = tree_[node].names;
    tree_[node].changes.clear();
  }
  history_.push_back(tree_);
}

std::unique_ptr<OutputStream> SimulatedDisk::create_file(const Path& path) {
  const std::lock_guard lock(mutex_);
  refuse_taken(path);
  return std::make_unique<Writable>(*this, add(path, {}));
}

std::unique_ptr<ReadableFile> SimulatedDisk::open_file(const Path& path) {
  const std::lock_guard lock(mutex_);
  const Node& node = tree_[existing(path)];
  if (node.is_folder) fail(ErrorCode::kStorage, "{} is not a file", quote(path));
  return std::make_unique<Readable>(node.contents);
}

std::unique_ptr<FileLock> SimulatedDisk::create_locked(const Path& path) {
  if (!has_locks) return Storage::create_locked(path);
  const std::lock_guard lock(mutex_);
  refuse_taken(path);
  auto result = std::make_unique<Lock>();
  add(path, {.holder = result->held});
  return result;
}

LockProbe SimulatedDisk::probe_lock(const Path& path) {
  if (!has_locks) return {};
  const std::lock_guard lock(mutex_);
  return {tree_[existing(path)].holder.expired() ? Creator::kGone : Creator::kAlive};
}

std::optional<FileStatus> SimulatedDisk::status(const Path& path) {
  const std::lock_guard lock(mutex_);
  const int node = find(path);
  if (node == kNone) return std::nullopt;
  return FileStatus{tree_[node].is_folder, std::ssize(tree_[node].contents), false, changed};
}

void SimulatedDisk::list(const Path& folder, const std::function<void(const std::string&)>& visit) {
  std::unique_lock lock(mutex_);
  const Names names = tree_[existing(folder)].names;
  lock.unlock();
  for (const auto& [name, node] : names) visit(name);
}

bool SimulatedDisk::make_folder(const Path& folder) {
  const std::lock_guard lock(mutex_);
  if (find(folder) != kNone) return false;
  add(folder, {.is_folder = true});
  return true;
}

void SimulatedDisk::sync_folder(const Path& folder) {
  const std::lock_guard lock(mutex_);
  sync(existing(folder));
}

void SimulatedDisk::rename(const Path& from, const Path& to, bool replace) {
  const std::lock_guard lock(mutex_);
  if (!replace) refuse_taken(to);
  if (!has_rename_and_link) fail(ErrorCode::kUnsupported, "this disk cannot rename");
  change(to.parent_path(), {{from.filename(), kNone}, {to.filename(), existing(from)}});
}

bool SimulatedDisk::link(const Path& from, const Path& to) {
  const std::lock_guard lock(mutex_);
  if (!has_rename_and_link) return false;
  refuse_taken(to);
  change(to.parent_path(), {{to.filename(), existing(from)}});
  return true;
}

void SimulatedDisk::remove(const Path& path) {
  const std::lock_guard lock(mutex_);
  const int node = find(path);
  if (node == kNone) return;
  if (!tree_[node].names.empty()) fail(ErrorCode::kStorage, "{} is not empty", quote(path));
  change(path.parent_path(), {{path.filename(), kNone}});
}

}  // namespace shardkeep::test
