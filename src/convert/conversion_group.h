#pragma once

#include <functional>
#include <vector>

#include "convert/target.h"
#include "engine/process_group.h"

namespace shardkeep {

/// The processes of one conversion. Each step has the same outcome on all of them.
class ConversionGroup {
 public:
  /// Collective. `monitor` hears of this process's progress, and can cancel all.
  ConversionGroup(std::shared_ptr<Communicator> communicator, const std::string& action,
                  Duration timeout, Monitor& monitor);

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  const std::string& id() const { return id_; }
  ProcessGroup& processes() { return group_; }

  /// A failure on one process cancels the work of the others.
  void step(const char* doing, const Task::Work& work);

  /// As `step`, with work for the first process alone.
  void on_coordinator(const char* doing, const Task::Work& work);

  /// Throws unless all have the same `plan`.
  void agree_on(const Digest& plan);

  /// The positions of the `files` that this process writes.
  std::vector<std::size_t> share_of(const std::vector<OutputFile>& files) const;

  /// What all have written, in order, on the first process.
  std::vector<Written> gather(const std::vector<Written>& own);

 private:
  ProcessGroup group_;
  const Duration timeout_;
  Monitor& monitor_;
  std::string id_;
};

}  // namespace shardkeep
