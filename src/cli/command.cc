#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/errors.h"

namespace shardkeep::cli {

int run_command(CLI::App& app, int argc, char** argv, const std::function<int()>& work) {
  const std::string name = app.get_name();
  app.set_version_flag("--version", name + " " SHARDKEEP_VERSION);
  try {
    app.parse(argc, argv);
    return work();
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "{0}: {1}\nTry '{0} --help'.\n", name, error.what());
    return kWrongCall;
  } catch (...) {
    fmt::print(stderr, "{}: {}\n", name, current_error().what());
    return kFailedOrDifferent;
  }
}

void print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) fmt::print(stderr, "note: {}\n", note);
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail(ErrorCode::kStorage, "cannot write the output: {}",
         std::generic_category().message(errno));
  }
}

}  // namespace shardkeep::cli
