#include "ceilings.h"

#include <chrono>

namespace logprobe {
namespace {

// The best of a few runs, in each of which work(thread) returns how much it did.
template <class Work>
double best_rate(Machine& machine, Work work) {
  const std::lock_guard lock(machine.pool.turn);
  std::vector<double> amounts(machine.pool.size());
  double best = 0;
  for (int run = 0; run < 7; ++run) {
    const auto start = std::chrono::steady_clock::now();
    machine.pool.run(machine.pool.size(), [&](int task, int) { amounts[task] = work(task); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, amounts[0] * machine.pool.size() / seconds.count());
  }
  return best;
}

}  // namespace

double operations_per_second(Machine& machine, Format format) {
  return best_rate(machine, [&](int) { return machine.kernels.multiply_add(format, 10'000'000); });
}

double bytes_per_second(Machine& machine) {
  const Region memory(1 << 30);  // Far more than any cache holds.
  const size_t share = memory.size() / sizeof(float) / machine.pool.size() / kLanes * kLanes;
  std::fill_n(memory.data<float>(), share * machine.pool.size(), 1.f);
  return best_rate(machine, [&](int task) {
    machine.kernels.read_through(memory.data<float>() + task * share, share);
    return double(share * sizeof(float));
  });
}

}  // namespace logprobe
