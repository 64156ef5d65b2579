// A LoRA adapter: for some matrices of a model, two thin ones whose product is added to theirs.
#pragma once

#include <unordered_map>

#include "require.h"
#include "weights.h"

namespace logprobe {

class Adapter {
 public:
  // Matrices 2i and 2i + 1 of `weights` lead down from the inputs of targets[i], and up to its
  // rows.
  Adapter(Weights& weights, const std::vector<int>& targets) : weights_(weights) {
    for (size_t i = 0; i < targets.size(); ++i) places_[targets[i]] = int(2 * i);
  }

  bool changes(int target) const { return places_.contains(target); }
  const Matrix& down(int target) const { return weights_.matrix(places_.at(target)); }
  const Matrix& up(int target) const { return weights_.matrix(places_.at(target) + 1); }

  void check(Weights& model) const {
    for (auto [target, place] : places_) {
      const Matrix &base = model.matrix(target), &first = down(target), &second = up(target);
      require(first.columns == base.columns && first.outputs() == second.columns &&
                  second.outputs() == base.rows,
              "an adapter does not fit the model");
    }
  }

 private:
  Weights& weights_;
  std::unordered_map<int, int> places_;
};

}  // namespace logprobe
