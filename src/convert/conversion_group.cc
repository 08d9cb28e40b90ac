#include "convert/conversion_group.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace shardkeep {

ConversionGroup::ConversionGroup(std::shared_ptr<Communicator> communicator,
                                 const std::string& action, Duration timeout, Monitor& monitor)
    : group_(std::move(communicator), timeout),
      timeout_(timeout),
      monitor_(monitor),
      id_(group_.open({action, ""}).id) {}

void ConversionGroup::step(const char* doing, const Task::Work& work) {
  if (size() == 1) return work ? work(monitor_) : void();
  std::int64_t counted = 0;
  const auto relay = [&](std::int64_t bytes) {
    if (error_from([&] { monitor_.advance(bytes - std::exchange(counted, bytes)); }))
      group_.interrupt(true);
  };
  const auto error = error_from([&] {
    group_.attempt([&] { monitor_.check(); });
    group_.run(doing, work, relay);
  });
  // The work refers to our caller's variables, so it cannot be left behind.
  while (group_.has_straggler(timeout_)) {
  }
  if (error) throw Error(*error);
}

void ConversionGroup::on_coordinator(const char* doing, const Task::Work& work) {
  step(doing, rank() == 0 ? work : nullptr);
}

void ConversionGroup::agree_on(const Digest& plan) {
  const Digest first = group_.broadcast(plan, 0);
  group_.attempt([&] {
    if (plan == first) return;
    fail(ErrorCode::kInvalidArgument, "it has other options or sees another source than rank 0");
  });
}

// Largest first, each to the process that has least.
std::vector<std::size_t> ConversionGroup::share_of(const std::vector<OutputFile>& files) const {
  std::vector<std::size_t> order(files.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t file) { return files[file].bytes; });
  std::set<std::pair<std::int64_t, int>> loads;
  for (int process = 0; process < size(); ++process) loads.emplace(0, process);
  std::vector<std::size_t> own;
  for (const std::size_t file : order) {
    const auto [load, process] = loads.extract(loads.begin()).value();
    loads.emplace(load + files[file].bytes + 1, process);
    if (process == rank()) own.push_back(file);
  }
  std::ranges::sort(own);
  return own;
}

std::vector<Written> ConversionGroup::gather(const std::vector<Written>& own) {
  wire::Outbox outbox;
  for (const Written& written : own) outbox.send(0, written);
  std::vector<Written> all = wire::decode_all<Written>(group_.exchange(outbox.take()));
  std::ranges::sort(all, {}, &Written::file);
  return all;
}

}  // namespace shardkeep
