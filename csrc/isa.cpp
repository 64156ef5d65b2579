#include "isa.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "logprobe runs on x86-64 and on 64-bit Arm"
#endif

namespace logprobe {

namespace tables {
extern const Kernels avx512bf16, avx512, avx2, neon, portable, wide_model;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) found.push_back(&tables::avx512bf16);
    found.push_back(&tables::avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&tables::avx2);
  }
#else
  found.push_back(&tables::neon);
#endif
  found.push_back(&tables::portable);
#if defined(LOGPROBE_WITH_WIDE_MODEL)
  found.push_back(&tables::wide_model);
#endif
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

#if defined(__x86_64__)

// Flush to zero, denormals are zero, all exceptions masked.
FloatMode::FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9FC0); }
FloatMode::~FloatMode() { _mm_setcsr(unsigned(saved_)); }

#else

FloatMode::FloatMode() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24) : "memory");
}
FloatMode::~FloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }

#endif

}  // namespace logprobe
