#include <CLI/CLI.hpp>

#include "base/errors.h"
#include "cli/command.h"
#include "cli/list.h"
#include "convert/diff.h"
#include "convert/latest.h"
#include "convert/sizes.h"
#include "convert/verify.h"
#include "storage/by_scheme.h"
#include "storage/paths.h"

namespace shardkeep::cli {
namespace {

constexpr const char* kFooter =
    R"(A path is a Shardkeep checkpoint, a folder of PyTorch DCP, Megatron, DeepSpeed, verl
or Hugging Face, a safetensors or torch.save file, or the folder of a run.
The exit status is 0 if all is well, 1 for damage, a difference or a failure,
and 2 for a wrong call.

Examples:
  ckpt-inspect list run/step-1000
  ckpt-inspect verify run/step-1000
  ckpt-inspect diff run/step-1000 exported/model.safetensors)";

/// Has room for the footers of over a million pieces. It is taken only as needed.
constexpr std::int64_t kCacheBytes = 32 << 20;

Checkpoint open_latest(Storage& storage, const Path& path) {
  std::vector<std::string> notes;
  const Path latest = find_latest(storage, resolve_path(path), notes);
  print_notes(notes);
  Checkpoint checkpoint = open_checkpoint(storage, latest, kCacheBytes);
  print_notes(checkpoint.notes);
  return checkpoint;
}

int run_verify(const Checkpoint& checkpoint) {
  const Verdict verdict = verify(checkpoint);
  for (const std::string& fault : verdict.faults) print(fault + "\n");
  const std::string keys = count_of(std::ssize(checkpoint.entries), "key");
  if (!verdict.faults.empty()) {
    print(fmt::format("damaged: {} of {} cannot be loaded\n", verdict.damaged.size(), keys));
    return kFailedOrDifferent;
  }
  print(fmt::format("ok: {}, {}; {}\n", keys, format_size(verdict.bytes),
                    checkpoint.has_checksums && !checkpoint.reader->has_met_unchecked()
                        ? "every checksum holds"
                        : "well formed and readable, but it has no checksums"));
  return kDone;
}

int run_diff(const Checkpoint& first, const Checkpoint& second) {
  const std::vector<std::string> lines = diff(first, second);
  for (const std::string& line : lines) print(line + "\n");
  print(lines.empty() ? "identical\n" : "different: " + count_of(std::ssize(lines), "key") + "\n");
  return lines.empty() ? kDone : kFailedOrDifferent;
}

int run(int argc, char** argv) {
  CLI::App app("Looks into checkpoints.", "ckpt-inspect");
  app.require_subcommand(0, 1);
  std::string path;
  std::string other_path;
  bool as_json = false;
  auto* listing = app.add_subcommand("list", "Show the keys, without reading tensor data");
  listing->add_option("PATH", path, "The checkpoint")->required();
  listing->add_flag("--json", as_json, "Print JSON, with every piece");
  auto* verifying = app.add_subcommand("verify", "Read every byte, and name what is damaged");
  verifying->add_option("PATH", path, "The checkpoint")->required();
  auto* diffing = app.add_subcommand("diff", "Compare bit for bit, across layouts and formats");
  diffing->add_option("A", path, "The first checkpoint")->required();
  diffing->add_option("B", other_path, "The second checkpoint")->required();
  app.footer(kFooter);

  return run_command(app, argc, argv, [&] {
    if (app.get_subcommands().empty()) throw CLI::RequiredError("One of list, verify and diff");
    const auto storage = storage_by_scheme();
    const Checkpoint checkpoint = open_latest(*storage, path);
    if (verifying->parsed()) return run_verify(checkpoint);
    if (diffing->parsed()) return run_diff(checkpoint, open_latest(*storage, other_path));
    print(as_json ? list_as_json(checkpoint) : list_as_table(checkpoint));
    return kDone;
  });
}

}  // namespace
}  // namespace shardkeep::cli

int main(int argc, char** argv) { return shardkeep::cli::run(argc, argv); }
