#include "scale/hollow.h"

#include <fcntl.h>
#include <unistd.h>

#include "engine/flows.h"
#include "engine/pipeline.h"
#include "scale/meter.h"
#include "storage/posix_file.h"
#include "support/forwarding_storage.h"

namespace shardkeep {
namespace scale {
namespace {

/// The address of a buffer that has no contents.
std::byte hole;

class SparseFile final : public WritableFile {
 public:
  explicit SparseFile(Path path)
      : path_(std::move(path)), file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666)) {
    if (file_ < 0) fail_with_errno("create", path_);
  }
  ~SparseFile() override { ::close(file_); }

  void append(std::span<const ByteSpan> parts) override {
    for (const ByteSpan part : parts) {
      if (part.data() != &hole &&
          ::pwrite(file_, part.data(), part.size(), size_) != std::ssize(part)) {
        fail_with_errno("write", path_);
      }
      size_ += std::ssize(part);
    }
  }
  bool is_direct() const override { return false; }
  void sync() override {}
  void close() override {}

 private:
  Path path_;
  int file_;
  std::int64_t size_ = 0;
};

class HollowStorage final : public test::ForwardingStorage {
 public:
  explicit HollowStorage(std::function<void(const Path&)> opened) : opened_(std::move(opened)) {}

  std::unique_ptr<WritableFile> create(const Path& path) override {
    return std::make_unique<SparseFile>(path);
  }
  std::unique_ptr<ReadableFile> open(const Path& path) override {
    opened_(path);
    return ForwardingStorage::open(path);
  }
  void sync_folder(const Path& /*folder*/) override {}

 private:
  std::function<void(const Path&)> opened_;
};

bool is_value(const Block& block) { return block.dtype == DType::kU8; }

void move_values(Batch& batch, Source& source, Sink& sink, Bytes& buffer) {
  static std::array<std::byte, kMaxBlockBytes> scratch;
  buffer.resize(batch.size);
  batch.buffer = buffer;
  Batch values = batch;
  std::erase_if(values.blocks, std::not_fn(is_value));
  source.fill(values, scratch);
  sink.take(values, scratch);
  auto moved = values.blocks.begin();
  for (Block& block : batch.blocks) {
    if (is_value(block)) block = *moved++;
  }
}

}  // namespace

std::shared_ptr<Storage> hollow_storage(std::function<void(const Path&)> opened) {
  return std::make_shared<HollowStorage>(std::move(opened));
}

}  // namespace scale

int choose_threads(int /*requested*/) { return 1; }

// Batches are as short as can be, so that little more than the values has to be written.
std::int64_t run_pipeline(Batcher& batcher, Source& source, Sink& sink, const Staging& /*staging*/,
                          Monitor& monitor) {
  Bytes buffer;
  for (Batch batch; !(batch = batcher.next(kAlignment)).blocks.empty();) {
    batch.buffer = {&scale::hole, static_cast<std::size_t>(batch.size)};
    if (std::ranges::any_of(batch.blocks, scale::is_value)) {
      scale::move_values(batch, source, sink, buffer);
    }
    sink.append(std::array<const Batch*, 1>{&batch});
    monitor.advance(batch.payload());
  }
  return 0;
}

Clock::duration move_flows(const Flows& flows, Team& team, Workspace& /*workspace*/,
                           Recorder& /*recorder*/, std::int64_t /*moved*/) {
  for (const auto* way : {&flows.sends, &flows.receives}) {
    for (const Flow& flow : *way)
      dynamic_cast<scale::Meter&>(team.communicator()).note_peer(flow.peer);
  }
  return {};
}

}  // namespace shardkeep
