#pragma once

// Many trainers have each rank write its own part with torch.save.

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "formats/pytorch/torch_save.h"

namespace shardkeep::pytorch {

/// A tensor in one of the files.
struct Part {
  auto operator<=>(const Part&) const = default;

  std::uint64_t file = 0;
  TensorRecord tensor;
};

/// Parts of one axis and one dtype, taken as lying end to end.
class FlatParts {
 public:
  void append(Part part);
  std::int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  /// The position, among those appended, of the part that has an element.
  std::size_t part_at(std::int64_t element) const;

  /// The parts that make up a range of the elements, which must exist.
  std::vector<Part> slice(std::int64_t begin, std::int64_t count) const;

 private:
  std::vector<Part> parts_;
  Dims ends_;
};

/// Makes one checkpoint of such files, by being told where their tensors belong.
class Joiner {
 public:
  class File;

  /// Whether the pickle of a file stays in memory. Those of a large job would not all fit.
  enum class Keep : std::uint8_t { kTensors, kPickle };

  Joiner(Storage& storage, Path folder, Format format);
  Joiner(const Joiner&) = delete;
  Joiner& operator=(const Joiner&) = delete;
  ~Joiner();

  /// Opens the file `name` of the folder, and blames it for any damage that `use` finds.
  void read(const Path& name, Keep keep, const std::function<void(const File&)>& use);

  /// `part` is the box of the tensor `key` that starts at `offset`. Where `shape` has more axes,
  /// the first are 1 long. A box that is placed again is a replica, which must start as the first
  /// does when that is read.
  void place(const Key& key, const Dims& shape, const Dims& offset, const Part& part);
  void place_whole(const Key& key, const Part& part);

  /// `parts` have all the elements of the tensor `key`, in row-major order.
  void place_flat(const Key& key, const Dims& shape, const std::vector<Part>& parts);

  /// Gives the tensor `twin` a second name.
  void tie(const Key& key, const Key& twin);

  void set(const Key& key, Value value);
  void set_unreadable(const Key& key, const std::string& reason);
  void note(std::string text) { checkpoint_.notes.push_back(std::move(text)); }
  bool has(const Key& key) const { return checkpoint_.entries.contains(key); }

  /// Leaves out `top` and all below it.
  void forget(const Key& top);

  /// The elements of a small part. No checksum is checked, so they are good only for comparing.
  Bytes sample(const Part& part) const;

  /// Throws, naming both files, if another file has given another value for `what`.
  void agree_on(std::uint64_t file, const std::string& what, const Value& value);

  [[noreturn]] void refuse_mixture(std::uint64_t first, std::uint64_t second,
                                   std::string_view difference) const;

  /// Throws kCorrupt unless each tensor has been covered exactly once.
  Checkpoint finish(int ranks) &&;

 private:
  class ReplicaReader;

  Entry& declare(const Key& key, DType dtype, const Dims& shape, std::uint64_t file);

  const Path folder_;
  std::unique_ptr<ReplicaReader> reader_;
  Checkpoint checkpoint_;
  std::map<Key, std::uint64_t> declarers_;
  std::map<Key, std::map<Box, std::size_t>> runs_by_box_;
  std::map<Part, std::uint64_t> ordinals_;  ///< Of the last file's, so that ties stay.
  std::map<std::string, std::pair<std::uint64_t, Bytes>> agreed_;
};

/// Valid while it is being read.
class Joiner::File {
 public:
  File(Joiner& joiner, std::uint64_t file);

  const Pickle& pickle() const { return archive_.pickle(); }
  const Object& root() const { return pickle().root(); }

  /// Throws as read_tensor does.
  Part part(const Object& tensor) const;
  Value value(const Object& object) const;

  /// Adds `object` under `top` as it is. It needs Keep::kPickle.
  void add(const Key& top, const Object& object) const;

  /// See Joiner::agree_on.
  void agree_on(const std::string& what, const Object& object) const;

  const std::uint64_t id;

 private:
  Joiner& joiner_;
  const Archive& archive_;
};

}  // namespace shardkeep::pytorch
