#include "python/session.h"

#include "python/gloo_network.h"
#include "python/lent_device.h"
#include "storage/by_scheme.h"

namespace shardkeep::python {
namespace {

constexpr Duration kBetweenSignalChecks(50);

/// Calls `wait` without the GIL until it returns true. Throws what a signal handler raises.
void await(const std::function<bool()>& wait) {
  for (;;) {
    if (const nb::gil_scoped_release release; wait()) return;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

}  // namespace

Session::Session(nb::object gloo, const Options& options)
    : gloo_(std::move(gloo)),
      communicator_(gloo_.is_none() ? single_process() : tree_communicator(network(gloo_))),
      engine_(std::make_unique<Engine>(communicator_, storage_by_scheme(), options)) {
  engine_->workspace().lend(lent_device());
}

Session::~Session() {
  if (engine_->is_orphan()) abandon(std::move(engine_));
  const nb::gil_scoped_release release;
  engine_.reset();
}

Engine& Session::engine() const {
  if (engine_->is_orphan()) {
    fail(ErrorCode::kInvalidArgument, "this Checkpointer belongs to the parent process");
  }
  return *engine_;
}

bool Session::all(bool flag) {
  std::uint64_t number = flag ? 1 : 0;
  call([&](Engine& used) {
    communicator_->duplicate()->minimum({&number, 1}, used.workspace().timeout());
  });
  end_call();
  return number == 1;
}

Conversion Session::convert(const Path& source, const Path& destination, ConvertOptions options) {
  Monitor& monitor = conversion_.emplace();
  options.communicator = communicator_;
  return call([&](Engine& used) {
    used.agree(options.action, std::nullopt);
    options.timeout = used.workspace().timeout();
    try {
      return shardkeep::convert(*storage_by_scheme(), source, destination, options, monitor);
    } catch (const Error& error) {
      // The Engine must know that it is out of step.
      if (error.code() == ErrorCode::kCommunication) used.communicate([](ProcessGroup&) { throw; });
      throw;
    }
  });
}

void Session::set_hurried(bool hurried) {
  if (hurried && conversion_) conversion_->cancel();
  engine_->interrupt(hurried);
  if (!gloo_.is_none()) gloo_.attr("set_hurried")(hurried);
}

void Session::end_call() {
  set_hurried(false);
  if (raised_) std::rethrow_exception(std::exchange(raised_, nullptr));
}

void Session::run(const std::function<void()>& work) {
  const std::future<void> running = std::async(std::launch::async, work);
  try {
    await([&] { return running.wait_for(kBetweenSignalChecks) == std::future_status::ready; });
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  } catch (const nb::python_error&) {
    raised_ = std::current_exception();
    hurry();
    const nb::gil_scoped_release release;
    running.wait();
  }
}

PendingSave::PendingSave(nb::object session, nb::object state, Saving saving)
    : session_(std::move(session)), state_(std::move(state)), saving_(std::move(saving)) {}

PendingSave::~PendingSave() {
  const nb::gil_scoped_release release;
  saving_ = {};
}

bool PendingSave::done() {
  if (const nb::gil_scoped_release release; !saving_.done()) return false;
  state_.reset();
  return true;
}

void PendingSave::wait_staged() {
  auto& session = nb::cast<Session&>(session_);
  session.call([&](Engine&) { saving_.wait_staged(); });
  session.end_call();
}

void PendingSave::finish() {
  const Clock::time_point start = Clock::now();
  const Backoff backoff(Duration(0), std::chrono::milliseconds(5));
  await([&] {
    for (const auto until = Clock::now() + kBetweenSignalChecks; Clock::now() < until;) {
      if (saving_.done()) return true;
      backoff.pause();
    }
    return false;
  });
  waited_ += Clock::now() - start;
  state_.reset();
}

Report PendingSave::wait() {
  finish();
  Report report = saving_.wait();
  report.blocked += waited_;
  return report;
}

}  // namespace shardkeep::python
