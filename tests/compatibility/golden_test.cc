#include "compatibility/golden.h"

#include <set>

#include "convert/verify.h"
#include "formats/native/catalog.h"
#include "formats/native/filenames.h"
#include "formats/native/footer.h"
#include "storage/files.h"
#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/simulation.h"

namespace shardkeep::test::golden {
namespace {

const Path kFolder = SHARDKEEP_GOLDEN "/v1";

bool loads_exactly(const Path& path, const std::vector<Tensor>& tensors) {
  bool exact = true;
  for (const int ranks : {1, 3}) {
    simulate(ranks, [&](const auto& communicator) {
      std::vector<Shard> shards;
      shards.reserve(tensors.size());
      for (const Tensor& tensor : tensors) {
        shards.push_back(tensor.shape.empty() ? whole(tensor)
                                              : part_of(tensor, 0, communicator->rank(), ranks));
      }
      Memory memory = Memory::blank(shards);
      Checkpointer(communicator).load(memory.state, path);
      exact = exact && memory.is_exact();
    });
  }
  return exact && verify(open_checkpoint(*posix_storage(), path)).faults.empty();
}

TEST(Golden, TensorsOfEveryKindLoadExactly) {
  EXPECT_TRUE(loads_exactly(kFolder / "run/step-7", plain_tensors()));
  EXPECT_TRUE(loads_exactly(kFolder / "compressed", compressed_tensors()));
  EXPECT_TRUE(loads_exactly(kFolder / "cascade", cascade_tensors()));
  EXPECT_TRUE(loads_exactly(kFolder / "large-index", large_index_tensors()));
}

TEST(Golden, AManagerRestoresTiesNestedKeysAndValues) {
  Memory tied = Memory::blank({whole(plain_tensors()[0])});
  State state;
  state.add(nested_key(), tied.state.shards()[0].view);
  state.set("value", nullptr);
  state.set_per_rank("own", nullptr);
  Checkpointer checkpointer;
  const RestoreOptions options = {.load = {.per_rank = LoadOptions::PerRank::kAll}};
  EXPECT_EQ(Manager(checkpointer, kFolder / "run").restore(state, options).step, 7);
  EXPECT_TRUE(tied.is_exact());
  EXPECT_EQ(state.value("value"), every_kind_of_value());
  EXPECT_EQ(state.value("own"), Value(Value::List{0, 1, 4, 9}));
  EXPECT_EQ(std::ranges::count_if(list(kFolder / "run/step-7"),
                                  [](const EntryInfo& entry) { return entry.tied_to.has_value(); }),
            1);
}

TEST(Golden, ACommitWithoutRenameThatWasCutShortLoads) {
  const TempFolder folder;
  std::filesystem::copy(kFolder / "compressed", folder.path());
  std::filesystem::rename(folder / "manifest", folder / "manifest.new");
  EXPECT_TRUE(loads_exactly(folder.path(), compressed_tensors()));
}

TEST(Golden, TheyHaveTheFeaturesThatTheyAreKeptFor) {
  const auto storage = posix_storage();
  std::set<Codec> codecs;
  std::size_t most_pages = 0;
  bool has_zones = false;
  for (const Path& path : {kFolder / "compressed", kFolder / "cascade", kFolder / "large-index"}) {
    const native::Manifest manifest = native::read_manifest(*storage, path);
    const native::Index index = native::read_bucket(*storage, path, manifest, Owners(1, 0), 0);
    has_zones = has_zones || std::ranges::any_of(index.records, &Record::is_divided);
    for (const native::DataFile& row : index.files) {
      const auto file = storage->open(path / row.name_in(manifest.save_id));
      const std::int64_t end = row.length - row.footer_length;
      const auto footer = native::decode_footer(read_bytes(*file, end, row.footer_length), end);
      most_pages = std::max(most_pages, footer.pages.size());
      if (footer.pages.empty()) continue;
      const Bytes page = read_bytes(*file, footer.pages[0].offset, footer.pages[0].length);
      for (const auto& chunk : native::decode_page(page, footer.chunks_in(0), end)) {
        codecs.insert(chunk.codec);
      }
    }
  }
  EXPECT_EQ(codecs.size(), 7);
  EXPECT_GT(most_pages, 1);
  EXPECT_TRUE(has_zones);
  EXPECT_GT(files_in(kFolder / "large-index", "index").size(), 1);
}

}  // namespace
}  // namespace shardkeep::test::golden
