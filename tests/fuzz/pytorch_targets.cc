#include "base/errors.h"
#include "formats/dcp/metadata.h"
#include "formats/dcp/writer.h"
#include "formats/pytorch/pickler.h"
#include "formats/pytorch/zip.h"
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

constexpr const char* kInProtocol1 =
    "(I01\nL-9223372036854775809L\nccopy_reg\n_reconstructor\n(cm\nA\nc__builtin__\ndict\n}tRt.";

std::string pickle_of(const Value& value) {
  pytorch::Pickler pickler;
  pickler.value(value);
  return text(pickler.finish());
}

/// The storages of an archive, by their names in it.
using Storages = std::map<std::string, Bytes>;

std::string archive_of(Input pickle, const Storages& storages) {
  pytorch::ZipFramer framer;
  std::string file = text(framer.member("a/data.pkl", bytes_of(pickle)));
  for (const auto& [name, bytes] : storages) file += text(framer.member(name, bytes));
  return file + text(framer.finish());
}

/// For a pickle with `count` of what `tensor` returns.
Storages storages_for(int count) {
  Storages storages;
  for (int i = 0; i < count; ++i) storages[fmt::format("a/data/{}", i)] = Bytes(24);
  return storages;
}

Image zip_around(Input pickle) { return {{kFuzzPath, archive_of(pickle, storages_for(3))}}; }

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

/// The first byte of the input chooses one file of one of `folders`, which are sound. The rest is
/// that file or, if torch.save wrote it, its pickle.
FuzzTarget one_file_of(std::string name, const std::vector<Image>& folders) {
  struct Choice {
    Image folder;
    Path file;
    std::optional<Storages> storages;
  };
  std::vector<Choice> choices;
  std::vector<std::string> seeds;
  for (const Image& folder : folders) {
    for (const auto& [path, contents] : folder) {
      if (!contents) continue;
      std::string seed = *contents;
      Choice choice = {folder, path, {}};
      if (seed.starts_with(pytorch::kZipMagic)) {
        const SharedFile archive = file_of({bytes_of(seed).begin(), bytes_of(seed).end()});
        choice.storages.emplace();
        for (const pytorch::ZipMember& member : pytorch::read_zip_directory(*archive)) {
          const Bytes bytes = read_bytes(*open_zip_member(archive, member), 0, member.length);
          if (member.name.ends_with("/data.pkl")) seed = text(bytes);
          if (member.name.find("/data/") != std::string::npos)
            (*choice.storages)[member.name] = bytes;
        }
      }
      seeds.push_back(static_cast<char>(choices.size()) + seed);
      choices.push_back(std::move(choice));
    }
  }
  return {std::move(name), seeds, [=](Input input) {
            const Choice& choice = choices[static_cast<std::uint8_t>(input[0]) % choices.size()];
            const std::string rest = input.substr(input.empty() ? 0 : 1);
            Image image = choice.folder;
            image[choice.file] = choice.storages ? archive_of(rest, *choice.storages) : rest;
            return image;
          }};
}

/// The files directly in a folder of the samples.
Image by_rank(const Path& folder) {
  const Path inner = "by-rank" / folder;
  Image image = {{kFuzzPath, {}}};
  for (const std::string& name : sorted_names(*posix_storage(), SHARDKEEP_TEST_DATA / inner)) {
    if (name != "huggingface" && name != "fsdp_config.json")
      image[Path(kFuzzPath) / name] = without_crcs(stock((inner / name).c_str()));
  }
  return image;
}

/// Stock files are mostly their arguments. These have a few, and a tensor for each way of joining.
Image megatrons_ranks() {
  const Value::Tuple none;
  const Value::Map sizes = {{"tensor_model_parallel_size", 2},
                            {"pipeline_model_parallel_size", 1},
                            {"expert_model_parallel_size", 2},
                            {"expert_tensor_parallel_size", 1},
                            {"num_layers", 1},
                            {"num_experts", 2},
                            {"q_lora_rank", 4},
                            {"moe_layer_freq", 1}};
  Value::Map model = {{"output_layer.weight", tensor()},
                      {"decoder.layers.0.a._extra_state", nullptr}};
  for (const char* name :
       {"input_layernorm.weight", "self_attention.linear_qkv.weight",
        "self_attention.linear_q_down_proj.weight", "mlp.linear_fc1.weight",
        "mlp.experts.local_experts.0.linear_fc1.weight", "mlp.experts.linear_fc2.weight0"}) {
    model.emplace_back(std::string("decoder.layers.0.") + name, tensor());
  }
  const Bytes eight(8);
  model.emplace_back("decoder.layers.0.mlp.linear_fc2.weight",
                     tagged_array("tensor", {DType::kF32, {2, 1}, eight}));
  const Value arguments = tagged(
      "object", {tagged("global", {"argparse", "Namespace"}), none, true, sizes, none, none});
  const std::string file = archive_of(
      pickle_of(Value::Map{
          {"args", arguments}, {"checkpoint_version", 3.0}, {"iteration", 1}, {"model0", model}}),
      storages_for(8));
  Image image = {{kFuzzPath, {}}};
  for (const char* rank : {"mp_rank_00_000", "mp_rank_01_001"}) {
    image[Path(kFuzzPath) / rank] = {};
    image[Path(kFuzzPath) / rank / "model_optim_rng.pt"] = file;
  }
  return image;
}

}  // namespace

std::vector<FuzzTarget> pytorch_targets() {
  return {{"pickle", {pickle_of(of_every_class()), kInProtocol1}, zip_around},
          {"torch-save",
           {legacy(), without_crcs(stock("torchsave-torch213-tied/pytorch_model.bin")),
            without_crcs(stock("torchsave-torch28-nested/checkpoint.pt"))},
           [](Input input) { return Image{{kFuzzPath, input}}; }},
          {"dcp-item",
           {text(dcp::encode_item(tensor()).archive)},
           [](Input input) { return dcp_around(input, Compression::kNone); }},
          dcp_metadata(),
          one_file_of("dcp-safetensors", {by_rank("dcp-hf-sharded-3rank/checkpoint"),
                                          by_rank("dcp-safetensors-items-3rank/checkpoint")}),
          one_file_of("deepspeed", {by_rank("deepspeed-zero2-2rank-fp32/run/global_step3"),
                                    by_rank("deepspeed-zero3-2rank-fp32/run/global_step3")}),
          one_file_of("megatron-torch", {megatrons_ranks()}),
          one_file_of("verl", {by_rank("verl-fsdp2-torch26-2rank/checkpoint"),
                               by_rank("verl-fsdp2-3rank/run/global_step_3/actor"),
                               by_rank("verl-fsdp1-shardedtensor-3rank/run/global_step_3/actor")})};
}

}  // namespace shardkeep::test
