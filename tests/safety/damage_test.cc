#include "convert/verify.h"
#include "support/checks.h"
#include "support/sampler.h"
#include "support/simulated_disk.h"
#include "support/simulation.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

const Path kDamaged = "/a";

class Damage : public testing::Test {
 protected:
  Image saved(int number) {
    disk_->reset({});
    simulate(2, [&](const auto& communicator) {
      Engine(communicator, disk_, kSmall)
          .save(version(number, communicator->rank(), 2).state, kDamaged);
    });
    return disk_->image();
  }

  std::vector<Path> files_of(const Image& image) {
    std::vector<Path> files;
    for (const auto& [path, contents] : image) {
      if (contents) files.push_back(path);
    }
    return files;
  }

  /// If there is no error, the key was loaded exactly.
  std::optional<Error> load_alone(const Key& key) {
    Memory memory = blank_version();
    State state;
    if (key == "version") state.set(key, kNothing);
    for (const State::Shard& shard : memory.state.shards()) {
      if (shard.key == key) state.add(key, shard.view, shard.placement);
    }
    auto error = error_from([&] { engine_.load(state, kDamaged); });
    if (error) {
      EXPECT_TRUE(memory.is_blank()) << "a damaged chunk never reaches its destination";
    } else if (key == "version") {
      EXPECT_EQ(state.get<int>(key), 1);
    } else {
      const std::size_t i = key.to_string()[0] - 'a';
      EXPECT_EQ(memory.buffers[i], version(1).buffers[i]);
    }
    return error;
  }

  /// A load is exact or names one of `culprits`. Verifying names one, and lists just the keys that
  /// cannot be loaded. Returns the load's error.
  std::optional<Error> check(const Image& image, const std::vector<Path>& culprits) {
    const auto blames = [&](const std::string& text) {
      return std::ranges::any_of(
          culprits, [&](const Path& file) { return text.find(file) != std::string::npos; });
    };
    disk_->reset(image);
    Memory memory = blank_version();
    auto error = error_from([&] { engine_.load(memory.state, kDamaged); });
    if (error) {
      EXPECT_TRUE(error->code() == ErrorCode::kCorrupt && blames(error->what())) << error->what();
      EXPECT_TRUE(memory.is_blank() || is_error(error, ErrorCode::kCorrupt, {"were modified"}));
    } else {
      EXPECT_EQ(version_in(memory), 1);
    }
    Verdict verdict;
    if (const auto unopened =
            error_from([&] { verdict = verify(open_checkpoint(*disk_, kDamaged)); })) {
      EXPECT_TRUE(error && blames(unopened->what())) << unopened->what();
      return error;
    }
    EXPECT_TRUE(!verdict.faults.empty() && std::ranges::all_of(verdict.faults, blames));
    EXPECT_EQ(verdict.damaged.empty(), !error);
    if (!error) return error;
    for (const Key key : {"a", "b", "c", "version"}) {
      EXPECT_EQ(load_alone(key).has_value(), std::ranges::count(verdict.damaged, key) > 0)
          << quote(key);
    }
    return error;
  }

  const std::shared_ptr<SimulatedDisk> disk_ = std::make_shared<SimulatedDisk>();
  Engine engine_ = {single_process(), disk_, kSmall};
  const Image sound_ = saved(1);
};

TEST_F(Damage, EveryFlippedByteIsFoundAndOnlyPaddingGoesUnread) {
  int flips = 0;
  int harmless = 0;
  Sampler sampler;
  for (const Path& file : files_of(sound_)) {
    Image image = sound_;
    std::string& contents = *image[file];
    for (std::size_t i = sampler.first(); i < contents.size(); i += sampler.step(), ++flips) {
      const char sound = contents[i];
      contents[i] = static_cast<char>(sound ^ (1 << i % 8));
      const bool loads = !check(image, {file});
      harmless += loads ? 1 : 0;
      ASSERT_TRUE(!HasFailure() && (!loads || sound == 0)) << file << " at " << i;
      contents[i] = sound;
    }
  }
  RecordProperty("flips", flips);
  RecordProperty("in_padding", harmless);
}

TEST_F(Damage, AFileThatIsCutLengthenedZeroedOrMissingIsNamedBeforeAnythingChanges) {
  for (const Path& file : files_of(sound_)) {
    const std::string sound = *sound_.at(file);
    std::vector<std::string> spoilt = {sound + '\0', sound + sound,
                                       std::string(sound.size(), '\0')};
    for (std::size_t cut = 1; cut < sound.size(); cut += 1 + cut / 4) {
      spoilt.insert(spoilt.end(), {sound.substr(0, cut - 1), sound.substr(0, sound.size() - cut)});
    }
    Image image = sound_;
    for (const std::string& contents : spoilt) {
      image[file] = contents;
      const auto error = check(image, {file});
      ASSERT_TRUE(error && !is_error(error, ErrorCode::kCorrupt, {"modified"}))
          << file << contents.size();
    }
    image.erase(file);
    if (file.filename() != "manifest") {
      EXPECT_TRUE(is_error(check(image, {file}), ErrorCode::kCorrupt, {"missing"}));
    } else {
      disk_->reset(image);
      EXPECT_TRUE(is_error(load_alone("a"), ErrorCode::kNotFound, {"no manifest"}));
    }
  }
}

TEST_F(Damage, FilesThatAreSwappedOrComeFromAnotherSaveAreNamed) {
  const std::vector<Path> files = files_of(sound_);
  const Image other = saved(2);
  for (const Path& file : files) {
    for (const Path& partner : files) {
      Image image = sound_;
      std::swap(image[file], image[partner]);
      EXPECT_TRUE(partner == file || check(image, {file, partner}));
    }
    for (const Path& stranger : files_of(other)) {
      Image image = sound_;
      image[file] = other.at(stranger);
      // Another save's manifest is sound in itself, and leads to an index that is not here.
      const bool are_manifests = file.filename() == "manifest" && file == stranger;
      EXPECT_TRUE(check(image, {are_manifests ? kDamaged / "index-" : file})) << file << stranger;
    }
  }
}

TEST_F(Damage, AChunkIsNamedByItsKeyAndItsBox) {
  Image image = sound_;
  const Path file = files_of(image)[0];
  image[file]->front() ^= 1;
  EXPECT_TRUE(is_error(check(image, {file}), ErrorCode::kCorrupt, {"'a' [0:3, 0:3]", "checksum"}));
}

}  // namespace
}  // namespace shardkeep::test
