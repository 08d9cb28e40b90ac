#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "cli/command.h"
#include "cli/convert_arguments.h"
#include "cli/launch.h"
#include "cli/progress.h"
#include "convert/latest.h"
#include "convert/sizes.h"
#include "storage/by_scheme.h"
#include "storage/paths.h"

namespace shardkeep::cli {
namespace {

Monitor monitor;
std::atomic<bool> may_write = false;

/// Before the first write there is nothing to clean up, so the process ends whatever it is doing.
/// It cancels first, and `allow_writes` checks last, so that one of the two sees the other.
void interrupt(int /*signal*/) {
  monitor.cancel();
  if (may_write) return;
  constexpr std::string_view kMessage = "ckpt-convert: interrupted\n";
  std::ignore = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  ::_exit(kFailedOrDifferent);
}

void allow_writes() {
  may_write = true;
  monitor.check();
}

/// The first signal lets the conversion clean up. A second one ends the process at once.
void cancel_on(int signal) {
  struct sigaction action = {};
  if (::sigaction(signal, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = interrupt;
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  ::sigaction(signal, &action, nullptr);
}

/// Each checkpoint of an average keeps some files open, and the usual soft limit is only 1024.
void raise_limit_on_files() {
  rlimit limit = {};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

std::string describe_plan(const ConvertPlan& plan) {
  std::string text;
  for (const Entry* entry : sorted_by_name(plan.entries)) {
    const auto [key, dtype] = plan.edited.origin_of(*entry);
    text += fmt::format("{}: {}", printable(entry->key.to_string()),
                        describe(entry->kind, entry->dtype, entry->shape));
    if (dtype != entry->dtype) text += fmt::format(", cast from {}", to_string(dtype));
    if (key != entry->key) text += ", renamed from " + printable(key.to_string());
    text += '\n';
  }
  const auto add_files = [&](const char* verb, const std::vector<OutputFile>& files) {
    for (const OutputFile& file : files) {
      text += fmt::format("{} {} ({})\n", verb, printable(file.name), format_size(file.bytes));
    }
  };
  add_files(plan.shares_files ? "share" : "write", plan.files);
  add_files("copy", plan.companions);
  return text;
}

/// Only the first process of a job speaks.
int run_conversion(const ConvertArguments& arguments, ConvertOptions options) {
  const bool speaks = options.communicator->rank() == 0;
  const Clock::time_point start = Clock::now();
  const auto storage = storage_by_scheme();
  std::optional<ProgressBar> bar;
  options.on_plan = [&](const ConvertPlan& plan) {
    if (!options.dry_run) allow_writes();
    if (!speaks) return;
    if (options.dry_run) return print(describe_plan(plan));
    bar.emplace(monitor, plan.own_bytes);
  };
  options.find_source = [&](const Path& given) {
    std::vector<std::string> notes;
    Path source = find_latest(*storage, given, notes);
    if (speaks) print_notes(notes);
    return source;
  };
  Conversion done;
  const auto error = error_from([&] {
    options.config = resolve_path(options.config);
    for (Path& other : options.average) other = resolve_path(other);
    done = convert(*storage, resolve_path(arguments.source), resolve_path(arguments.destination),
                   options, monitor);
  });
  bar.reset();
  if (error && (speaks || error->code() == ErrorCode::kCommunication)) throw Error(*error);
  if (!speaks) return error ? kFailedOrDifferent : kDone;
  print_notes(done.notes);
  fmt::print(stderr, "{} {} to {}: {} in {}{}\n", options.dry_run ? "would write" : "wrote",
             count_of(done.tensors, "tensor"), quote(arguments.destination),
             format_size(done.bytes), count_of(done.files, "file"),
             options.dry_run ? "" : fmt::format(", {:.1f} s", seconds(Clock::now() - start)));
  return kDone;
}

int run(int argc, char** argv) {
  CLI::App app("Reshards, imports and exports checkpoints, in bounded memory.", "ckpt-convert");
  ConvertArguments arguments;
  arguments.declare(app);
  // It outlives the report of an error, since mpirun ends a job once one process has failed.
  std::optional<Launch> launch;
  return run_command(app, argc, argv, [&] {
    ConvertOptions options = arguments.interpret();
    options.communicator = launch.emplace(arguments.no_mpi).communicator();
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) cancel_on(signal);
    std::ignore = std::signal(SIGXFSZ, SIG_IGN);  // The write then fails, like any other.
    if (!options.average.empty()) raise_limit_on_files();
    return run_conversion(arguments, std::move(options));
  });
}

}  // namespace
}  // namespace shardkeep::cli

int main(int argc, char** argv) { return shardkeep::cli::run(argc, argv); }
