#include "fuzz/targets.h"

#include <stdexcept>

#include "codec/value_codec.h"
#include "convert/convert.h"
#include "formats/native/catalog.h"
#include "formats/native/filenames.h"
#include "formats/native/footer.h"
#include "support/simulation.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

using native::StoredRange;

std::string text(const Bytes& bytes) { return std::string(text_of(bytes)); }
Bytes bytes(std::string_view text) { return {bytes_of(text).begin(), bytes_of(text).end()}; }

Value of_every_kind() {
  return Value::Map{{"list", Value::List{nullptr, true, 7, 0.5, "text", Bytes(3)}},
                    {25, Value::Tuple{{Value::BigInteger{true, Bytes(9, std::byte{1})}}}}};
}

/// Two ranks, with a grid, a tie, a packed dtype, a nested key and both kinds of value.
void save_sample(const std::shared_ptr<SimulatedDisk>& disk) {
  simulate(2, [&](const auto& communicator) {
    const int rank = communicator->rank();
    Memory memory = version(1, rank, 2);
    const State::Shard rows = memory.state.shards()[0];
    memory.state.add("tied", rows.view, rows.placement);
    std::array<std::byte, 4> packed = {};
    memory.state.add(Key("layers").child(3), {packed.data(), DType::kF4, {2, 4}},
                     {{2, 8}, {0, 4L * rank}});
    memory.state.set_per_rank("own", of_every_kind());
    Engine engine(communicator, disk, kSmall);
    engine.save(memory.state, kFuzzPath);
  });
}

/// Takes a checkpoint apart, and puts it together around a new structure, with the lengths right.
class Sample {
 public:
  explicit Sample(SimulatedDisk& disk)
      : image_(disk.image()),
        manifest_(native::read_manifest(disk, kFuzzPath)),
        index_(native::read_bucket(disk, kFuzzPath, manifest_, Owners(1, 0), 0)) {
    const native::DataFile& file = index_.files[0];
    const std::string& contents = *image_.at(data_path());
    data_ = contents.substr(0, file.length - file.footer_length);
    footer_ = native::decode_footer(bytes(contents.substr(data_.size())), std::ssize(data_));
  }

  std::string manifest() const {
    native::Manifest with_step = manifest_;
    with_step.step = 5;
    const std::string sealed = text(native::encode_manifest(with_step));
    return sealed.substr(0, sealed.size() - kSealBytes);
  }
  std::string index() const { return text(native::encode_index(index_.records, index_.files)); }
  std::string footer() const { return text(native::encode_footer(footer_)); }
  const std::string& data() const { return data_; }
  std::string page() const {
    return data_.substr(footer_.pages[0].offset, footer_.pages[0].length);
  }

  /// With "a" divided into two zones, and a file that has a name.
  std::string zoned_index() const {
    native::Index index = index_;
    Record& whole = *std::ranges::find(index.records, Key("a"),
                                       [](const Record& one) { return one.entry.key; });
    const std::vector<Piece> pieces = pieces_of(std::exchange(whole.entry.runs, {}));
    whole.cell = pieces[0].box.extent;
    const Entry bare = whole.entry;
    for (const Piece& piece : pieces) {
      index.records.push_back({bare, piece.box});
      index.records.back().entry.runs = {{piece}};
    }
    index.files[0].name = data_path().filename();
    return text(native::encode_index(index.records, index.files));
  }

  Image with_manifest(const std::string& input) const {
    Image image = image_;
    image[Path(kFuzzPath) / native::kManifestName] = input + std::string(kSealBytes, '\0');
    return image;
  }

  Image with_index(const std::string& input) const {
    Image image = image_;
    native::Manifest manifest = manifest_;
    manifest.index = {{std::ssize(input)}};
    image[Path(kFuzzPath) / native::index_name(manifest.save_id, 0)] = input;
    image[Path(kFuzzPath) / native::kManifestName] = text(native::encode_manifest(manifest));
    return image;
  }

  Image with_footer(const std::string& input, const std::string& more_data = "") const {
    std::vector<native::DataFile> files = index_.files;
    const std::string contents = data_ + more_data + input;
    files[0].length = std::ssize(contents);
    files[0].footer_length = std::ssize(input);
    Image image = with_index(text(native::encode_index(index_.records, files)));
    image[data_path()] = contents;
    return image;
  }

  Image with_page(const std::string& input) const {
    return with_page_and_footer(input, footer_, "");
  }

  /// As the last piece of the first file, which is a value.
  Image with_value(const std::string& input) const {
    std::vector<StoredRange> chunks =
        native::decode_page(bytes(page()), footer_.chunks, std::ssize(data_));
    chunks.back() = {std::ssize(data_), std::ssize(input)};
    native::Footer footer = footer_;
    native::ChunkedPiece& last =
        *std::ranges::max_element(footer.pieces, {}, &native::ChunkedPiece::first_chunk);
    last.extent = last.chunk_shape = {std::ssize(input)};
    return with_page_and_footer(text(native::encode_page(chunks)), footer, input);
  }

  /// As the only chunk of the first file.
  Image with_chunk(const std::string& input) const {
    const std::string stored = input.empty() ? "" : input.substr(1);
    const StoredRange chunk = {std::ssize(data_), std::ssize(stored), 0,
                               static_cast<Codec>(input[0])};
    return with_page_and_footer(text(native::encode_page({&chunk, 1})), footer_, stored);
  }

 private:
  static constexpr std::size_t kSealBytes = 8;

  Path data_path() const { return Path(kFuzzPath) / index_.files[0].name_in(manifest_.save_id); }

  Image with_page_and_footer(const std::string& page, native::Footer footer,
                             const std::string& more_data) const {
    footer.pages = {{std::ssize(data_) + std::ssize(more_data), std::ssize(page)}};
    return with_footer(text(native::encode_footer(footer)), more_data + page);
  }

  Image image_;
  native::Manifest manifest_;
  native::Index index_;
  std::string data_;  ///< Of the first file, up to its footer.
  native::Footer footer_;
};

/// The input is a chunk's codec and then its stored form.
FuzzTarget compressed_chunk() {
  const auto disk = std::make_shared<SimulatedDisk>();
  const Memory memory = Memory::filled({whole({"a", DType::kF64, {256}, 1, kTame})});
  Engine(single_process(), disk, kSmall).save(memory.state, kFuzzPath);
  const Sample sample(*disk);
  FuzzTarget target = {
      "chunk", {}, [=](const std::string& input) { return sample.with_chunk(input); }};
  const auto add_seed = [&](Codec codec, DType dtype, std::size_t zeros = 0) {
    Bytes chunk = bytes(sample.data().substr(0, 2048 - zeros) + std::string(zeros, '\0'));
    Bytes scratch(chunk.size());
    const Encoding encoding = compress_chunk(dtype, chunk, chunk.data(), scratch);
    if (encoding.codec != codec) throw std::logic_error("a seed has lost its codec");
    target.seeds.push_back(static_cast<char>(codec) + text(chunk).substr(0, encoding.length));
  };
  add_seed(Codec::kZstd, DType::kU8);
  add_seed(Codec::kFloat16, DType::kF16);
  add_seed(Codec::kFloat32, DType::kF32, 1800);
  add_seed(Codec::kFloat64, DType::kF64);
  add_seed(Codec::kCascade16, DType::kBF16);
  add_seed(Codec::kCascade32, DType::kF32);
  return target;
}

/// The input is the file `name` of an export of the sample, which is by rank if there is no size.
FuzzTarget exported(const std::string& target, SimulatedDisk& disk, std::int64_t max_file_bytes,
                    const Path& name) {
  const Path folder = "/" + target;
  Monitor monitor;
  convert(disk, kFuzzPath, folder,
          {.target = ConvertOptions::Target::kSafetensorsFolder,
           .ranks = max_file_bytes == 0 ? std::optional(2) : std::nullopt,
           .rules = {{"a", 0}},
           .max_file_bytes = max_file_bytes},
          monitor);
  Image sound = {{kFuzzPath, {}}};
  for (const auto& [path, contents] : disk.image()) {
    if (path.parent_path() == folder) sound[kFuzzPath / path.filename()] = contents;
  }
  return {target, {*sound.at(kFuzzPath / name)}, [=](const std::string& input) {
            Image image = sound;
            image[kFuzzPath / name] = input;
            return image;
          }};
}

}  // namespace

std::vector<FuzzTarget> fuzz_targets() {
  const auto disk = std::make_shared<SimulatedDisk>();
  save_sample(disk);
  const Sample sample(*disk);
  using Input = const std::string&;
  std::vector<FuzzTarget> targets = {
      {"manifest", {sample.manifest()}, [=](Input input) { return sample.with_manifest(input); }},
      {"index",
       {sample.index(), sample.zoned_index()},
       [=](Input input) { return sample.with_index(input); }},
      {"footer", {sample.footer()}, [=](Input input) { return sample.with_footer(input); }},
      {"page", {sample.page()}, [=](Input input) { return sample.with_page(input); }},
      {"value",
       {text(encode_value(of_every_kind()))},
       [=](Input input) { return sample.with_value(input); }},
      compressed_chunk(),
      map_target(),
      exported("safetensors", *disk, 1 << 20, "model.safetensors"),
      exported("weight-map", *disk, 100, "model.safetensors.index.json"),
      exported("rank-file", *disk, 0, "model-rank-1-part-0.safetensors")};
  for (FuzzTarget& target : pytorch_targets()) targets.push_back(std::move(target));
  return targets;
}

}  // namespace shardkeep::test
