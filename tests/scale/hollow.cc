#include "scale/hollow.h"

#include <fcntl.h>
#include <unistd.h>

#include <map>

#include "engine/pipeline/flows.h"
#include "engine/pipeline/pipeline.h"
#include "engine/save/view_reader.h"
#include "scale/meter.h"
#include "storage/posix/file.h"
#include "support/forwarding_storage.h"

namespace shardkeep {
namespace scale {
namespace {

/// The address of a batch's buffer, which has no contents but for the values.
std::byte hole;

/// Those of the batch that is being appended, by their offsets in it.
thread_local std::map<std::int64_t, Bytes> values;

class SparseFile final : public OutputStream {
 public:
  explicit SparseFile(Path path)
      : path_(std::move(path)), file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666)) {
    if (file_ < 0) fail_with_errno("create", path_);
  }
  ~SparseFile() override { ::close(file_); }

  void append(std::span<const ByteSpan> parts) override {
    for (const ByteSpan part : parts) {
      if (part.data() == &hole) {
        for (const auto& [offset, bytes] : values) write_at(size_ + offset, bytes);
      } else {
        write_at(size_, part);
      }
      size_ += std::ssize(part);
    }
  }
  bool is_direct() const override { return false; }
  void sync() override {}
  void close() override {}

 private:
  void write_at(std::int64_t offset, ByteSpan bytes) const {
    if (::pwrite(file_, bytes.data(), bytes.size(), offset) != std::ssize(bytes)) {
      fail_with_errno("write", path_);
    }
  }

  Path path_;
  int file_;
  std::int64_t size_ = 0;
};

class HollowStorage final : public test::ForwardingStorage {
 public:
  explicit HollowStorage(std::function<void(const Path&)> opened) : opened_(std::move(opened)) {}

  std::unique_ptr<OutputStream> create_file(const Path& path) override {
    return std::make_unique<SparseFile>(path);
  }
  std::unique_ptr<ReadableFile> open_file(const Path& path) override {
    opened_(path);
    return ForwardingStorage::open_file(path);
  }
  void sync_folder(const Path& /*folder*/) override {}

 private:
  std::function<void(const Path&)> opened_;
};

void move_value(Block& block, Source& source, Sink& sink) {
  static std::array<std::byte, kMaxBlockBytes> scratch;
  Bytes pages(round_up(block.size(), kAlignment));  // The writer pads a batch.
  Batch alone = {{block}, std::ssize(pages), pages};
  alone.blocks[0].offset = 0;
  if (Fences fences = source.fill(alone, scratch); !fences.empty()) {
    wait_for(fences);
    source.complete(alone, scratch);
  }
  sink.take(alone, scratch);
  block.checksum = alone.blocks[0].checksum;
  values[block.offset] = Bytes(pages.begin(), pages.begin() + block.size());
}

}  // namespace

std::shared_ptr<Storage> hollow_storage(std::function<void(const Path&)> opened) {
  return std::make_shared<HollowStorage>(std::move(opened));
}

}  // namespace scale

int choose_threads(int /*requested*/) { return 1; }

std::int64_t run_pipeline(Batcher& batcher, Source& source, Sink& sink, const Staging& /*staging*/,
                          Monitor& monitor) {
  for (Batch batch; !(batch = batcher.next(32 << 20)).blocks.empty(); scale::values.clear()) {
    batch.buffer = {&scale::hole, static_cast<std::size_t>(batch.size)};
    for (Block& block : batch.blocks) {
      if (block.dtype == DType::kU8) scale::move_value(block, source, sink);
    }
    sink.append(std::array<const Batch*, 1>{&batch});
    monitor.advance(batch.payload());
  }
  return 0;
}

std::vector<std::uint64_t> ViewReader::checksums(std::span<const View> views) const {
  return std::vector<std::uint64_t>(views.size());
}

std::vector<Bytes> ViewReader::bytes(std::span<const View> views) const {
  return std::vector<Bytes>(views.size());
}

Clock::duration move_flows(const Flows& flows, ProcessGroup& /*group*/, Workspace& /*workspace*/,
                           Recorder& /*recorder*/, std::int64_t /*moved*/) {
  for (const auto* way : {&flows.sends, &flows.receives}) {
    for (const Flow& flow : *way) scale::Meter::of_this_thread().note_peer(flow.peer);
  }
  return {};
}

}  // namespace shardkeep
