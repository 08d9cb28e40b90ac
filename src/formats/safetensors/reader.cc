#include "formats/safetensors/reader.h"

#include <algorithm>
#include <limits>

#include "codec/value_codec.h"
#include "formats/damage.h"
#include "formats/file_cache.h"
#include "formats/safetensors/folder.h"
#include "tensor/grid.h"

namespace shardkeep::safetensors {
namespace {

/// The file id of the metadata's piece, which is in memory.
constexpr std::uint64_t kMetadataFile = std::numeric_limits<std::uint64_t>::max();

/// Below this, reading the unwanted rest of a row costs less than another call would.
constexpr std::int64_t kShortestRead = 2048;

struct Member {
  Path path;
  std::int64_t length;
  std::uint64_t stamp;
};

class TensorReader final : public Reader {
 public:
  TensorReader(Storage& storage, std::vector<Member> members, Bytes metadata)
      : storage_(storage), members_(std::move(members)), metadata_(std::move(metadata)) {}

  Piece bytes_of_value(const Piece& /*piece*/) override {
    return {Box::whole({std::ssize(metadata_)}), kMetadataFile, 0};
  }

  std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) override;

  void read(std::uint64_t id, std::int64_t offset, std::span<std::byte> buffer) {
    if (id == kMetadataFile) {
      std::copy_n(metadata_.begin() + offset, buffer.size(), buffer.begin());
      return;
    }
    const Member& member = members_[id];
    const auto reopen = [&] {
      auto file = open_member(storage_, member.path, member.length);
      if (file->stamp() != member.stamp)
        fail(ErrorCode::kReplaced, "{} was replaced while it was being read", quote(member.path));
      return file;
    };
    open_.get(id, 1, reopen)->read(offset, buffer);
  }

 private:
  Storage& storage_;
  const std::vector<Member> members_;
  const Bytes metadata_;
  FileCache<ReadableFile> open_{kMaxOpenFiles};
};

/// One box that has all that `fetch` wants, and rows that are worth a read each.
Box box_to_read(const Fetch& fetch) {
  const Box& whole = fetch.piece.box;
  Box box = fetch.targets[0].box;
  for (const Window& target : fetch.targets) box = enclose(box, target.box);
  box = intersect(box, whole).value_or(whole);
  std::int64_t row = 1;
  for (std::size_t axis = box.axes(); axis-- > 1; row *= box.extent[axis]) {
    if (byte_size(fetch.dtype, {row, box.extent[axis]}) >= kShortestRead) break;
    box.offset[axis] = 0;
    box.extent[axis] = whole.extent[axis];
  }
  return box;
}

class TensorScan final : public Scan {
 public:
  TensorScan(TensorReader& reader, const std::vector<Fetch>& fetches)
      : reader_(reader), fetches_(fetches), order_(storage_order(fetches)) {}

  Batch next(std::int64_t target_bytes) override {
    Batch batch;
    for (; done_ < order_.size(); ++done_, next_slab_ = 0) {
      const Fetch& fetch = fetches_[order_[done_]];
      const Grid grid = slabs(fetch.dtype, box_to_read(fetch), kMaxBlockBytes / 2);
      for (; next_slab_ < grid.size(); ++next_slab_) {
        if (!batch.add({order_[done_], fetch.dtype, grid.cell(next_slab_), batch.size},
                       target_bytes)) {
          return batch;
        }
      }
    }
    return batch;
  }

  Fences fill(Batch& batch, std::span<std::byte> /*scratch*/) override {
    for (const Block& block : batch.blocks) {
      const Fetch& fetch = fetches_[block.item];
      // The rows of a block are the runs that are contiguous in the tensor.
      Dims rows = block.box.extent;
      for (std::size_t axis = rows.size(); axis-- > 0;) {
        rows[axis] = 1;
        if (block.box.extent[axis] != fetch.piece.box.extent[axis]) break;
      }
      const Dims strides = row_major_strides(fetch.piece.box.extent);
      const std::int64_t row_bytes = block.size() / volume(rows);
      std::int64_t position = block.offset;
      for_each_index(rows, [&](const Dims& index) {
        std::int64_t element = 0;
        for (std::size_t axis = 0; axis < index.size(); ++axis) {
          element += (block.box.offset[axis] + index[axis]) * strides[axis];
        }
        const auto start = static_cast<std::int64_t>(fetch.piece.ordinal);
        reader_.read(fetch.piece.file, start + byte_size(block.dtype, {element}),
                     batch.buffer.subspan(position, row_bytes));
        position += row_bytes;
      });
    }
    return {};
  }

 private:
  TensorReader& reader_;
  const std::vector<Fetch>& fetches_;
  const std::vector<std::size_t> order_;
  std::size_t done_ = 0;
  std::int64_t next_slab_ = 0;
};

std::unique_ptr<Scan> TensorReader::scan(const std::vector<Fetch>& fetches) {
  return std::make_unique<TensorScan>(*this, fetches);
}

/// Tensors that an index leaves out are kept, as transformers keeps them.
void add_tensors(const Members& members, std::size_t file, const Header& header, Entries& entries) {
  for (const Tensor& tensor : header.tensors) {
    const auto listed = members.weight_map.find(tensor.name);
    if (listed != members.weight_map.end() && listed->second != members.files[file]) continue;
    Entry entry = {tensor.name, EntryKind::kTensor, tensor.dtype, tensor.shape, {}, {}};
    about([&] { return quote(members.folder / members.files[file]); },
          [&] { check_limit("bytes in a key", std::ssize(entry.key.encoded()), kMaxKeyBytes); });
    if (volume(tensor.shape) > 0) {
      entry.runs = {{{Box::whole(tensor.shape), file, static_cast<std::uint64_t>(tensor.offset)}}};
    }
    if (!entries.emplace(tensor.name, std::move(entry)).second) {
      fail(ErrorCode::kCorrupt, "{} is in several shards, and {} does not say which to use",
           quote(tensor.name), quote(members.index));
    }
  }
}

/// Adds the value that carries `metadata`, if there is any to speak of, and returns its bytes.
Bytes add_metadata(const TextMap& metadata, Entries& entries) {
  if (metadata.empty() || metadata == TextMap{{"format", "pt"}}) return {};
  entries[kMetadataName] = {
      kMetadataName, EntryKind::kValue, DType::kU8, {}, {}, {Run{{{}, kMetadataFile}}}};
  return encode_value(Value::Map(metadata.begin(), metadata.end()));
}

}  // namespace

Checkpoint open(Storage& storage, const Path& path) {
  const Members members = find_members(storage, path);
  Checkpoint checkpoint;
  checkpoint.format = Format::kSafetensors;
  std::vector<Member> opened;
  TextMap metadata;
  for (const std::string& name : members.files) {
    const Path file_path = (members.folder == "." ? Path() : members.folder) / name;
    if (!storage.status(file_path)) {
      fail(ErrorCode::kCorrupt, "{} is missing, or is a link to nothing", quote(file_path));
    }
    const auto file = storage.open(file_path);
    Header header = parsing(file_path, [&] { return read_header(*file); });
    if (header.metadata.contains("DCP_SHARDING_INFO")) {
      fail(ErrorCode::kUnsupported,
           "{} holds only one rank's parts of its tensors: PyTorch DCP wrote it, and must "
           "consolidate it first",
           quote(file_path));
    }
    add_tensors(members, opened.size(), header, checkpoint.entries);
    metadata.merge(header.metadata);
    opened.push_back({file_path, file->size(), file->stamp()});
    checkpoint.data_files.push_back(file_path);
  }
  for (const auto& [tensor, file] : members.weight_map) {
    if (!checkpoint.entries.contains(tensor)) {
      fail(ErrorCode::kCorrupt, "{} says that {} is in {}, but it is not", quote(members.index),
           quote(tensor), quote(file));
    }
  }
  Bytes metadata_bytes = add_metadata(metadata, checkpoint.entries);
  checkpoint.reader =
      std::make_unique<TensorReader>(storage, std::move(opened), std::move(metadata_bytes));
  return checkpoint;
}

}  // namespace shardkeep::safetensors
