// From raw logits to a token.
#pragma once

#include "distribution.h"
#include "step.h"

namespace logprobe {

// Applies a draw's masks, bias, penalties, temperature and cuts to `logits`, in that order, and
// returns the token, kNotFinite or kNothingAllowed.
int sample(const Kernels& kernels, const Draw& draw, std::span<float> logits, RowScratch scratch);

}  // namespace logprobe
