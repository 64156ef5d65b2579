// What all models of a process share: kernels, threads, and each thread's scratch memory.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "region.h"

namespace logprobe {

class Machine {
 public:
  Machine(const Kernels& kernels, int threads)
      : kernels(kernels), pool(threads), scratch_(pool.size()) {}

  // Called before the tasks that use it, which then cannot fail.
  void reserve_scratch(size_t bytes) {
    for (Region& region : scratch_) region.reserve<std::byte>(bytes);
  }

  template <class T>
  T* scratch(int thread) const {
    return scratch_[thread].data<T>();
  }

  // Calls body(row) for each row, in tasks large enough to be worth handing to another thread.
  template <class Body>
  void each_row(int rows, int width, Body body) {
    const int share = std::max(1, 8192 / width);
    pool.run((rows + share - 1) / share, [&](int task, int) {
      for (int row = task * share; row < std::min(rows, (task + 1) * share); ++row) body(row);
    });
  }

  const Kernels& kernels;
  Pool pool;

 private:
  std::vector<Region> scratch_;
};

// Rows of float32 activations.
struct Rows {
  float* data;
  size_t stride;
  float* operator[](size_t row) const { return data + row * stride; }
};

}  // namespace logprobe
