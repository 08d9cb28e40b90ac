#pragma once

#include <functional>
#include <vector>

#include "formats/file_set.h"
#include "formats/reader.h"
#include "formats/stored_array.h"

namespace shardkeep {

/// The base of the readers of foreign formats, each of whose pieces is one StoredArray.
class ArrayReader : public Reader {
 public:
  explicit ArrayReader(Storage& storage) : files(storage) {}

  /// The entry of a value. `make` runs when the value is wanted, on any thread, maybe repeatedly.
  Entry add_value(Key key, std::function<Value()> make);

  /// The entry of a tensor of a kind that Shardkeep lacks: a value that fails to be read.
  Entry add_unreadable(const Key& key, const std::string& reason);

  Piece bytes_of_value(const Piece& piece) final;
  std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) final;
  void check(const Fetch& fetch) override { locate(fetch); }

  /// Where the piece of `fetch` is, be it a tensor's or a value's.
  StoredArray locate(const Fetch& fetch);

  FileSet files;

 private:
  /// `file` is the one that the piece names. An error need name neither that nor the key.
  virtual StoredArray locate_tensor(const Fetch& fetch, SharedFile file) = 0;

  SharedFile encoded_value(const Piece& piece);

  std::vector<std::function<Value()>> makers_;
  FileCache<ReadableFile> encoded_{4};
};

}  // namespace shardkeep
