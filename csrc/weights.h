// A model's weights, packed for the kernels.
//
// A matrix is a row of panels, each kPanel output channels wide and stored as [depth][kPanel]. In
// bfloat16, neighbours along the depth share a 32-bit word. The layout is the same on every CPU.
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
};

struct Matrix : MatrixShape {
  Format format;
  std::byte* data = nullptr;

  int outputs() const { return gated ? rows / 2 : rows; }
  int panel_outputs() const { return gated ? kPanel / 2 : kPanel; }
  int panels() const { return (outputs() + panel_outputs() - 1) / panel_outputs(); }
  int depth() const { return int(round_up(columns, 2)); }
  size_t panel_bytes() const {
    return size_t(depth()) * kPanel * (format == Format::float32 ? 4 : 2);
  }
  const std::byte* panel(int index) const { return data + index * panel_bytes(); }

  void read_row(int row, float* out) const;
  // Packs a rectangle of float32 values, with strides in elements, whose corner is (row, column).
  void write(int row, int column, const float* values, int height, int width, int64_t row_stride,
             int64_t column_stride);

 private:
  size_t row_offset(int row) const;
};

class Weights {
 public:
  Weights(Format format, const std::vector<MatrixShape>& matrices, const std::vector<int>& vectors);

  Matrix& matrix(int slot);
  std::span<float> vector(int slot);
  // Null for a negative slot.
  const float* optional_vector(int slot) { return slot < 0 ? nullptr : vector(slot).data(); }
  size_t bytes() const { return memory_.size(); }

  const Format format;

 private:
  std::vector<Matrix> matrices_;
  std::vector<std::vector<float>> vectors_;
  // One region in the order of use, so that reading ahead of a matrix reaches the next.
  Region memory_;
};

}  // namespace logprobe
