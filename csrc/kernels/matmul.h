// out[rows, columns] = a[rows, inner] @ b[inner, columns] + bias, for the linear layers of a training step.
// torch hands float32 to MKL, which reaches half this rate on AMD processors and for few rows.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

// What follows a matmul's sums: the bias, the sum so far, the gate and the ReLU.
struct MatmulOutput {
  explicit MatmulOutput(const Matmul& args)
      : out(args.out.floats()),
        out_pitch(args.columns),
        bias(args.bias.floats()),
        gate(args.gate.floats()),
        accumulate(args.accumulate),
        with_relu(args.relu) {}

  // `sums` holds [rows, columns] of the output, from `row` and `column` on.
  STATM_INLINE void write(const float* sums, Index pitch, Index row, Index rows, Index column, Index columns) const {
    for (Index r = 0; r < rows; ++r) {
      const Index start = (row + r) * out_pitch + column;
      for_vectors(columns, [&](Index at, Index count) STATM_INLINED {
        Vec x = load(sums + r * pitch + at);
        if (bias) {
          x += load(bias + column + at, count);
        }
        if (accumulate) {
          x += load(out + start + at, count);
        }
        if (gate) {
          x = load(gate + start + at, count) <= 0.f ? Vec{} : x;
        }
        store(out + start + at, with_relu ? relu(x) : x, count);
      });
    }
  }

  float* out;
  Index out_pitch;
  const float *bias, *gate;
  bool accumulate, with_relu;
};

class MatmulWorker {
 public:
  // A panel of b stays in the first-level cache while a block of a passes over it.
  static constexpr Index kRows = 192;
  static constexpr Index kInner = 128;
  static constexpr Index kColumns = 64;

  MatmulWorker(const Matmul& args, Arena& arena)
      : args_(args),
        panel_(arena.take(kInner, kColumns)),
        block_(arena.take(args.a_transposed ? kInner : 0, kBlockPitch)),
        sums_(arena.take(smaller(kRows, args.rows), kColumns)) {}

  void compute(Index row, Index rows, Index column) {
    const Index columns = smaller(kColumns, args_.columns - column);
    const Index pitch = padded(columns);
    const Index a_pitch = args_.a.stride[0];
    const Index b_pitch = args_.b.stride[0];
    const float* a = args_.a.floats();
    const float* b = args_.b.floats();
    for (Index first = 0; first < args_.inner; first += kInner) {
      const Index inner = smaller(kInner, args_.inner - first);
      if (args_.b_transposed) {
        pack_transposed(panel_, b + column * b_pitch + first, b_pitch, columns, inner);
      } else {
        for (Index i = 0; i < inner; ++i) {
          pack_row(panel_ + i * pitch, b + (first + i) * b_pitch + column, columns);
        }
      }
      for (Index i = 0; args_.a_transposed && i < inner; ++i) {
        pack_row(block_ + i * kBlockPitch, a + (first + i) * a_pitch + row, rows);
      }
      const LeftOperand left =
          args_.a_transposed ? LeftOperand{.data = block_, .row_stride = 1, .inner_stride = kBlockPitch}
                             : LeftOperand{.data = a + row * a_pitch + first, .row_stride = a_pitch, .inner_stride = 1};
      SmallMatmul{.out = sums_,
                  .out_pitch = pitch,
                  .left = left,
                  .right = panel_,
                  .right_pitch = pitch,
                  .rows = rows,
                  .inner = inner,
                  .columns = pitch,
                  .accumulate = first > 0}
          .compute();
    }
    MatmulOutput(args_).write(sums_, pitch, row, rows, column, columns);
  }

 private:
  static constexpr Index kBlockPitch = kRows + 16;  // off a power of two, to spread over the cache's sets

  const Matmul& args_;
  float* panel_;  // [kInner, kColumns] of b
  float* block_;  // [kInner, kRows] of a, if that is transposed
  float* sums_;   // [kRows, kColumns] of out
};

// With few rows, transposing b would cost more than the matmul. Here lanes run along the rows of both operands.
inline void matmul_by_dots(const Matmul& args) {
  constexpr int kRows = kLanes == 16 ? 4 : 2;
  constexpr int kColumns = kLanes / kRows;
  const int threads = threads_for(double(larger(args.rows, 4)) * args.inner * args.columns / 8, args.threads);
  parallel_for(
      divide_up(args.columns, kColumns), threads, [](Arena&) { return 0; },
      [&](int, Index task) {
        const Index column = task * kColumns;
        const Index columns = smaller(kColumns, args.columns - column);
        const Index ahead = kColumns * args.b.stride[0] * sizeof(float);
        const float *a[kRows], *b[kColumns];
        for (int c = 0; c < kColumns; ++c) {
          b[c] = args.b.floats() + (column + smaller(c, columns - 1)) * args.b.stride[0];
        }
        for (Index row = 0; row < args.rows; row += kRows) {
          for (int r = 0; r < kRows; ++r) {
            a[r] = args.a.floats() + smaller(row + r, args.rows - 1) * args.a.stride[0];
          }
          Vec sums[kLanes] = {};
          for_vectors(args.inner, [&](Index at, Index count) STATM_INLINED {
#pragma GCC unroll 4
            for (int c = 0; c < kColumns; ++c) {
              prefetch(b[c] + at, ahead);
              const Vec weights = load(b[c] + at, count);
#pragma GCC unroll 4
              for (int r = 0; r < kRows; ++r)
                sums[r * kColumns + c] = multiply_add(load(a[r] + at, count), weights, sums[r * kColumns + c]);
            }
          });
          float totals[2 * kLanes] = {};
          store(totals, sum_each([&](int i) STATM_INLINED { return sums[i]; }));
          MatmulOutput(args).write(totals, kColumns, row, smaller(kRows, args.rows - row), column, columns);
        }
      });
}

inline void matmul(const Matmul& args) {
  if (args.rows == 0 || args.columns == 0) {
    return;
  }
  if (args.b_transposed && !args.a_transposed && args.rows <= 48 && args.inner >= 4 * kLanes) {
    return matmul_by_dots(args);
  }
  prefer_huge_pages(args.out);
  const int threads = threads_for(double(args.rows) * args.inner * args.columns / 8, args.threads);
  const Index panels = divide_up(args.columns, MatmulWorker::kColumns);
  const Index blocks = larger(divide_up(args.rows, MatmulWorker::kRows), divide_up(threads, panels));
  const Index rows = divide_up(divide_up(args.rows, blocks), 6) * 6;  // whole tiles
  const auto make_worker = [&](Arena& arena) { return MatmulWorker(args, arena); };
  parallel_for(divide_up(args.rows, rows) * panels, threads, make_worker, [&](MatmulWorker& worker, Index task) {
    const Index row = task / panels * rows;
    worker.compute(row, smaller(rows, args.rows - row), task % panels * MatmulWorker::kColumns);
  });
}

}  // namespace statm::STATM_ISA
