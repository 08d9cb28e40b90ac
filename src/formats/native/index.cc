#include "formats/native/index.h"

#include "codec/envelope.h"
#include "formats/native/filenames.h"
#include "formats/native/limits.h"
#include "index_generated.h"
#include "storage/files.h"
#include "tensor/key_codec.h"
#include "tensor/packing.h"
#include "tensor/tiling.h"

namespace shardkeep::native {
namespace {

void add_box(const Box& box, Dims& numbers) {
  numbers.insert(numbers.end(), box.offset.begin(), box.offset.end());
  numbers.insert(numbers.end(), box.extent.begin(), box.extent.end());
}

/// Box number `i` of `numbers`, once it is known to be a part of the tensor that is not empty.
Box box_at(const Dims& numbers, std::size_t i, const Entry& entry) {
  const auto axes = std::ssize(entry.shape);
  const auto start = numbers.begin() + 2 * axes * i;
  Box box = {Dims(start, start + axes), Dims(start + axes, start + 2 * axes)};
  check_box(entry.dtype, entry.shape, box);
  if (box.empty()) fail(ErrorCode::kCorrupt, "a piece or a zone is empty");
  return box;
}

template <typename T>
const std::vector<T>* unless_empty(const std::vector<T>& items) {
  return items.empty() ? nullptr : &items;
}

template <typename T>
std::vector<T> load_any(const flatbuffers::Vector<T>* stored) {
  return stored == nullptr ? std::vector<T>() : load_numbers(*stored);
}

flatbuffers::Offset<fb::Record> encode_record(flatbuffers::FlatBufferBuilder& builder,
                                              const Record& record) {
  check_limit("bytes in an index part", builder.GetSize() + record.stored_bytes(), kMaxTableBytes);
  const Entry& entry = record.entry;
  Dims zone;
  if (record.zone) add_box(*record.zone, zone);
  Dims boxes;
  std::vector<std::uint64_t> files;
  std::vector<std::uint64_t> ordinals;
  std::vector<fb::Repeat> repeats;
  for (const Run& run : entry.runs) {
    for (const Run::Repeat& repeat : run.repeats) {
      repeats.emplace_back(repeat.count, repeat.file_step, repeat.ordinal_step, files.size(),
                           repeat.axis);
    }
    add_box(run.first.box, boxes);
    files.push_back(run.first.file);
    ordinals.push_back(run.first.ordinal);
  }
  using Text = std::vector<std::uint8_t>;
  const auto text = [](const Key& key) {
    return Text(KeyCodec::encode(key).begin(), KeyCodec::encode(key).end());
  };
  const Text key = text(entry.key);
  const Text tied_to = text(entry.tied_to.value_or(Key()));
  return fb::CreateRecordDirect(
      builder, &key, static_cast<std::uint8_t>(entry.kind), static_cast<std::uint8_t>(entry.dtype),
      &entry.shape, unless_empty(tied_to), unless_empty(zone), unless_empty(record.cell),
      unless_empty(boxes), unless_empty(files), unless_empty(ordinals), unless_empty(repeats));
}

Key decode_key(const StoredBytes* stored) {
  check_limit("bytes in a key", stored->size(), kMaxKeyBytes);
  return KeyCodec::decode(text_of(load_bytes(stored)));
}

void decode_zone(const fb::Record& stored, Record& record) {
  const Entry& entry = record.entry;
  if (const Dims zone = load_any(stored.zone()); !zone.empty()) {
    if (zone.size() != 2 * entry.shape.size()) fail(ErrorCode::kCorrupt, "its zone is not a box");
    record.zone = box_at(zone, 0, entry);
  }
  record.cell = load_any(stored.cell());
  if (!record.is_divided()) return;
  check_box(entry.dtype, record.box().extent, Box::whole(record.cell));
  if (volume(record.cell) == 0 || record.cells().size() > Record::kMaxCells) {
    fail(ErrorCode::kCorrupt, "it is divided into more than {} zones", Record::kMaxCells);
  }
}

void add_repeat(const fb::Repeat& stored, Entry& entry) {
  if (stored.run() >= entry.runs.size() || stored.axis() >= entry.shape.size()) {
    fail(ErrorCode::kCorrupt, "a repeat has no run or no axis");
  }
  Run& run = entry.runs[stored.run()];
  const Box hull = run.hull();
  const std::size_t axis = stored.axis();
  if (stored.count() < 2 ||
      stored.count() > (entry.shape[axis] - hull.offset[axis]) / hull.extent[axis]) {
    fail(ErrorCode::kCorrupt, "{} cannot be repeated {} times", to_string(hull), stored.count());
  }
  if (stored.file_step() == 0 && stored.ordinal_step() == 0) {
    fail(ErrorCode::kCorrupt, "one stored piece stands for several");
  }
  run.repeats.push_back({axis, stored.count(), stored.file_step(), stored.ordinal_step()});
}

void decode_runs(const fb::Record& stored, Entry& entry) {
  const Dims boxes = load_any(stored.boxes());
  const auto files = load_any(stored.files());
  const auto ordinals = load_any(stored.ordinals());
  if (ordinals.size() != files.size() || boxes.size() != 2 * entry.shape.size() * files.size()) {
    fail(ErrorCode::kCorrupt, "its columns differ in length");
  }
  entry.runs.reserve(files.size());
  for (std::size_t i = 0; i < files.size(); ++i) {
    entry.runs.push_back({{box_at(boxes, i, entry), files[i], ordinals[i]}});
  }
  for (std::size_t i = 0; stored.repeats() != nullptr && i < stored.repeats()->size(); ++i) {
    add_repeat(load_struct(*stored.repeats(), i), entry);
  }
}

void check_runs(const Record& record) {
  const Entry& entry = record.entry;
  if (entry.tied_to || record.is_divided()) {
    if (!entry.runs.empty()) fail(ErrorCode::kCorrupt, "it is tied or divided, yet has pieces");
    return;
  }
  const Box zone = record.box();
  const std::vector<Box> hulls = hulls_of(entry.runs);
  for (const Box& hull : hulls) {
    if (enclose(hull, zone) != zone) fail(ErrorCode::kCorrupt, "a piece lies outside its zone");
  }
  if (const auto fault = find_tiling_fault(zone, pointers_to(hulls))) {
    fail(ErrorCode::kCorrupt, "its pieces do not cover {} exactly once", to_string(fault->range));
  }
  const std::int64_t pieces = count_pieces(entry.runs);
  check_limit("pieces of one key", pieces, kMaxPieces);
  if (entry.kind != EntryKind::kTensor && (pieces != volume(zone.extent) || pieces == 0)) {
    fail(ErrorCode::kCorrupt, "it is not laid out as a value");
  }
}

void decode_record(const fb::Record& stored, Record& record) {
  Entry& entry = record.entry;
  entry.kind = static_cast<EntryKind>(stored.kind());
  entry.dtype = static_cast<DType>(stored.dtype());
  entry.shape = load_numbers(*stored.shape());
  if (stored.tied_to() != nullptr) entry.tied_to = decode_key(stored.tied_to());
  if (entry.kind > EntryKind::kPerRankValue) {
    fail(ErrorCode::kUnsupported, "unknown kind {}", stored.kind());
  }
  check_tensor(entry.dtype, entry.shape);
  const std::size_t value_axes = entry.kind == EntryKind::kPerRankValue ? 1 : 0;
  if (entry.kind != EntryKind::kTensor &&
      (entry.dtype != DType::kU8 || entry.shape.size() != value_axes || entry.tied_to)) {
    fail(ErrorCode::kCorrupt, "it is not laid out as a value");
  }
  if (entry.kind == EntryKind::kPerRankValue) check_limit("ranks", entry.shape[0], kMaxRanks);
  decode_zone(stored, record);
  decode_runs(stored, entry);
  check_runs(record);
}

DataFile decode_file(const fb::File& stored) {
  DataFile file = {stored.id(), flatbuffers::GetString(stored.name()), stored.length(),
                   stored.footer_length(), stored.footer_checksum()};
  if (stored.name() != nullptr && !stays_in_folder(file.name)) {
    fail(ErrorCode::kCorrupt, "the name {} leads outside the folder", quote(file.name));
  }
  if (file.footer_length < 0 || file.footer_length > file.length) {
    fail(ErrorCode::kCorrupt, "the footer of file {} does not fit in it", file.id);
  }
  check_limit("bytes in a footer", file.footer_length, kMaxTableBytes);
  return file;
}

void check_rows(std::size_t records, std::size_t files) {
  check_limit("records in an index part", static_cast<std::int64_t>(records), kMaxRows);
  check_limit("files in an index part", static_cast<std::int64_t>(files), kMaxRows);
}

template <typename T>
std::size_t bytes_in(const flatbuffers::Vector<T>* list) {
  return list == nullptr ? 0 : list->size() * sizeof(std::remove_pointer_t<T>);
}

/// Rows can share their lists, so a small buffer could otherwise decode to a huge index.
void refuse_sharing(const fb::Index& stored, std::size_t size) {
  std::size_t bytes = 0;
  for (const fb::Record* row : *stored.records()) {
    bytes += bytes_in(row->key()) + bytes_in(row->shape()) + bytes_in(row->tied_to()) +
             bytes_in(row->zone()) + bytes_in(row->cell()) + bytes_in(row->boxes()) +
             bytes_in(row->files()) + bytes_in(row->ordinals()) + bytes_in(row->repeats());
  }
  for (const fb::File* row : *stored.files()) bytes += bytes_in<char>(row->name());
  if (bytes > size) fail(ErrorCode::kCorrupt, "it holds more than its own size");
}

}  // namespace

std::string DataFile::name_in(std::string_view save_id) const {
  return name.empty() ? data_name(save_id, id) : name;
}

FileTable table_of(std::vector<DataFile> files) {
  FileTable table;
  for (DataFile& file : files) {
    const std::uint64_t id = file.id;
    if (!table.emplace(id, std::move(file)).second)
      fail(ErrorCode::kCorrupt, "file {} is listed twice", id);
  }
  return table;
}

Bytes encode_index(const std::vector<Record>& records, const std::vector<DataFile>& files) {
  check_rows(records.size(), files.size());
  flatbuffers::FlatBufferBuilder builder;
  std::vector<flatbuffers::Offset<fb::Record>> stored_records;
  stored_records.reserve(records.size());
  for (const Record& record : records) stored_records.push_back(encode_record(builder, record));
  std::vector<flatbuffers::Offset<fb::File>> stored_files;
  stored_files.reserve(files.size());
  for (const DataFile& file : files) {
    const auto name = file.name.empty() ? 0 : builder.CreateString(file.name);
    stored_files.push_back(fb::CreateFile(builder, file.id, name, file.length, file.footer_length,
                                          file.footer_checksum));
  }
  fb::FinishIndexBuffer(builder, fb::CreateIndexDirect(builder, kFormatVersion, nullptr,
                                                       &stored_records, &stored_files));
  check_limit("bytes in an index part", builder.GetSize(), kMaxTableBytes);
  return finished_bytes(builder);
}

Index decode_index(ByteSpan bytes) {
  const auto& stored = open_structure<fb::Index>(bytes, fb::IndexIdentifier());
  check_rows(stored.records()->size(), stored.files()->size());
  refuse_sharing(stored, bytes.size());
  Index index;
  index.records.reserve(stored.records()->size());
  for (const fb::Record* stored_record : *stored.records()) {
    Record& record = index.records.emplace_back();
    record.entry.key = decode_key(stored_record->key());
    about([&] { return quote(record.entry.key); }, [&] { decode_record(*stored_record, record); });
  }
  for (const fb::File* file : *stored.files()) index.files.push_back(decode_file(*file));
  return index;
}

}  // namespace shardkeep::native
