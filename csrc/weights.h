// A model's weights, packed for the kernels.
//
// A matrix is a row of panels, each kPanel output channels wide and stored as [depth][kPanel]. In
// bfloat16, neighbours along the depth share a 32-bit word. In int8, each channel has a scale. The
// layout is the same on every CPU.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"
#include "region.h"

namespace logprobe {

struct MatrixShape {
  int rows;     // Output channels. A gated matrix has all gate rows first, then all up rows.
  int columns;  // Inputs.
  bool gated;
  Format format;

  bool operator==(const MatrixShape&) const = default;
};

struct Matrix : MatrixShape {
  std::byte* data = nullptr;
  std::vector<float> scales = {};

  int outputs() const { return gated ? rows / 2 : rows; }
  int panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
  int panels() const { return (outputs() + panel_outputs() - 1) / panel_outputs(); }
  int depth() const { return int(round_up(columns, 2)); }
  size_t panel_bytes() const {
    return size_t(depth()) * kPanel *
           (format == Format::float32    ? 4
            : format == Format::bfloat16 ? 2
                                         : 1);
  }
  const std::byte* panel(int index) const { return data + index * panel_bytes(); }
  const float* panel_scales(int index) const {
    return scales.empty() ? nullptr : &scales[size_t(index) * kPanel];
  }

  void read_row(int row, float* out) const;
  // Packs `count` whole rows of float32 values, with strides in elements.
  void write(int first_row, const float* values, int count, int64_t row_stride,
             int64_t column_stride);

 private:
  // The place of a row among the channels of all panels.
  size_t channel(int row) const;
  // The place of a weight among the elements of `data`.
  size_t place(size_t channel, int column) const;
  template <class T, class Convert>
  void pack(int first_row, const float* values, int count, int64_t row_stride,
            int64_t column_stride, Convert convert);
};

class Weights {
 public:
  Weights(Format format, const std::vector<MatrixShape>& matrices, const std::vector<int>& vectors);

  Matrix& matrix(int slot);
  std::span<float> vector(int slot);
  // Null for a negative slot.
  const float* optional_vector(int slot) { return slot < 0 ? nullptr : vector(slot).data(); }
  // Both need weights of the same shapes.
  void swap(Weights& other);
  void copy_from(const Weights& other);

  size_t bytes() const { return memory_.size(); }

  const Format format;  // Of the activations and the cache.

 private:
  void require_alike(const Weights& other) const;

  std::vector<Matrix> matrices_;
  std::vector<std::vector<float>> vectors_;
  // One region in the order of use, so that reading ahead of a matrix reaches the next.
  Region memory_;
};

}  // namespace logprobe
