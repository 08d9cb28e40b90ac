#include "formats/native/step_file.h"

#include <charconv>

#include "formats/damage.h"
#include "formats/native/filenames.h"
#include "formats/native/footer.h"
#include "storage/files.h"

namespace shardkeep::native {

std::optional<StepFile> StepFile::named(const std::string& name, const std::string& save_id) {
  StepFile file = {.is_index = name.starts_with("index-")};
  const std::string_view number = std::string_view(name).substr(name.rfind('-') + 1);
  std::from_chars(std::to_address(number.begin()), std::to_address(number.end()), file.id);
  return file.name_in(save_id) == name ? std::optional(file) : std::nullopt;
}

std::string StepFile::name_in(const std::string& save_id) const {
  return is_index ? index_name(save_id, static_cast<int>(id)) : data_name(save_id, id);
}

std::unique_ptr<ReadableFile> open_checked(Storage& storage, const Path& path, const StepFile& file,
                                           std::span<std::byte> buffer, const Tick& tick) {
  auto opened = open_member(storage, path, file.length);
  const auto checked = [&](const StoredRange& range, std::span<std::byte> room) -> ByteSpan {
    opened->read(range.offset, room.first(range.length));
    if (checksum(room.first(range.length)) != range.checksum)
      fail(ErrorCode::kCorrupt, "the bytes from {} on have the wrong checksum", range.offset);
    tick();
    return room.first(range.length);
  };
  parsing(path, [&] {
    const std::int64_t data_length = file.length - file.tail_length;
    Bytes tail(file.tail_length);
    checked({data_length, file.tail_length, file.tail_checksum}, tail);
    if (file.is_index) return;
    const Footer footer = decode_footer(tail, data_length);
    for (std::int64_t number = 0; number < std::ssize(footer.pages); ++number) {
      const ByteSpan page = checked(footer.pages[number], buffer);
      for (const StoredRange& chunk : decode_page(page, footer.chunks_in(number), data_length))
        checked(chunk, buffer);
    }
  });
  return opened;
}

}  // namespace shardkeep::native
