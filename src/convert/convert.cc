#include "convert/convert.h"

#include <algorithm>

#include "convert/average.h"
#include "convert/conversion_group.h"
#include "convert/dcp_optimizers.h"
#include "convert/fit_config.h"
#include "convert/input.h"
#include "convert/megatron/mapping.h"
#include "convert/megatron/names.h"
#include "convert/target.h"
#include "convert/verify.h"
#include "convert/write_files.h"
#include "engine/coordinator.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep {
namespace {

using Kind = ConvertOptions::Target;

/// What the lists of a checkpoint's tensors and pieces take, with `new_pieces` for each tensor.
std::int64_t listing_bytes(const Checkpoint& checkpoint, std::int64_t new_pieces) {
  constexpr std::int64_t kPerKey = 2300;
  constexpr std::int64_t kPerPiece = 250;
  std::int64_t bytes = checkpoint.index_memory;
  for (const auto& [key, entry] : checkpoint.entries) {
    bytes += kPerKey + kPerPiece * (std::ssize(entry.runs) + new_pieces);
  }
  return bytes;
}

std::int64_t bytes_in(const std::vector<OutputFile>& files) {
  std::int64_t bytes = 0;
  for (const OutputFile& file : files) bytes += file.bytes;
  return bytes;
}

/// One process's part in a conversion.
class Converter final : private Transaction {
 public:
  Converter(Storage& storage, const Path& source, const Path& destination,
            const ConvertOptions& options, Monitor& monitor)
      : storage_(storage),
        source_(source),
        destination_(destination),
        options_(options),
        group_(options.communicator,
               options.action.empty()
                   ? fmt::format("convert {} to {}", quote(source), quote(destination))
                   : options.action,
               options.timeout, monitor) {}

  Conversion run() {
    group_.step("reading the source's index", [&](Monitor& monitor) { plan(monitor); });
    group_.agree_on(fingerprint());
    group_.on_coordinator("checking the destination", [&](Monitor& /*monitor*/) {
      target_->check();
      if (!options_.dry_run) clear_leftovers();
      if (!target_->shares_files())
        check_room(storage_, destination_, bytes_in(files_) + bytes_in(companions_->files()));
    });
    share_ = group_.share_of(files_);
    group_.step("showing the plan", [&](Monitor& /*monitor*/) { show_plan(); });
    std::int64_t bytes = bytes_in(files_);
    if (!options_.dry_run) {
      Coordinator coordinator(group_.processes(), *this);
      coordinator.prepare();
      if (auto warning = coordinator.commit()) notes_.push_back(*std::move(warning));
      if (options_.compress) {
        bytes = 0;
        for (const Written& file : written_) bytes += file.length;
      }
    }
    const auto kind_of = [](const auto& keyed) { return keyed.second.kind; };
    return {std::ranges::count(checkpoint_.entries, EntryKind::kTensor, kind_of), bytes,
            std::ssize(files_), std::move(notes_)};
  }

 private:
  void plan(Monitor& monitor) {
    Input source = open_input(storage_, source_, destination_, options_);
    source_ = source.path;
    checkpoint_ = std::move(source.checkpoint);
    if (!options_.splices.empty()) apply_splices(checkpoint_, options_.splices);
    notes_ = checkpoint_.notes;
    std::vector<Input> others = open_others(monitor);
    divide_memory(others);
    companions_.emplace(storage_, source_, options_);
    std::optional<DcpOptimizers> optimizers;
    if (options_.target == Kind::kDcp) optimizers.emplace(checkpoint_);
    edit_entries(std::move(others), monitor);
    if (options_.target != Kind::kShardkeep)
      drop_rank_copies(checkpoint_.entries, options_.target == Kind::kDcp);
    if (optimizers) optimizers->apply(checkpoint_.entries, edited_);
    add_all(notes_, edited_.notes);
    if (options_.target == Kind::kDcp && checkpoint_.entries.contains(megatron::kCommonKey))
      companions_->supply_megatrons_mark();
    job_.emplace(ConvertJob{storage_, checkpoint_, edited_, *companions_, destination_, options_,
                            group_.id(), notes_, indexes_,
                            mapping_ ? &mapping_->family() : nullptr});
    target_ = options_.target == Kind::kShardkeep ? shardkeep_target(*job_)
              : options_.target == Kind::kDcp     ? dcp_target(*job_)
                                                  : safetensors_target(*job_);
    files_ = target_->files();
    if (std::ssize(files_) < group_.size()) {
      notes_.push_back(fmt::format("a file has one writer, so only {} of the {} processes had work",
                                   files_.size(), group_.size()));
    }
    if (for_data_ < kLeastConvertMemory) {
      notes_.push_back(
          fmt::format("so many tensors and pieces may take {} MiB more than --memory allows",
                      divide_up(kLeastConvertMemory - for_data_, 1 << 20)));
    }
  }

  /// The checkpoints to average the source with.
  std::vector<Input> open_others(Monitor& monitor) {
    std::vector<Input> others;
    for (const Path& given : options_.average) {
      const Input& other = others.emplace_back(open_input(storage_, given, destination_, options_));
      other_paths_.push_back(other.path.string());
      for (const std::string& note : other.checkpoint.notes) {
        if (std::ranges::count(notes_, note) == 0) notes_.push_back(note);
      }
      monitor.advance();
    }
    return others;
  }

  std::int64_t new_pieces() const {
    return options_.rules.empty() ? 1 : options_.ranks.value_or(1);
  }

  void divide_memory(const std::vector<Input>& others) {
    constexpr std::int64_t kOnTop = 16 << 20;  // Of the budget.
    for_mean_ = others.empty() ? 0 : MeanReader::kLeastMemory;
    std::int64_t taken = for_mean_ + listing_bytes(checkpoint_, new_pieces());
    for (const Input& other : others) taken += listing_bytes(other.checkpoint, 0);
    for_data_ = options_.memory - std::max<std::int64_t>(taken - kOnTop, 0);
    if (others.empty() || for_data_ <= kLeastConvertMemory) return;
    const std::int64_t half_of_spare = (for_data_ - kLeastConvertMemory) / 2;
    for_mean_ += half_of_spare;
    for_data_ -= half_of_spare;
  }

  void edit_entries(std::vector<Input> others, Monitor& monitor) {
    const std::function<void()> map = mapping(monitor);
    const hub::ModelConfig config = hub::read_config(companions_->config());
    if (others.empty()) {
      edited_ = edit(checkpoint_, options_.edits, config, map);
      return;
    }
    Average average(source_, checkpoint_, std::move(others));
    edited_ = edit(checkpoint_, average.filter(options_.edits, checkpoint_), config, [&] {
      average.apply(checkpoint_, for_mean_, notes_);
      if (map) map();
    });
  }

  std::function<void()> mapping(Monitor& monitor) {
    if (options_.map == ConvertOptions::Map::kNone) return {};
    mapping_.emplace(storage_, checkpoint_, *companions_, options_);
    return [this, &monitor] {
      mapping_->apply(notes_, monitor);
      for_data_ -= listing_bytes(checkpoint_, new_pieces());  // The source's list is kept too.
    };
  }

  /// What a conversion to the same destination left when it was killed.
  void clear_leftovers() {
    const bool is_file = options_.target == Kind::kSafetensorsFile;
    const Path folder = is_file ? parent_of(destination_) : destination_;
    const bool is_remote = storage_.profile(folder).is_remote;  // It may have nothing but uploads.
    if (!is_remote && !storage_.status(folder).value_or(FileStatus()).is_folder) return;
    if (!is_file) recover_replacement(storage_, folder);
    remove_drafts(storage_, folder, is_file ? id_start_for(destination_) : "");
  }

  void show_plan() const {
    if (!options_.on_plan) return;
    ConvertPlan plan = {checkpoint_.entries, edited_, files_, companions_->files(),
                        target_->shares_files()};
    for (const std::size_t file : share_) plan.own_bytes += files_[file].bytes;
    options_.on_plan(plan);
  }

  Digest fingerprint() const {
    if (group_.size() == 1) return {};
    Digest digest = wire::digest(source_.string(), other_paths_, options_.dry_run);
    for (const auto& [key, entry] : checkpoint_.entries) digest = wire::digest(digest, entry);
    for (const OutputFile& file : files_) digest = wire::digest(digest, file.name, file.bytes);
    for (const ShardRule& rule : options_.rules)
      digest = wire::digest(digest, rule.glob, rule.axis);
    if (const auto& layout = options_.parallelism)
      digest = wire::digest(digest, layout->tensor, layout->pipeline);
    return digest;
  }

  void prepare() override {
    group_.on_coordinator("making the folder", [&](Monitor& /*monitor*/) { target_->prepare(); });
  }

  void write() override {
    group_.step("writing", [&](Monitor& monitor) { write_share(monitor); });
  }

  void confirm() override {
    written_ = group_.gather(written_);
    group_.on_coordinator("writing the index", [&](Monitor& monitor) {
      for (const Written& file : written_)
        await_file({file.path, file.writer, file.length}, monitor);
      update_config(monitor);
      companion_changes_ = companions_->stage(destination_, group_.id(), monitor);
      target_->stage(written_);
      monitor.advance();
    });
  }

  void publish() override {
    group_.on_coordinator("committing", [&](Monitor& /*monitor*/) {
      try {
        target_->publish(companion_changes_);
      } catch (const Error&) {
        if (target_->may_have_published()) target_->abandon();  // Its drafts are of no more use.
        throw;
      }
    });
  }

  void collect() override {
    group_.on_coordinator("removing old files", [&](Monitor& /*monitor*/) { target_->collect(); });
  }

  bool may_have_published(const Error& /*error*/) override {
    return group_.processes().broadcast(target_->may_have_published(), 0);
  }

  void undo() override {
    if (group_.rank() > 0) return;
    companions_->abandon();
    target_->abandon();
  }

  void write_share(Monitor& monitor) {
    // Files that are shared or copied whole pass through no reader.
    if (target_->shares_files()) require_intact(checkpoint_, group_.rank(), group_.size(), monitor);
    if (share_.empty()) return;
    const bool is_file = options_.target == Kind::kSafetensorsFile;
    const StorageProfile profile = storage_.profile(destination_);
    if (!profile.is_remote) await_file({is_file ? parent_of(destination_) : destination_}, monitor);
    std::int64_t largest = 0;
    for (const std::size_t file : share_) largest = std::max(largest, files_[file].bytes);
    checkpoint_.reader->postpone_checks();
    written_ = write_files(*target_, share_, std::max(for_data_, kLeastConvertMemory),
                           profile.part_bytes(largest), monitor);
    checkpoint_.reader->finish_checks();
    for (Written& file : written_) file.writer = group_.rank();
  }

  /// A training checkpoint has an optimizer's tensors too, so only a cast changes its
  /// configuration.
  void update_config(Monitor& monitor) {
    const bool is_model = options_.target == Kind::kSafetensorsFolder;
    if (is_model) companions_->inherit_config(destination_);
    if (!companions_->has(hub::kConfigName)) return;
    Bytes config = companions_->config();
    if (is_model) config = fit_config(config, checkpoint_, edited_, monitor);
    if (options_.edits.dtype) config = hub::with_dtype(config, *options_.edits.dtype);
    companions_->set_config(std::move(config));
  }

  void await_file(const Awaited& file, Monitor& monitor) const {
    if (group_.size() == 1) return;
    await_visible(storage_, file, options_.storage_lag, [&] { monitor.advance(); });
  }

  Storage& storage_;
  Path source_;
  std::vector<std::string> other_paths_;  ///< Of the checkpoints that it is averaged with.
  const Path& destination_;
  const ConvertOptions& options_;
  ConversionGroup group_;
  Checkpoint checkpoint_;
  Edited edited_;
  std::optional<Companions> companions_;
  std::optional<megatron::Mapping> mapping_;
  std::vector<std::string> notes_;
  RunIndexes indexes_;
  std::optional<ConvertJob> job_;
  std::unique_ptr<Target> target_;
  std::vector<OutputFile> files_;
  std::vector<std::size_t> share_;  ///< Of the files, for this process to write.
  std::vector<Written> written_;    ///< By this process and, once confirmed, by all.
  FileChanges companion_changes_;
  std::int64_t for_data_ = 0;  ///< Of the memory,
  std::int64_t for_mean_ = 0;  ///< as is this.
};

}  // namespace

Conversion convert(Storage& storage, const Path& source, const Path& destination,
                   const ConvertOptions& options, Monitor& monitor) {
  return Converter(storage, source, destination, options, monitor).run();
}

}  // namespace shardkeep
