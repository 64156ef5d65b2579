#include "head.h"

#include <cmath>

#include "linear.h"
#include "sampler.h"

namespace logprobe {
namespace {

// Beyond this many chosen ids, the whole head costs less than one panel for each.
constexpr size_t kMostSingleLogits = 16;

Scores advanced(const Scores& scores, const LogprobSpec& spec, size_t rows) {
  return {scores.values + rows,
          scores.ranks + rows,
          scores.top_ids + rows * spec.top,
          scores.top_values + rows * spec.top,
          scores.chosen + rows * spec.chosen_count(),
          scores.entropy + rows};
}

Reference advanced(const Reference& reference, const LogprobSpec& spec, size_t rows) {
  if (!reference.head) return {};
  return {reference.head, reference.hidden + rows * reference.head->hidden_size(),
          advanced(reference.scores, spec, rows), reference.kl + rows};
}

bool is_raw(const LogprobSpec& spec) {
  return spec.stage == Stage::raw || (spec.stage == Stage::tempered && spec.temperature == 1);
}

// The one place where a logit becomes a reported value, fresh or from a summary.
template <class Logit>
void fill(const Scores& scores, const LogprobSpec& spec, std::span<const int> chosen_ids,
          const Summary& summary, const Token* best, Logit logit_of) {
  const auto value = [&](float logit) {
    return spec.logits && !std::isnan(summary.log_total)
               ? logit
               : (logit - summary.peak) - summary.log_total;
  };
  *scores.values = value(summary.next.logit);
  *scores.ranks = spec.ranks ? summary.next_rank : 0;
  for (int i = 0; i < spec.top; ++i) {
    scores.top_ids[i] = best[i].id;
    scores.top_values[i] = value(best[i].logit);
  }
  for (size_t i = 0; !spec.pooled && i < chosen_ids.size(); ++i) {
    scores.chosen[i] = value(logit_of(chosen_ids[i]));
  }
}

}  // namespace

Head::Head(Machine& machine, Cache& cache, const Matrix& matrix, float divisor, float cap)
    : machine_(machine),
      cache_(cache),
      matrix_(matrix),
      divisor_(divisor),
      cap_(cap),
      size_(matrix.rows) {}

std::vector<int> Head::run(const Step& step) {
  // Enough rows to hide reading the matrix from memory, in at most about 32 MB.
  const size_t most = std::clamp((8 << 20) / size_ / 6 * 6, 24, 96);
  std::vector<Row> rows;
  std::vector<int> sampled;
  const auto add = [&](const Row& row) {
    if (!rows.empty() && rows[0].reference.head != row.reference.head) compute(rows, sampled);
    rows.push_back(row);
    if (rows.size() == most) compute(rows, sampled);
  };
  for (const ScoreRows& scored : step.score_rows) {
    for (size_t i = 0; i < scored.slots.size(); ++i) {
      const Row row{scored.slots[i],
                    scored.targets[i],
                    &scored.spec,
                    advanced(scored.scores, scored.spec, i),
                    nullptr,
                    advanced(scored.reference, scored.spec, i),
                    scored.ids.empty() ? nullptr : &scored.ids[i * scored.spec.ids_per_row]};
      if (row.reference.head || !recall(row)) add(row);
    }
  }
  for (const SampleRow& sample_row : step.sample_rows) {
    add({sample_row.slot, kNotFinite, sample_row.spec ? &*sample_row.spec : nullptr,
         sample_row.scores, &sample_row});
  }
  compute(rows, sampled);
  return sampled;
}

// Scores a row from the slot's summary, if that holds enough.
bool Head::recall(const Row& row) {
  const LogprobSpec& spec = *row.spec;
  Summary summary = cache_.summary(row.slot);
  const int held = std::min(size_, Summary::kBest);
  if (!summary.filled || !is_raw(spec) || spec.entropy || spec.pooled || spec.top > held ||
      spec.chosen_count() > kMostSingleLogits) {
    return false;
  }
  if (row.token != summary.next.id) {
    const Token* found = std::find_if(summary.best, summary.best + held,
                                      [&](const Token& token) { return token.id == row.token; });
    const bool among_best = found != summary.best + held;
    if (!among_best && spec.ranks) return false;
    summary.next = among_best ? *found : Token{row.token, single_logit(row.slot, row.token)};
    summary.next_rank = int(found - summary.best) + 1;
  }
  fill(row.scores, spec, row.chosen_ids(), summary, summary.best,
       [&](int id) { return single_logit(row.slot, id); });
  return true;
}

void Head::finish(const Kernels& kernels, float* sums, int count) const {
  if (divisor_ != 1) kernels.divide(sums, divisor_, sums, count);
  if (cap_ != 0) kernels.soft_cap(sums, count, cap_);
}

void Head::project(Machine& machine, std::span<const float* const> hidden, Rows logits) const {
  linear(machine, hidden, matrix_, logits);
  if (divisor_ == 1 && cap_ == 0) return;
  machine.pool.run(int(hidden.size()),
                   [&](int i, int) { finish(machine.kernels, logits[i], size_); });
}

float Head::single_logit(int slot, int id) {
  const float* hidden = cache_.hidden(slot);
  float panel[kPanel];
  linear(machine_, {&hidden, 1}, matrix_, {panel, kPanel}, {}, id / kPanel);
  finish(machine_.kernels, &panel[id % kPanel], 1);
  return panel[id % kPanel];
}

void Head::compute(std::vector<Row>& rows, std::vector<int>& sampled) {
  const int count = int(rows.size());
  const size_t stride = round_up(size_, kLanes) | kLanes, size = size_;
  const Rows logits{logits_.reserve<float>(count * stride), stride};
  std::vector<const float*> hidden;
  for (const Row& row : rows) hidden.push_back(cache_.hidden(row.slot));
  project(machine_, hidden, logits);
  const Head* reference = count ? rows[0].reference.head : nullptr;
  const Rows theirs{reference_logits_.reserve<float>(reference ? count * stride : 0), stride};
  if (reference) {
    for (int i = 0; i < count; ++i) hidden[i] = rows[i].reference.hidden;
    reference->project(machine_, hidden, theirs);
  }

  // A caller's own processor runs on the caller's thread.
  std::vector<std::vector<float>> processed(count);
  for (int i = 0; i < count; ++i) {
    if (!rows[i].sample_row || !rows[i].sample_row->process) continue;
    processed[i].assign(logits[i], logits[i] + size);
    rows[i].sample_row->process(processed[i]);
  }

  machine_.reserve_scratch(RowScratch::bytes(size_));
  const auto reduce_row = [&](int i, int thread, Pool* pool = nullptr) {
    const RowScratch scratch{machine_.scratch<float>(thread), size_, pool};
    reduce(rows[i], {logits[i], size}, processed[i], scratch);
    if (reference) compare(rows[i], {logits[i], size}, {theirs[i], size}, scratch);
  };
  count == 1 ? reduce_row(0, 0, &machine_.pool) : machine_.pool.run(count, reduce_row);
  for (const Row& row : rows) {
    // Rows may share a slot, so summaries are stored here and not by the tasks.
    if (row.summary.filled) cache_.summary(row.slot) = row.summary;
    if (row.sample_row) sampled.push_back(row.token);
  }
  rows_computed += count;
  rows.clear();
}

void Head::reduce(Row& row, std::span<float> raw, std::span<float> processed,
                  RowScratch scratch) const {
  const Kernels& kernels = machine_.kernels;
  std::optional<Distribution> distribution;
  if (row.sample_row) {
    if (leaves_logits(*row.sample_row, size_)) {
      processed = raw;
      // The token and its scores then come from the same sums.
      if (row.spec) distribution.emplace(kernels, raw, scratch);
    } else if (processed.empty()) {
      processed = {scratch.logits, raw.size()};
      std::copy(raw.begin(), raw.end(), processed.begin());
    }
    row.token = distribution && distribution->valid()
                    ? draw(*distribution, *row.sample_row)
                    : sample(kernels, *row.sample_row, processed, scratch);
    if (const std::span<int> kept = row.sample_row->kept; !kept.empty()) {
      kept[0] = kernels.find_above(processed.data(), size_, -INFINITY, &kept[1]);
      if (const auto values = row.sample_row->kept_logprobs; !values.empty() && row.token >= 0) {
        const Distribution drawn(kernels, processed, scratch);
        for (int i = 0; i < kept[0]; ++i) {
          values[i] = (processed[kept[i + 1]] - drawn.peak()) - drawn.log_total();
        }
      }
    }
  }
  if (!row.spec || row.token < 0) return;

  const LogprobSpec& spec = *row.spec;
  const std::span<float> logits =
      row.sample_row && spec.stage == Stage::processed ? processed : raw;
  if (spec.stage == Stage::tempered && spec.temperature != 1) {
    kernels.divide(raw.data(), spec.temperature, raw.data(), size_);
    distribution.reset();
  }
  if (!distribution) distribution.emplace(kernels, logits, scratch);
  const int held = std::min(size_, Summary::kBest);
  const std::span<Token> best = distribution->best(std::max(spec.top, held));
  row.summary = {is_raw(spec),
                 distribution->peak(),
                 distribution->log_total(),
                 {row.token, logits[row.token]},
                 distribution->rank(row.token),
                 {}};
  std::copy_n(best.begin(), held, row.summary.best);
  fill(row.scores, spec, row.chosen_ids(), row.summary, best.data(),
       [&](int id) { return logits[id]; });
  if (spec.entropy) *row.scores.entropy = distribution->entropy();
  if (spec.pooled) *row.scores.chosen = distribution->log_mass(spec.token_ids);
}

// Scores the reference's logits of a row that has been reduced, and takes their divergence.
void Head::compare(const Row& row, std::span<const float> logits, std::span<float> reference_logits,
                   RowScratch scratch) const {
  Row theirs{row.slot, row.token, row.spec, row.reference.scores, nullptr, {}, row.own_ids};
  reduce(theirs, reference_logits, {}, scratch);
  const Summary &p = theirs.summary, &q = row.summary;
  double sum = 0;
  for (int at = 0; at < size_; at += kSegment) {
    sum +=
        machine_.kernels.sum_divergence(&reference_logits[at], {p.peak, p.log_total}, &logits[at],
                                        {q.peak, q.log_total}, std::min(kSegment, size_ - at));
  }
  *row.reference.kl = sum < 0 ? 0.f : float(sum);  // Only rounding can take it below 0.
}

}  // namespace logprobe
