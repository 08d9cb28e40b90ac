#include "formats/dcp/metadata.h"
#include "formats/dcp/writer.h"
#include "formats/pytorch/pickler.h"
#include "fuzz/targets.h"
#include "storage/files.h"
#include "storage/posix/storage.h"

namespace shardkeep::test {
namespace {

using Input = const std::string&;

std::string text(const Bytes& bytes) { return std::string(text_of(bytes)); }

std::string stock(const char* name) {
  return text(read_file(*posix_storage(), Path(SHARDKEEP_TEST_DATA) / name, 1 << 20));
}

Value tensor() {
  const Bytes bytes(24);
  return tagged_array("tensor", {DType::kF32, {2, 3}, bytes});
}

Value of_every_class() {
  const Bytes four(4);
  const Value::Tuple none;
  const auto object = [&](const char* name, const Value& state) {
    return tagged("object", {tagged("global", {"m", name}), none, true, state, none, none});
  };
  const Value::Map empty;
  const Value module =
      object("Net", Value::Map{{"_parameters", Value::Map{{"w", tensor()}}}, {"_modules", empty}});
  return Value::Map{
      {"module", module},
      {7, Value::List{tensor(), 0.5, Value::BigInteger{true, Bytes(9, std::byte{1})}}},
      {"args", object("Args", Value::Map{{"a", tagged("set", {1})},
                                         {"b", tagged("path", {"p"})},
                                         {"c", tagged("deque", {2, four})},
                                         {"d", tensor()}})},
      {"numpy", tagged("OrderedDict",
                       {Value::Map{{"a", tagged_array("ndarray", {DType::kI16, {2}, four})},
                                   {"b", tagged_array("scalar", {DType::kF32, {}, four})}}})}};
}

std::string pickle_of(const Value& value) {
  pytorch::Pickler pickler;
  pickler.value(value);
  return text(pickler.finish());
}

/// It has the three storages that of_every_class needs.
Image zip_around(Input pickle) {
  pytorch::ZipFramer framer;
  std::string file = text(framer.member("a/data.pkl", bytes_of(pickle)));
  for (const char* name : {"a/data/0", "a/data/1", "a/data/2"})
    file += text(framer.member(name, Bytes(24)));
  return {{kFuzzPath, file + text(framer.finish())}};
}

std::string legacy() {
  const Bytes magic = {std::byte{0x6c}, std::byte{0xfc}, std::byte{0x9c}, std::byte{0x46},
                       std::byte{0xf9}, std::byte{0x20}, std::byte{0x6a}, std::byte{0xa8},
                       std::byte{0x50}, std::byte{0x19}};
  return "\x80\x02\x8a\x0a" + text(magic) + "." + pickle_of(1001) +
         pickle_of(Value::Map{{"little_endian", true}}) + pickle_of(Value::Map{{"w", tensor()}}) +
         pickle_of(Value::List{"0"}) + '\6' + std::string(7 + 24, '\0');
}

/// A folder whose tensor and value are both the one item.
Image dcp_around(Input item, Compression compression) {
  dcp::Metadata metadata = {{"w", {"w", true, DType::kF32, {2, 3}}}, {"v", {"v"}}};
  for (auto& [name, record] : metadata)
    record.items = {{Box::whole(record.shape), "0.distcp", 0, std::ssize(item), compression}};
  const Path folder = kFuzzPath;
  return {{folder, {}},
          {folder / dcp::kMetadataName, text(dcp::encode_metadata(metadata))},
          {folder / "0.distcp", item}};
}

/// Stock files have real CRCs, which this program takes for wrong ones.
std::string without_crcs(std::string zip) {
  for (std::size_t at = 0; (at = zip.find("PK\x01\x02", at + 1)) != std::string::npos;)
    zip.replace(at + 16, 4, 4, '\0');
  return zip;
}

FuzzTarget dcp_metadata() {
  const Path folder = kFuzzPath;
  Image sound = {{folder, {}}};
  for (const char* name : {"__0_0.distcp", "__0_1.distcp", "__1_0.distcp", "__1_1.distcp"}) {
    sound[folder / name] = without_crcs(stock((Path("dcp-torch213-2rank-threads") / name).c_str()));
  }
  return {"dcp-metadata", {stock("dcp-torch213-2rank-threads/.metadata")}, [=](Input input) {
            Image image = sound;
            image[folder / dcp::kMetadataName] = input;
            return image;
          }};
}

}  // namespace

std::vector<FuzzTarget> pytorch_targets() {
  return {{"pickle", {pickle_of(of_every_class())}, zip_around},
          {"torch-save",
           {legacy(), without_crcs(stock("torchsave-torch213-tied/pytorch_model.bin")),
            without_crcs(stock("torchsave-torch28-nested/checkpoint.pt"))},
           [](Input input) { return Image{{kFuzzPath, input}}; }},
          {"dcp-item",
           {text(dcp::encode_item(tensor()).archive)},
           [](Input input) { return dcp_around(input, Compression::kNone); }},
          dcp_metadata()};
}

}  // namespace shardkeep::test
