#pragma once

#include <stdexcept>

namespace logprobe {

// Every shape and index from outside passes through here before a kernel sees it.
inline void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

}  // namespace logprobe
