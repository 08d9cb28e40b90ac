#include <CLI/CLI.hpp>
#include <csignal>

#include "cli/command.h"
#include "cli/sizes.h"
#include "convert/convert.h"
#include "storage/posix_storage.h"

namespace shardkeep::cli {
namespace {

using Target = ConvertOptions::Target;

constexpr int kMostRanks = 1 << 20;

constexpr const char* kFooter =
    R"(The exit status is 0 when done, 1 for a failure and 2 for a wrong call.
After a failure or Ctrl-C, DST is as it was. SRC is never changed.

Examples:
  ckpt-convert gpt2 gpt2-4 --ranks 4 --shard '*.c_fc.weight=1' --shard 'wte.*=0'
  ckpt-convert run/step-1000 model.safetensors
  ckpt-convert run/step-1000 exported --to safetensors --max-file-size 2GB)";

/// As typed. What was not given is absent.
struct Arguments {
  std::string source;
  std::string destination;
  std::string to;
  std::optional<int> ranks;
  std::vector<std::string> rules;
  std::optional<std::string> memory;
  std::optional<std::string> max_file_size;
  bool overwrite = false;
};

void declare(CLI::App& app, Arguments& arguments) {
  app.add_option("SRC", arguments.source, "The checkpoint to read; its format is detected")
      ->required();
  app.add_option("DST", arguments.destination, "Where to write")->required();
  app.add_option("--to", arguments.to,
                 "safetensors writes a Hugging Face folder. By default a DST that ends in "
                 ".safetensors is one such file, and any other a Shardkeep checkpoint")
      ->check(CLI::IsMember({"shardkeep", "safetensors"}));
  app.add_option("--ranks", arguments.ranks, "Write a data file for each of N ranks (default 1)")
      ->type_name("N");
  app.add_option("--shard", arguments.rules,
                 "Cut the tensors that match among the ranks. May be repeated: the first match "
                 "wins, and a tensor that none matches stays whole")
      ->type_name("GLOB=AXIS")
      ->allow_extra_args(false);
  app.add_option("--memory", arguments.memory,
                 "The most to use, beyond a fixed 32MiB (default 256MiB)")
      ->type_name("SIZE");
  app.add_option("--max-file-size", arguments.max_file_size,
                 "Of the tensors in each file of a Hugging Face folder (default 5GB)")
      ->type_name("SIZE");
  app.add_flag("--overwrite", arguments.overwrite, "Replace the checkpoint at DST, atomically");
  app.footer(kFooter);
}

Target target_of(const Arguments& arguments) {
  const bool names_file = arguments.destination.ends_with(".safetensors");
  if (arguments.to == "shardkeep" || (arguments.to.empty() && !names_file))
    return Target::kShardkeep;
  return names_file ? Target::kSafetensorsFile : Target::kSafetensorsFolder;
}

/// Throws an Error if the call is wrong whatever the files hold.
ConvertOptions interpret(const Arguments& arguments) {
  const auto require = [](bool holds, const char* message) {
    if (!holds) throw Error(ErrorCode::kInvalidArgument, message);
  };
  ConvertOptions options = {.target = target_of(arguments),
                            .ranks = arguments.ranks.value_or(1),
                            .overwrite = arguments.overwrite};
  for (const std::string& rule : arguments.rules) options.rules.push_back(parse_shard_rule(rule));
  if (arguments.memory) options.memory = parse_size(*arguments.memory);
  if (arguments.max_file_size) options.max_file_bytes = parse_size(*arguments.max_file_size);

  require(!arguments.source.empty() && !arguments.destination.empty(), "a path is empty");
  require(options.ranks >= 1 && options.ranks <= kMostRanks, "--ranks must be from 1 to 1048576");
  require(options.memory >= kLeastConvertMemory, "--memory must be at least 8MiB");
  require(options.target == Target::kShardkeep || (!arguments.ranks && arguments.rules.empty()),
          "--ranks and --shard are for a Shardkeep checkpoint; safetensors holds whole tensors");
  require(arguments.ranks || arguments.rules.empty(), "--shard needs --ranks");
  require(options.target == Target::kSafetensorsFolder || !arguments.max_file_size,
          "--max-file-size is for a Hugging Face folder: give --to safetensors and a folder");
  return options;
}

Monitor monitor;

/// The first signal lets the conversion clean up. A second one ends the process at once.
void cancel_on(int signal) {
  struct sigaction action = {};
  if (::sigaction(signal, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = [](int /*signal*/) { monitor.cancel(); };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  ::sigaction(signal, &action, nullptr);
}

int run(int argc, char** argv) {
  CLI::App app("Reshards, imports and exports checkpoints, in bounded memory.", "ckpt-convert");
  Arguments arguments;
  declare(app, arguments);
  return run_command(app, argc, argv, [&] {
    ConvertOptions options;
    if (const auto error = error_from([&] { options = interpret(arguments); })) {
      throw CLI::ValidationError(error->what());
    }
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) cancel_on(signal);
    std::ignore = std::signal(SIGXFSZ, SIG_IGN);  // The write then fails, like any other.
    const Clock::time_point start = Clock::now();
    const Conversion done =
        convert(*posix_storage(), arguments.source, arguments.destination, options, monitor);
    for (const std::string& note : done.notes) fmt::print(stderr, "note: {}\n", note);
    fmt::print(stderr, "wrote {} to {}: {} in {}, {:.1f} s\n", count_of(done.tensors, "tensor"),
               quote(arguments.destination), format_size(done.bytes), count_of(done.files, "file"),
               seconds(Clock::now() - start));
    return kDone;
  });
}

}  // namespace
}  // namespace shardkeep::cli

int main(int argc, char** argv) { return shardkeep::cli::run(argc, argv); }
