#include "linear.h"

namespace logprobe {

// Rows that pass over a panel while it is in the cache: enough to hide reading it from memory.
constexpr int kBlockRows = 96;

void linear(Machine& machine, std::span<const float* const> in, const Matrix& matrix, Rows out,
            Finish finish, int only_panel) {
  const Kernels& kernels = machine.kernels;
  const int rows = int(in.size());
  if (rows == 0) return;
  const int blocks = (rows + kBlockRows - 1) / kBlockRows;
  const int block_rows = int(round_up((rows + blocks - 1) / blocks, 6));
  const int first_panel = std::max(0, only_panel), panels = only_panel < 0 ? matrix.panels() : 1;
  const size_t element = matrix.format == Format::float32 ? 4 : kernels.bfloat16_operand_bytes;
  // An odd number of cache lines, so that rows fall into different cache sets.
  const size_t row_bytes = round_up(matrix.columns * element, 64) | 64;

  struct alignas(64) Scratch {
    int prepared_block;
    alignas(64) float sums[kBlockRows * kPanel];
    std::byte* operand() { return reinterpret_cast<std::byte*>(this + 1); }
  };
  machine.reserve_scratch(sizeof(Scratch) + block_rows * row_bytes);
  for (int thread = 0; thread < machine.pool.size(); ++thread) {
    machine.scratch<Scratch>(thread)->prepared_block = -1;
  }

  machine.pool.run(blocks * panels, [&](int task, int thread) {
    Scratch& scratch = *machine.scratch<Scratch>(thread);
    const int block = task / panels, panel = first_panel + task % panels;
    const int first = block * block_rows, count = std::min(block_rows, rows - first);
    if (count <= 0) return;
    // Each thread rounds the rows that it needs into its own cache, which saves a barrier.
    if (std::exchange(scratch.prepared_block, block) != block) {
      for (int row = 0; row < count; ++row) {
        kernels.prepare(matrix.format, in[first + row], matrix.columns,
                        scratch.operand() + row * row_bytes);
      }
    }
    kernels.multiply({matrix.format, scratch.operand(), row_bytes / element, count,
                      matrix.panel(panel), matrix.depth(), scratch.sums});
    const int column = panel * matrix.panel_outputs();
    kernels.finish(
        {scratch.sums, count, std::min(matrix.panel_outputs(), matrix.outputs() - column),
         matrix.panel_scales(panel), finish.bias, finish.addends ? finish.addends + first : nullptr,
         column, matrix.outputs(), finish.activation, matrix.gated, finish.accumulate,
         out[first] + (panel - first_panel) * matrix.panel_outputs(), out.stride});
  });
}

}  // namespace logprobe
