#include "cli/convert_arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "convert/megatron/placing.h"
#include "convert/sizes.h"

namespace shardkeep::cli {
namespace {

using Target = ConvertOptions::Target;

constexpr int kMostRanks = 1 << 20;

constexpr const char* kFooter =
    R"(SRC is a Shardkeep checkpoint, a folder of PyTorch DCP, Megatron, DeepSpeed, verl
or Hugging Face, a safetensors or torch.save file, or the folder of a run.
Nothing in it is ever executed, and it is never changed.

--average gives SRC and each OTHER the same weight. They may differ in format,
layout and floating dtype, and the folder of a run means its latest step. To
give a checkpoint twice, or as DST, is an error. The filters apply to all of
them, and then all must have the same tensors, by dotted name and shape. --map,
--rename and --dtype apply to the mean.
  * Floats of 16 bits or more and complex numbers are summed in float64, and the
    mean is rounded once, to the dtype of SRC or to --dtype. That includes an
    optimizer's moments. A NaN or an infinity carries over.
  * Single integers and booleans, such as num_batches_tracked, vectors of
    integers, such as a generator's state, and an optimizer's step are those of
    SRC. So are the configuration and the values, but a value with arrays of
    floats in it must be the same in all.
  * Quantized weights, indices and masks have no mean, and must be the same in
    all. These are floats of 8 bits or fewer, what bitsandbytes has packed,
    arrays of booleans, and integers that have several axes or lie beside scales.
  * Tensors stay tied if they are tied in all. A buffer that differed between
    ranks counts with the first rank's copy.
  * They are read in turn, so only their lists of tensors add to the memory.

The exit status is 0 when done, 1 for a failure and 2 for a wrong call.
After a failure or Ctrl-C, DST is as it was.

Examples:
  ckpt-convert run/step-1000 model.safetensors
  ckpt-convert run exported --to safetensors --config config.json \
      --include 'model.*' --rename '^model\.=' --dtype bf16
  ckpt-convert gpt2 gpt2-4 --ranks 4 --shard '*.c_fc.weight=1' --shard 'wte.*=0'
  ckpt-convert megatron-run exported --to safetensors --map megatron-to-hf
  ckpt-convert run/step-3000 mean --average run/step-1000 run/step-2000
  mpirun -n 8 ckpt-convert run/step-1000 for-pytorch --to dcp)";

Target target_of(const ConvertArguments& arguments) {
  const bool names_file = arguments.destination.ends_with(".safetensors");
  if (arguments.to == "dcp") return Target::kDcp;
  if (arguments.to == "shardkeep" || (arguments.to.empty() && !names_file))
    return Target::kShardkeep;
  return names_file ? Target::kSafetensorsFile : Target::kSafetensorsFolder;
}

void check(const ConvertArguments& arguments, const ConvertOptions& options) {
  const auto require = [](bool holds, const char* message) {
    if (!holds) throw CLI::ValidationError(message);
  };
  const int ranks = options.ranks.value_or(1);
  const bool is_file = options.target == Target::kSafetensorsFile;
  const Path suffix = Path(arguments.destination).extension();
  require(!arguments.source.empty() && !arguments.destination.empty() && arguments.config != "",
          "a path is empty");
  require(std::ranges::count(arguments.average, "") == 0, "a path is empty");
  require(ranks >= 1 && ranks <= kMostRanks, "--ranks must be from 1 to 1048576");
  require(options.memory >= kLeastConvertMemory, "--memory must be at least 8MiB");
  require(!is_file || !options.ranks,
          "--ranks needs a folder; one safetensors file holds whole tensors");
  require(!options.parallelism || !arguments.ranks,
          "--tp, --pp and --ep set the number of ranks; leave out --ranks");
  require(!options.parallelism || options.target == Target::kShardkeep ||
              options.target == Target::kDcp,
          "--tp, --pp and --ep are for a Shardkeep or DCP checkpoint");
  require(!is_file || !arguments.config || arguments.map, "--config needs a folder to put it in");
  require(!arguments.dequantize || arguments.map, "--dequantize needs --map");
  require(!options.compress || options.target == Target::kShardkeep,
          "--compress is for a Shardkeep checkpoint");
  require(options.ranks || options.rules.empty(), "--shard needs --ranks");
  require(
      !arguments.max_file_size || (options.target == Target::kSafetensorsFolder && !options.ranks),
      "--max-file-size is for a Hugging Face folder: give --to safetensors and a folder, and no "
      "--ranks");
  require(!arguments.to.empty() || (suffix != ".pt" && suffix != ".pth" && suffix != ".bin" &&
                                    suffix != ".ckpt" && suffix != ".gguf"),
          "DST is named like a format that is not written; end it in .safetensors, or choose a "
          "folder's format with --to");
}

}  // namespace

void ConvertArguments::declare(CLI::App& app) {
  const auto repeated = [&](const char* name, std::vector<std::string>& into, const char* type,
                            const char* help) {
    app.add_option(name, into, help)->type_name(type)->allow_extra_args(false);
  };
  app.add_option("SRC", source, "The checkpoint to read; its format is detected")->required();
  app.add_option("DST", destination, "Where to write")->required();
  app.add_option("--to", to,
                 "safetensors writes a Hugging Face folder. By default a DST that ends in "
                 ".safetensors is one such file, and any other a Shardkeep checkpoint")
      ->check(CLI::IsMember({"shardkeep", "safetensors", "dcp"}));
  app.add_option("--ranks", ranks, "Write a data file for each of N ranks")->type_name("N");
  repeated("--shard", rules, "GLOB=AXIS",
           "Cut the tensors that match among the ranks. The first match wins, and a tensor that "
           "none matches stays whole");
  repeated("--include", include, "GLOB", "Keep only the keys that match one of these");
  repeated("--exclude", exclude, "GLOB", "Leave out the keys that match");
  repeated("--rename", renames, "REGEX=TEXT", "Replace each match in the names; \\1 is a group");
  app.add_option("--dtype", dtype, "Cast floating tensors to bf16, f16, f32 or f64")
      ->type_name("TYPE");
  app.add_option("--average", average, "Write the mean of SRC and these checkpoints; see below")
      ->type_name("OTHER");
  app.add_option("--map", map,
                 "Rename, fuse and stack a model's weights: hf-to-megatron, megatron-to-hf, or a "
                 "map file that describes its family")
      ->type_name("MAP");
  app.add_flag("--dequantize", dequantize,
               "On the way to Megatron, apply the scales of block-scaled FP8 or MXFP4 weights");
  for (const auto& [name, size, kind] :
       {std::tuple("--tp", &tp, "tensor"), std::tuple("--pp", &pp, "pipeline"),
        std::tuple("--ep", &ep, "expert")}) {
    app.add_option(name, *size, fmt::format("Cut Megatron's tensors for {} parallelism", kind))
        ->type_name("N")
        ->check(CLI::Range(1, 1024).description(""));
  }
  app.add_option("--config", config,
                 "Put this beside the weights, as config.json or PEFT's adapter_config.json; --map "
                 "reads it")
      ->type_name("FILE");
  app.add_option("--memory", memory, "The most to use, beyond a fixed 32MiB (default 256MiB)")
      ->type_name("SIZE");
  app.add_option("--max-file-size", max_file_size,
                 "Of the tensors in each file of a Hugging Face folder (default 5GB)")
      ->type_name("SIZE");
  app.add_flag("--compress", compress,
               "Compress the tensors of a Shardkeep checkpoint, without loss");
  app.add_flag("--overwrite", overwrite, "Replace the checkpoint or model at DST");
  app.add_flag("--dry-run", dry_run, "Check, and show the keys and files, but write nothing");
  app.add_flag("--no-mpi", no_mpi, "Work alone, even inside a job that mpirun started");
  app.footer(kFooter);
}

ConvertOptions ConvertArguments::interpret() const {
  ConvertOptions options = {.target = target_of(*this),
                            .ranks = ranks,
                            .edits = {include, exclude},
                            .config = config.value_or(""),
                            .compress = compress,
                            .overwrite = overwrite,
                            .dry_run = dry_run,
                            .average = {average.begin(), average.end()}};
  if (map) {
    options.map = map == "megatron-to-hf"   ? ConvertOptions::Map::kMegatronToHub
                  : map == "hf-to-megatron" ? ConvertOptions::Map::kHubToMegatron
                                            : ConvertOptions::Map::kByFile;
    options.map_file = *map;
    options.dequantize = dequantize;
  }
  if (tp || pp || ep) {
    options.parallelism = {tp.value_or(1), pp.value_or(1), ep.value_or(1)};
    options.ranks = megatron::count_ranks(*options.parallelism);
  }
  const auto error = error_from([&] {
    for (const std::string& rule : rules) options.rules.push_back(parse_shard_rule(rule));
    for (const std::string& rename : renames) options.edits.renames.push_back(parse_rename(rename));
    if (dtype) options.edits.dtype = parse_float_dtype(*dtype);
    if (memory) options.memory = parse_size(*memory);
    if (max_file_size) options.max_file_bytes = parse_size(*max_file_size);
  });
  if (error) throw CLI::ValidationError(error->what());
  check(*this, options);
  return options;
}

}  // namespace shardkeep::cli
