#include "plan/load_plan.h"

#include <map>

#include "base/errors.h"

namespace shardkeep {
namespace {

const Key& origin_of(const Entry& stored) { return stored.tied_to ? *stored.tied_to : stored.key; }

/// The saving ranks whose values `local` gets, of the `stored` ones.
Box ranks_to_read(const LocalEntry& local, const Box& stored, LoadOptions::PerRank choice) {
  if (choice == LoadOptions::PerRank::kAll) return stored;
  return stored.extent == local.shape ? local.boxes[0] : Box{{0}, {1}};
}

/// Each match that has to be filled, with all that is stored of its shards as its targets.
void begin_readings(const Layout& layout, const LoadOptions& options, std::vector<Match> matches,
                    LoadPlan& plan) {
  // The reading that fills some memory, by the first local entry that has it.
  std::vector<std::optional<std::size_t>> filled(layout.entries().size());
  plan.readings.reserve(matches.size());
  for (Match& match : matches) {
    const LocalEntry& local = layout.entries()[match.local];
    auto& first = filled[local.tied_to ? layout.find(*local.tied_to)->number : local.number];
    if (first) {
      const Entry& twin = plan.readings[*first].match.stored;
      if (origin_of(twin) == origin_of(match.stored)) continue;
      plan.readings.push_back({.match = std::move(match), .twin = first});
      continue;
    }
    first = plan.readings.size();
    const Box stored = Box::whole(match.stored.shape);
    Reading& reading = plan.readings.emplace_back(Reading{std::move(match)});
    if (local.kind == EntryKind::kPerRankValue) {
      reading.targets = {{local.number, 0, ranks_to_read(local, stored, options.per_rank)}};
      continue;
    }
    for (std::size_t shard = 0; shard < local.boxes.size(); ++shard) {
      if (auto box = intersect(local.boxes[shard], stored)) {
        reading.targets.push_back({local.number, shard, std::move(*box)});
      }
    }
  }
}

/// Cuts the targets that other ranks have too down to this rank's share.
void share_targets(const Layout& layout, const TransportGroup& transport, const Router& router,
                   LoadPlan& plan) {
  std::vector<Part> wanted;
  std::vector<Reading*> by_local(layout.entries().size());
  for (Reading& reading : plan.readings) {
    if (reading.match.stored.kind != EntryKind::kTensor) continue;
    by_local[reading.match.local] = &reading;
    std::ranges::move(std::exchange(reading.targets, {}), std::back_inserter(wanted));
  }
  plan.shared = share_reads(layout, wanted, transport, router);
  for (Part& part : wanted) by_local[part.local]->targets.push_back(std::move(part));
}

/// A zone of a key, and the targets that overlap it.
struct Search {
  Directory::Question question() const {
    Directory::Question question = {RecordName(origin_of(reading->match.stored), zone), {}, runs};
    if (runs == 0) return question;
    for (const std::size_t i : targets) question.boxes.push_back(reading->targets[i].box);
    return question;
  }

  Reading* reading;
  std::optional<Box> zone = {};
  std::vector<std::size_t> targets = {};
  int divisions = 0;
  std::size_t runs = 0;  ///< Of its record, once that is known.
};

void search_cells(const Search& search, const Grid& cells, std::vector<Search>& further) {
  std::map<std::int64_t, std::vector<std::size_t>> by_cell;
  for (const std::size_t i : search.targets) {
    for (const std::int64_t cell : cells.overlapping(search.reading->targets[i].box)) {
      by_cell[cell].push_back(i);
    }
  }
  for (auto& [cell, targets] : by_cell) {
    further.push_back({search.reading, cells.cell(cell), std::move(targets), search.divisions + 1});
  }
}

void add_reads(const Search& search, const std::vector<Run>& runs) {
  if (runs.size() == 1 && search.targets.size() == 1) {  // As for most tensors.
    runs[0].find(search.reading->targets[search.targets[0]].box, [&](const Piece& piece) {
      search.reading->reads.push_back({piece, search.targets});
    });
    return;
  }
  const RunIndex index(runs);
  std::map<Piece, std::vector<std::size_t>> by_piece;
  for (const std::size_t i : search.targets) {
    for (Piece& piece : index.overlapping(search.reading->targets[i].box)) {
      by_piece[std::move(piece)].push_back(i);
    }
  }
  for (auto& [piece, targets] : by_piece)
    search.reading->reads.push_back({piece, std::move(targets)});
}

void follow(Search search, const std::optional<Directory::Answer>& answer,
            std::vector<Search>& further) {
  check_supplier(search.reading->match.stored, answer ? &answer->record : nullptr,
                 search.divisions);
  const Record& record = answer->record;
  if (record.is_divided()) {
    search_cells(search, record.cells(), further);
  } else if (search.runs == 0 && record.entry.runs.size() < answer->runs) {
    search.runs = answer->runs;
    further.push_back(std::move(search));
  } else {
    add_reads(search, record.entry.runs);
  }
}

void find_pieces(std::vector<Reading>& readings, Directory& directory, Peers& peers) {
  const auto attempt = [&](const auto& work) {
    peers.attempt([&] { about([] { return "its index is damaged"; }, work); },
                  Peers::Blame::kNobody);
  };
  std::vector<Search> searches;
  attempt([&] {
    for (Reading& reading : readings) {
      const std::vector<Run> runs = std::exchange(reading.match.stored.runs, {});
      if (reading.targets.empty()) continue;
      Search search = {&reading};
      for (std::size_t i = 0; i < reading.targets.size(); ++i) search.targets.push_back(i);
      reading.match.has_runs ? add_reads(search, runs) : searches.push_back(std::move(search));
    }
  });
  while (peers.sum(searches.size()) > 0) {
    std::vector<Directory::Question> questions;
    questions.reserve(searches.size());
    for (const Search& search : searches) questions.push_back(search.question());
    const auto answers = directory.ask(std::move(questions));
    attempt([&] {
      auto answer = answers.begin();
      for (Search& search : std::exchange(searches, {}))
        follow(std::move(search), *answer++, searches);
    });
  }
}

}  // namespace

LoadPlan plan_load(const Layout& layout, const LoadOptions& options, const Findings& known,
                   const TransportGroup& transport, Directory& directory, const Router& router) {
  Matches matches = match_keys(layout, options, known, directory, router);
  LoadPlan plan;
  plan.findings = std::move(matches.findings);
  plan.has_found = matches.has_found;
  begin_readings(layout, options, std::move(matches.own), plan);
  if (options.replicas == LoadOptions::Replicas::kReadOnce) {
    share_targets(layout, transport, router, plan);
  }
  for (Reading& reading : plan.readings) {
    if (!reading.twin) continue;
    const Reading& twin = plan.readings[*reading.twin];
    if (twin.match.stored.shape == reading.match.stored.shape) reading.targets = twin.targets;
  }
  find_pieces(plan.readings, directory, router.peers());
  return plan;
}

}  // namespace shardkeep
