#include "formats/dcp/writer.h"

#include "base/errors.h"
#include "codec/crc32.h"
#include "formats/pytorch/pickler.h"
#include "storage/files.h"

namespace shardkeep::dcp {
namespace {

Bytes& operator+=(Bytes& bytes, const Bytes& more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
  return bytes;
}

std::string storage_name(std::size_t number) { return fmt::format("archive/data/{}", number); }

/// What comes before an archive's storages.
Bytes begin_archive(pytorch::ZipFramer& framer, pytorch::Pickler& pickler) {
  Bytes bytes = framer.member("archive/data.pkl", pickler.finish());
  bytes += framer.member("archive/byteorder", bytes_of("little"));
  bytes += framer.member("archive/version", bytes_of("3\n"));
  return bytes;
}

}  // namespace

SmallItem encode_item(const Value& value) {
  pytorch::Pickler pickler;
  pickler.value(value);
  pytorch::ZipFramer framer;
  Bytes bytes = begin_archive(framer, pickler);
  for (std::size_t i = 0; i < pickler.storages().size(); ++i) {
    bytes += framer.member(storage_name(i), pickler.storages()[i]);
  }
  bytes += framer.finish();
  return {std::move(bytes), pickler.foreign_names()};
}

void Writer::begin_item() {
  spans_.push_back({spans_.empty() ? 0 : spans_.back().offset + spans_.back().length, 0});
}

void Writer::add_small(const SmallItem& item) {
  begin_item();
  spans_.back().length = std::ssize(item.archive);
  append_bytes(*file_, item.archive);
}

void Writer::add_tensor(DType dtype, const Box& box) {
  add(dtype, box);
  shapes_.push_back(box.extent);
}

Fences Writer::take(Batch& batch, std::span<std::byte> /*scratch*/) {
  for (Block& block : batch.blocks) block.checksum = zip_crc(batch.bytes_of(block));
  return {};
}

void Writer::append(std::span<const Batch* const> batches) {
  std::deque<Bytes> frames;
  std::vector<ByteSpan> parts;
  const auto put = [&](ByteSpan bytes) {
    parts.push_back(bytes);
    spans_.back().length += std::ssize(bytes);
  };
  for (const Batch* batch : batches) {
    for (const Block& block : batch->blocks) {
      if (bytes_left_ == 0) {
        begin_item();
        pytorch::Pickler pickler;
        pickler.tensor(block.dtype, shapes_[block.item]);
        framer_ = {};
        crc_ = 0;
        bytes_left_ = byte_size(block.dtype, shapes_[block.item]);
        put(frames.emplace_back(begin_archive(framer_, pickler)));
        put(frames.emplace_back(framer_.begin_member(storage_name(0), bytes_left_)));
      }
      put(batch->bytes_of(block));
      crc_ = join_crcs(crc_, static_cast<std::uint32_t>(block.checksum), block.size());
      bytes_left_ -= block.size();
      if (bytes_left_ > 0) continue;
      put(frames.emplace_back(framer_.end_member(crc_)));
      put(frames.emplace_back(framer_.finish()));
    }
  }
  file_->append(parts);
}

std::vector<Span> Writer::finish() {
  file_->finish();
  return std::move(spans_);
}

}  // namespace shardkeep::dcp
