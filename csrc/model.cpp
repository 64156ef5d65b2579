#include "model.h"

#include <array>
#include <chrono>
#include <cmath>
#include <cstring>

#include "isa.h"
#include "require.h"

namespace logprobe {
namespace {

constexpr int kLongestSequence = 1 << 24;

bool all_below(std::span<const int> values, int64_t limit) {
  return std::all_of(values.begin(), values.end(),
                     [&](int value) { return value >= 0 && value < limit; });
}

Program checked(Program program, Weights& weights) {
  program.check(weights);
  return program;
}

Cache cache_for(const Program& program, Format format, int blocks, int snapshots) {
  const int hidden_size = program.widths[program.hidden];
  int routes = 0;
  for (const Operation& operation : program.body) {
    if (const auto* experts = std::get_if<Experts>(&operation)) routes += experts->chosen;
  }
  const CacheLayout layout(program.memory, hidden_size, routes, format);
  require(blocks > 0 && blocks <= 1 << 25 && layout.block_bytes < (1ull << 46) / blocks &&
              snapshots >= 0 && layout.snapshot_bytes < (1ull << 46) / (snapshots + 1ull),
          "the cache has an impossible size");
  return {format, layout, hidden_size, blocks, snapshots};
}

void overwrite(std::span<std::byte> page, std::span<const std::byte> content) {
  require(content.size() == page.size(), "a block or a snapshot has the wrong size");
  std::ranges::copy(content, page.begin());
}

// Records the time and the tasks of what runs in its lifetime.
class Meter {
 public:
  Meter(Pool& pool, double& seconds, std::vector<int>& tasks) : pool_(pool), seconds_(seconds) {
    pool.rounds = &tasks;
  }
  ~Meter() {
    pool_.rounds = nullptr;
    seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  Pool& pool_;
  double& seconds_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

Model::Model(Machine& machine, Program program, Weights& weights, int blocks, int snapshots)
    : seconds(program.body.size() + 1),
      tasks(seconds.size()),
      machine_(machine),
      program_(checked(std::move(program), weights)),
      weights_(weights),
      cache_(cache_for(program_, weights.format, blocks, snapshots)),
      layers_(machine, program_, weights, cache_) {
  if (program_.vocabulary >= 0) {
    head_.emplace(machine, cache_, weights.matrix(program_.vocabulary), program_.logit_divisor,
                  program_.logit_cap);
    vocabulary_ = weights.matrix(program_.vocabulary).rows;
  }
}

std::vector<int> Model::run(const Step& step) {
  const std::lock_guard lock(machine_.pool.turn);
  const FloatMode mode;
  check(step);
  for (auto [from, to] : step.copies) copy(from, to);

  for (std::vector<int>& counts : tasks) counts.clear();
  if (!step.spans.empty()) {
    layers_.begin(step.spans);
    auto tap = step.taps.begin();
    for (size_t i = 0; i < program_.body.size(); ++i) {
      const Meter meter(machine_.pool, seconds[i], tasks[i]);
      const auto first = tap;
      while (tap != step.taps.end() && tap->operation == int(i)) ++tap;
      layers_.run(program_.body[i], {first, tap});
    }
    layers_.store_hidden_states();
  }
  const Meter meter(machine_.pool, seconds.back(), tasks.back());
  copy_states(step.state_rows);
  for (const RouteRows& routed : step.route_rows) {
    auto out = routed.out.begin();
    for (int slot : routed.slots) out = std::ranges::copy(cache_.routes(slot), out).out;
  }
  return head_ ? head_->run(step) : std::vector<int>{};
}

void Model::write_snapshot(int snapshot, std::span<const std::byte> content) {
  overwrite(cache_.snapshots.at(snapshot), content);
}

void Model::write_block(int block, std::span<const std::byte> content) {
  overwrite(cache_.blocks.at(block), content);
  // Summaries hold token ids, which are never taken on trust.
  for (int i = 0; i < kBlockTokens; ++i) cache_.summary(block * kBlockTokens + i) = {};
}

void Model::copy(int from, int to) {
  constexpr size_t kShare = 64 << 10;
  const size_t bytes = from == to ? 0 : cache_.blocks.bytes;
  machine_.pool.run(int((bytes + kShare - 1) / kShare), [&](int task, int) {
    const size_t offset = task * kShare;
    std::memcpy(cache_.blocks[to] + offset, cache_.blocks[from] + offset,
                std::min(kShare, bytes - offset));
  });
}

void Model::copy_states(const std::vector<StateRows>& state_rows) {
  if (std::ranges::all_of(state_rows, [](const StateRows& s) { return s.slots.empty(); })) return;
  layers_.begin(state_rows);
  for (const Operation& operation : program_.head) layers_.run(operation);
  size_t row = 0;
  for (const StateRows& states : state_rows) {
    const int source = states.head ? program_.output : program_.hidden;
    const size_t width = program_.widths[source];
    for (size_t i = 0; i < states.rows(); ++i) {
      std::copy_n(layers_.rows(source)[row++], width, &states.out[i * width]);
    }
  }
}

void Model::check(const Step& step) const {
  for (auto [from, to] : step.copies) {
    require(all_below(std::array{from, to}, cache_.blocks.count), "no such block");
  }
  size_t rows = 0;
  for (const Span& span : step.spans) {
    check(span);
    rows += span.tokens.size();
  }
  require(rows <= 1 << 20, "the step has too many tokens");
  check_snapshots(step.spans);
  check_taps(step.taps, rows);
  require(head_ || (step.score_rows.empty() && step.sample_rows.empty()),
          "the model has no vocabulary head");
  for (const ScoreRows& scored : step.score_rows) {
    require(scored.slots.size() == scored.targets.size(), "each slot needs one target");
    check_slots(scored.slots);
    check_ids(scored.targets);
    check(scored.spec);
    check_ids(scored.ids);
    require(scored.ids.size() == scored.slots.size() * scored.spec.ids_per_row,
            "each slot needs its own ids");
    const Head* reference = scored.reference.head;
    require(!reference || reference->size() == vocabulary_, "the reference has another vocabulary");
  }
  for (const SampleRow& sample_row : step.sample_rows) check(sample_row);
  for (const StateRows& states : step.state_rows) {
    check_slots(states.slots);
    const size_t width = program_.widths[states.head ? program_.output : program_.hidden];
    require(states.out.size() == states.rows() * width && !(states.mean && states.slots.empty()),
            "an output has the wrong size");
  }
  for (const RouteRows& routed : step.route_rows) {
    check_slots(routed.slots);
    require(routed.out.size() == routed.slots.size() * cache_.routes(0).size(),
            "an output has the wrong size");
  }
}

void Model::check_taps(const std::vector<Tap>& taps, size_t rows) const {
  require(std::ranges::is_sorted(taps, {}, &Tap::operation), "the taps are out of order");
  for (const Tap& tap : taps) {
    require(size_t(tap.operation) < program_.body.size(), "no such operation");
    const Operation& operation = program_.body[tap.operation];
    const Linear* linear = std::get_if<Linear>(&operation);
    require(linear || !tap.sums, "only a linear operation has sums");
    const int width =
        tap.sums ? weights_.matrix(linear->matrix).rows : program_.widths[result_of(operation)];
    require(tap.floats.size() + tap.bfloats.size() == rows * width, "an output has the wrong size");
  }
}

void Model::check(const Span& span) const {
  const int64_t end = span.position + int64_t(span.tokens.size());
  require(span.position >= 0 && end > span.position && end <= kLongestSequence &&
              end <= int64_t(span.blocks.size()) * kBlockTokens,
          "a span does not fit its blocks");
  if (span.adapter) span.adapter->check(weights_);
  require(all_below(span.blocks, cache_.blocks.count), "no such block");
  for (const Operation& operation : program_.body) {
    const Lookup* lookup = std::get_if<Lookup>(&operation);
    if (!lookup) continue;
    const Matrix& table = weights_.matrix(lookup->table);
    const int rows = table.rows - lookup->offset;
    if (lookup->index == Index::token) {
      require(all_below(span.tokens, rows), "a token id is outside the vocabulary");
      require(span.embeddings.size() % table.columns == 0, "embeddings have the wrong width");
    } else if (lookup->index == Index::position) {
      require(end <= rows, "a position is outside the model's context");
    } else {
      require(rows > (end > span.second_segment), "the model has no such segment");
    }
  }
}

void Model::check_snapshots(const std::vector<Span>& spans) const {
  std::vector<int> read, written;
  for (const Span& span : spans) {
    require(!cache_.snapshots.bytes || (span.snapshot < 0) == (span.position == 0),
            "a span needs a snapshot, unless it starts its sequence");
    if (span.snapshot >= 0) read.push_back(span.snapshot);
    int before = 0;
    for (auto [tokens, snapshot] : span.saves) {
      require(tokens > std::exchange(before, tokens) && tokens <= int(span.tokens.size()),
              "a span's snapshots are out of order");
      written.push_back(snapshot);
    }
  }
  std::ranges::sort(written);
  require(all_below(read, cache_.snapshots.count) && all_below(written, cache_.snapshots.count),
          "no such snapshot");
  require(
      std::ranges::adjacent_find(written) == written.end() &&
          std::ranges::none_of(read, [&](int i) { return std::ranges::binary_search(written, i); }),
      "a step uses a snapshot that it also writes");
}

void Model::check(const LogprobSpec& spec) const {
  require(spec.top >= 0 && spec.top <= vocabulary_ && spec.temperature > 0 &&
              !(spec.pooled && spec.ids_per_row),
          "a logprob spec has impossible settings");
  check_ids(spec.token_ids);
}

void Model::check(const SampleRow& sample_row) const {
  check_slots({&sample_row.slot, 1});
  check_ids(sample_row.history);
  check_ids(sample_row.banned);
  for (auto [id, bias] : sample_row.sampling.bias) check_ids({&id, 1});
  require(sample_row.allowed.empty() || sample_row.allowed.size() == size_t(vocabulary_ + 31) / 32,
          "a mask has the wrong size");
  require(sample_row.sampling.top_p >= 0 && sample_row.sampling.min_p <= 1 &&
              sample_row.prompt_length >= 0,
          "a sampled row has impossible settings");
  require(sample_row.kept.empty() || sample_row.kept.size() == size_t(vocabulary_) + 1,
          "a kept set has the wrong size");
  require(sample_row.kept_logprobs.empty() ||
              sample_row.kept_logprobs.size() + 1 == sample_row.kept.size(),
          "a kept set's logprobs have the wrong size");
  if (!sample_row.spec) return;
  check(*sample_row.spec);
  require(!sample_row.spec->ids_per_row, "a sampled row has no ids of its own");
}

void Model::check_ids(std::span<const int> ids) const {
  require(all_below(ids, vocabulary_), "a token id is outside the vocabulary");
}

void Model::check_slots(std::span<const int> slots) const {
  require(all_below(slots, int64_t(cache_.blocks.count) * kBlockTokens), "no such slot");
}

}  // namespace logprobe
