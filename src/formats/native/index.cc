#include "formats/native/index.h"

#include "codec/envelope.h"
#include "index_generated.h"
#include "storage/files.h"
#include "tensor/packing.h"
#include "tensor/tiling.h"

namespace shardkeep::native {
namespace {

flatbuffers::Offset<fb::Entry> encode_entry(flatbuffers::FlatBufferBuilder& builder,
                                            const Entry& entry) {
  Dims boxes;
  std::vector<std::uint64_t> files;
  std::vector<std::uint64_t> ordinals;
  for (const Piece& piece : entry.pieces) {
    boxes.insert(boxes.end(), piece.box.offset.begin(), piece.box.offset.end());
    boxes.insert(boxes.end(), piece.box.extent.begin(), piece.box.extent.end());
    files.push_back(piece.file);
    ordinals.push_back(piece.ordinal);
  }
  if (builder.GetSize() + 8 * (boxes.size() + 2 * files.size()) > kMaxStructureBytes / 2) {
    fail(ErrorCode::kUnsupported, "one part of the index would be over 1 GiB");
  }
  const auto key = store_bytes(builder, bytes_of(entry.key.encoded()));
  const auto tied_to = entry.tied_to ? store_bytes(builder, bytes_of(entry.tied_to->encoded())) : 0;
  const auto shape = builder.CreateVector(entry.shape);
  const auto stored_boxes = builder.CreateVector(boxes);
  const auto stored_files = builder.CreateVector(files);
  return fb::CreateEntry(builder, key, static_cast<std::uint8_t>(entry.kind),
                         static_cast<std::uint8_t>(entry.dtype), shape, tied_to, stored_boxes,
                         stored_files, builder.CreateVector(ordinals));
}

void decode_pieces(const fb::Entry& stored, Entry& entry) {
  const Dims boxes = load_numbers(*stored.boxes());
  const auto files = load_numbers(*stored.files());
  const auto ordinals = load_numbers(*stored.ordinals());
  const auto axes = std::ssize(entry.shape);
  if (ordinals.size() != files.size() || boxes.size() != 2 * axes * files.size()) {
    fail(ErrorCode::kCorrupt, "its columns differ in length");
  }
  auto next = boxes.begin();
  for (std::size_t i = 0; i < files.size(); ++i, next += 2 * axes) {
    Box box = {Dims(next, next + axes), Dims(next + axes, next + 2 * axes)};
    check_box(entry.dtype, entry.shape, box);
    if (box.empty()) fail(ErrorCode::kCorrupt, "a piece is empty");
    entry.pieces.push_back({std::move(box), files[i], ordinals[i]});
  }
}

void decode_entry(const fb::Entry& stored, Entry& entry) {
  entry.kind = static_cast<EntryKind>(stored.kind());
  entry.dtype = static_cast<DType>(stored.dtype());
  entry.shape = load_numbers(*stored.shape());
  if (entry.kind > EntryKind::kPerRankValue) {
    fail(ErrorCode::kUnsupported, "unknown kind {}", stored.kind());
  }
  check_tensor(entry.dtype, entry.shape);
  const std::size_t value_axes = entry.kind == EntryKind::kPerRankValue ? 1 : 0;
  decode_pieces(stored, entry);
  if (entry.kind != EntryKind::kTensor &&
      (entry.dtype != DType::kU8 || entry.shape.size() != value_axes ||
       std::ssize(entry.pieces) != volume(entry.shape) || entry.pieces.empty())) {
    fail(ErrorCode::kCorrupt, "it is not laid out as a value");
  }
  if (stored.tied_to() != nullptr) {
    entry.tied_to = Key::decode(text_of(load_bytes(stored.tied_to())));
    if (!entry.pieces.empty()) fail(ErrorCode::kCorrupt, "it is tied, yet has pieces");
  } else if (const auto fault = find_tiling_fault(entry.shape, boxes_of(entry.pieces))) {
    fail(ErrorCode::kCorrupt, "its pieces do not cover {} exactly once", to_string(fault->range));
  }
}

DataFile decode_file(const fb::File& stored) {
  DataFile file = {stored.id(), stored.name()->str(), stored.length(), stored.footer_length(),
                   stored.footer_checksum()};
  if (!stays_in_folder(file.name)) {
    fail(ErrorCode::kCorrupt, "the name {} leads outside the folder", quote(file.name));
  }
  if (file.footer_length < 0 || file.footer_length > std::min(file.length, kMaxStructureBytes)) {
    fail(ErrorCode::kCorrupt, "the footer of {} does not fit in it", quote(file.name));
  }
  return file;
}

}  // namespace

Bytes encode_index(const std::vector<Entry>& entries, const std::vector<DataFile>& files) {
  flatbuffers::FlatBufferBuilder builder;
  std::vector<flatbuffers::Offset<fb::Entry>> stored_entries;
  stored_entries.reserve(entries.size());
  for (const Entry& entry : entries) stored_entries.push_back(encode_entry(builder, entry));
  std::vector<flatbuffers::Offset<fb::File>> stored_files;
  stored_files.reserve(files.size());
  for (const DataFile& file : files) {
    stored_files.push_back(fb::CreateFile(builder, file.id, builder.CreateString(file.name),
                                          file.length, file.footer_length, file.footer_checksum));
  }
  fb::FinishIndexBuffer(builder, fb::CreateIndexDirect(builder, kFormatVersion, nullptr,
                                                       &stored_entries, &stored_files));
  return finished_bytes(builder);
}

Index decode_index(ByteSpan bytes) {
  const auto& stored = open_structure<fb::Index>(bytes, fb::IndexIdentifier());
  Index index;
  for (const fb::Entry* stored_entry : *stored.entries()) {
    Entry& entry = index.entries.emplace_back();
    entry.key = Key::decode(text_of(load_bytes(stored_entry->key())));
    about([&] { return quote(entry.key); }, [&] { decode_entry(*stored_entry, entry); });
  }
  for (const fb::File* file : *stored.files()) index.files.push_back(decode_file(*file));
  return index;
}

}  // namespace shardkeep::native
