#include "weights.h"

#include <algorithm>

#include "require.h"
#include "scalar.h"

namespace logprobe {

constexpr int kLargestSide = 1 << 24;

// In 32-bit words.
size_t Matrix::row_offset(int row) const {
  const int output = row % outputs(), half = row / outputs();
  return output / panel_outputs() * (panel_bytes() / 4) + half * (kPanel / 2) +
         output % panel_outputs();
}

void Matrix::read_row(int row, float* out) const {
  if (format == Format::float32) {
    const float* from = reinterpret_cast<const float*>(data) + row_offset(row);
    for (int i = 0; i < columns; ++i) out[i] = from[size_t(i) * kPanel];
  } else {
    const uint16_t* from = reinterpret_cast<const uint16_t*>(data) + 2 * row_offset(row);
    for (int i = 0; i < columns; ++i) out[i] = from_bfloat16(from[size_t(i & ~1) * kPanel + i % 2]);
  }
}

void Matrix::write(int row, int column, const float* values, int height, int width,
                   int64_t row_stride, int64_t column_stride) {
  require(row >= 0 && height >= 0 && height <= rows - row && column >= 0 && width >= 0 &&
              width <= columns - column,
          "the values lie outside the matrix");
  // Squares small enough that both sides of the transposition stay in the first-level cache.
  constexpr int kSquare = 32;
  for (int top = 0; top < height; top += kSquare) {
    const int count = std::min(kSquare, height - top);
    size_t offsets[kSquare];
    for (int r = 0; r < count; ++r) offsets[r] = row_offset(row + top + r);
    for (int left = 0; left < width; left += kSquare) {
      const int begin = column + left, end = column + std::min(width, left + kSquare);
      for (int r = 0; r < count; ++r) {
        const float* from = values + (top + r) * row_stride + left * column_stride;
        if (format == Format::float32) {
          float* to = reinterpret_cast<float*>(data) + offsets[r];
          for (int i = begin; i < end; ++i, from += column_stride) to[size_t(i) * kPanel] = *from;
        } else {
          uint16_t* to = reinterpret_cast<uint16_t*>(data) + 2 * offsets[r];
          for (int i = begin; i < end; ++i, from += column_stride) {
            to[size_t(i & ~1) * kPanel + (i & 1)] = to_bfloat16(*from);
          }
        }
      }
    }
  }
}

Weights::Weights(Format format, const std::vector<MatrixShape>& matrices,
                 const std::vector<int>& vectors)
    : format(format) {
  size_t bytes = 0;
  for (const MatrixShape& shape : matrices) {
    require(shape.rows > 0 && shape.rows <= kLargestSide && shape.columns > 0 &&
                shape.columns <= kLargestSide && !(shape.gated && shape.rows % 2),
            "a matrix has an impossible shape");
    const Matrix& matrix = matrices_.emplace_back(Matrix{shape, format});
    bytes += matrix.panels() * matrix.panel_bytes();
    require(bytes < 1ull << 46, "the weights are too large");
  }
  memory_ = Region(bytes);
  std::byte* next = memory_.data();
  for (Matrix& matrix : matrices_) {
    matrix.data = next;
    next += matrix.panels() * matrix.panel_bytes();
  }
  for (int size : vectors) {
    require(size > 0 && size <= kLargestSide, "a vector has an impossible size");
    vectors_.emplace_back(size);
  }
}

Matrix& Weights::matrix(int slot) {
  require(size_t(slot) < matrices_.size(), "no such matrix");
  return matrices_[slot];
}

std::span<float> Weights::vector(int slot) {
  require(size_t(slot) < vectors_.size(), "no such vector");
  return vectors_[slot];
}

}  // namespace logprobe
