// Which kernels this CPU can run, and the floating-point mode that they run in.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels.h"

namespace logprobe {

// Fastest first.
std::vector<const Kernels*> supported_kernels();
const Kernels& kernels_named(const std::string& name);

// Rounds to nearest and flushes subnormals for its lifetime, as bfloat16 instructions always do.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace logprobe
