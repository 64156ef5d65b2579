// Activations times one panel of packed weights.
#pragma once

#include "tile.h"

namespace logprobe {
namespace {

void prepare(Format format, const float* in, int count, std::byte* out) {
  with_format(format, [&]<class F>(F) {
    prepare_row<F>(in, count, reinterpret_cast<typename F::Operand*>(out));
  });
}

// Steps in a slice of the panel, which stays in the cache while all rows pass over it. Saving a
// float32 sum between slices and loading it again does not change the chain.
constexpr int kSliceSteps = 400;
// A lone pass is bound by memory, and only needs its latency covered.
constexpr int kStreamingSteps = 32;

template <class F>
void multiply_as(const Product& product) {
  const auto* left = reinterpret_cast<const typename F::Operand*>(product.operand);
  const auto* right = reinterpret_cast<const uint32_t*>(product.panel);
  const size_t stride = product.operand_stride;
  const int total = product.depth / F::kStep;
  const bool lone_pass = product.rows * kPanel <= kAccumulators * kWidth;
  const int slices = lone_pass ? 1 : (total + kSliceSteps - 1) / kSliceSteps;
  for (int slice = 0, done = 0; slice < slices; ++slice) {
    const int steps = (total - done) / (slices - slice);
    const uint32_t* words = right + size_t(done) * kPanel;
    Prefetch prefetch = prefetch_for(words, product.rows);
    prefetch.address += size_t(lone_pass ? kStreamingSteps : steps) * kPanel * 4;
    each_tile<F>(product.rows, kPanel, [&](auto& tile, int row, int column) INLINE_LAMBDA {
      float* sums = product.sums + row * kPanel + column;
      tile.start(sums, kPanel, product.resume || slice > 0);
      tile.accumulate(left + row * stride + done * F::kStep, stride, words + column, kPanel, steps,
                      prefetch);
      tile.save(sums, kPanel);
    });
    done += steps;
  }
}

void multiply(const Product& product) {
  with_format(product.format, [&]<class F>(F) { multiply_as<F>(product); });
}

void finish(const Epilogue& epilogue) {
  const Epilogue e = epilogue;  // A copy, which the stores below cannot alias.
  for (int row = 0; row < e.rows; ++row) {
    const float* sums = e.sums + row * kPanel;
    float* out = e.out + row * e.out_stride;
    each_vector(e.columns, [&](int i, int n) INLINE_LAMBDA {
      Vec value = load(sums + i);
      if (e.bias) value += load(e.bias + i, n);
      value = activate(e.activation, value);
      if (e.gated) {
        const Vec up = load(sums + kPanel / 2 + i);
        value *= e.up_bias ? up + load(e.up_bias + i, n) : up;
      }
      store(out + i, e.accumulate ? load(out + i, n) + value : value, n);
    });
  }
}

}  // namespace
}  // namespace logprobe
