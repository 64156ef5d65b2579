// The one matrix product, for 1 row or 1,000.
#pragma once

#include <span>

#include "machine.h"
#include "weights.h"

namespace logprobe {

struct Finish {
  const float* bias = nullptr;
  Activation activation = Activation::none;
  bool accumulate = false;
  const float* const* addends = nullptr;  // For each row, null or as many values as the bias has.
};

// With `only_panel`, computes just that panel's outputs, into the first columns of `out`.
void linear(Machine& machine, std::span<const float* const> in, const Matrix& matrix, Rows out,
            Finish finish = {}, int only_panel = -1);

}  // namespace logprobe
