// One step's work: the twins of the types in logprobe/program/step.py, which describes them.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "scalar.h"

namespace logprobe {

class Adapter;
class Head;

struct Span {
  std::vector<int> tokens;
  int position;
  std::vector<int> blocks;
  std::span<const float> embeddings;
  int second_segment;
  const Adapter* adapter = nullptr;
  int snapshot = -1;
  std::vector<std::pair<int, int>> saves = {};
  int replayed = 0;
};

enum class Stage { raw, tempered, processed };

struct LogprobSpec {
  int top;
  std::vector<int> token_ids;
  Stage stage;
  bool logits, ranks, entropy;
  float temperature;
  bool pooled = false;
  int ids_per_row = 0;

  size_t chosen_count() const { return pooled ? 1 : ids_per_row ? ids_per_row : token_ids.size(); }
};

// Rows of the caller's arrays, from the first that this step fills.
struct Scores {
  float* values;
  int* ranks;
  int* top_ids;
  float* top_values;
  float* chosen;
  float* entropy;
};

// Its arrays begin at the first row that this step fills.
struct Reference {
  const Head* head = nullptr;
  const float* hidden = nullptr;
  Scores scores{};
  float* kl = nullptr;
};

struct ScoreRows {
  std::vector<int> slots, targets;
  LogprobSpec spec;
  Scores scores;
  Reference reference = {};
  std::vector<int> ids = {};  // From the first row that this step fills.
};

struct SamplerSettings {
  float temperature, top_p, min_p;
  int top_k;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<std::pair<int, float>> bias;
};

struct SampleRow {
  int slot, position;
  uint64_t seed;
  SamplerSettings sampling;
  std::vector<int> history;
  int prompt_length;
  std::vector<int> banned;
  std::span<const uint32_t> allowed;
  std::function<void(std::span<float>)> process;
  std::optional<LogprobSpec> spec;
  Scores scores;
  std::span<int> kept = {};
  std::span<float> kept_logprobs = {};
};

struct StateRows {
  std::vector<int> slots;
  bool head;
  std::span<float> out;
  bool mean = false;

  size_t rows() const { return mean ? 1 : slots.size(); }
};

struct RouteRows {
  std::vector<int> slots;
  std::span<int> out;
};

// One of its two arrays is empty.
struct Tap {
  int operation;
  bool sums;
  std::span<float> floats;
  std::span<uint16_t> bfloats;

  void write(size_t at, const float* values, int count) const {
    if (bfloats.empty()) {
      std::copy_n(values, count, &floats[at]);
    } else {
      for (int i = 0; i < count; ++i) bfloats[at + i] = to_bfloat16(values[i]);
    }
  }
};

struct Step {
  std::vector<std::pair<int, int>> copies;
  std::vector<Span> spans;
  std::vector<ScoreRows> score_rows;
  std::vector<SampleRow> sample_rows;
  std::vector<StateRows> state_rows;
  std::vector<RouteRows> route_rows = {};
  std::vector<Tap> taps = {};
};

// What sampling gives in place of a token.
constexpr int kNotFinite = -1, kNothingAllowed = -2;

}  // namespace logprobe
