#include "pool.h"

#include <chrono>

#include "isa.h"
#include "require.h"

namespace logprobe {
namespace {

using namespace std::chrono_literals;

// Long enough to bridge the Python between two steps; after it an idle server uses no CPU.
constexpr auto kSpinTime = 500us;

// Spins until `ready` or for kSpinTime, soon offering the core to whoever else needs it.
template <class Ready>
bool spin_until(Ready ready) {
  for (int spins = 0; spins < 512; ++spins) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

int checked(int threads) {
  require(threads >= 1 && threads <= 1024, "the number of threads must be between 1 and 1024");
  return threads;
}

}  // namespace

Pool::Pool(int threads) : size_(checked(threads)), ranges_(new Range[size_]) {
  try {
    for (int thread = 1; thread < size_; ++thread) workers_.emplace_back(&Pool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::dispatch(int count, void* state, Call call) {
  state_ = state;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto start = [&](int thread) { return (uint64_t(count) * thread + size_ - 1) / size_; };
  for (int thread = 0; thread < size_; ++thread) {
    ranges_[thread].bounds.store(start(thread) | start(thread + 1) << 32,
                                 std::memory_order_release);
  }
  ++round_;
  round_.notify_all();
  drain(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size_; ++offset) {
    std::atomic<uint64_t>& bounds = ranges_[(thread + offset) % size_].bounds;
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32) {
      const uint64_t rest = offset == 0 ? seen + 1 : seen - (1ull << 32);
      if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
      call_(state_, int(offset == 0 ? uint32_t(seen) : rest >> 32), thread);
      ++finished;
      seen = bounds.load(std::memory_order_relaxed);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::work(int thread) {
  const FloatMode mode;
  for (uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return round_.load() != seen; })) round_.wait(seen);
    seen = round_.load();
    drain(thread);
  }
}

}  // namespace logprobe
