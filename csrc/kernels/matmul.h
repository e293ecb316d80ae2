// The matrix products of a training step. torch hands float32 to MKL, which reaches half this rate on AMD processors
// and for few rows.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

class MatmulWorker {
 public:
  // A panel of b stays in the first-level cache while a block of a passes over it.
  static constexpr Index kRows = 192, kInner = 128, kColumns = 64;

  MatmulWorker(const Matmul& m, Arena& arena)
      : m_(m),
        panel_(arena.take(kInner, kColumns)),
        block_(arena.take(m.a_transposed ? kInner : 0, kBlockPitch)),
        sums_(arena.take(smaller(kRows, m.rows), kColumns)) {}

  void compute(Index row, Index rows, Index column) {
    const Index columns = smaller(kColumns, m_.columns - column), pitch = padded(columns);
    const Index a_pitch = m_.a.stride[0], b_pitch = m_.b.stride[0];
    const float *a = m_.a.floats(), *b = m_.b.floats(), *bias = m_.bias.floats();
    for (Index first = 0; first < m_.inner; first += kInner) {
      const Index inner = smaller(kInner, m_.inner - first);
      if (m_.b_transposed) pack_transposed(panel_, b + column * b_pitch + first, b_pitch, columns, inner);
      else for (Index i = 0; i < inner; ++i) pack_row(panel_ + i * pitch, b + (first + i) * b_pitch + column, columns);
      for (Index i = 0; m_.a_transposed && i < inner; ++i) pack_row(block_ + i * kBlockPitch, a + (first + i) * a_pitch + row, rows);
      const Factor left = m_.a_transposed ? Factor{block_, 1, kBlockPitch} : Factor{a + row * a_pitch + first, a_pitch, 1};
      Product{sums_, pitch, left, panel_, pitch, rows, inner, pitch, first > 0}.compute();
    }
    const bool adds = m_.adds, rectifies = m_.relu;
    for (Index r = 0; r < rows; ++r) {
      float* const out = m_.out.floats() + (row + r) * m_.columns + column;
      const float* const sums = sums_ + r * pitch;
      for_vectors(columns, [&](Index at, Index count) STATM_INLINED {
        Vec x = load(sums + at);
        if (bias) x += load(bias + column + at, count);
        if (adds) x += load(out + at, count);
        store(out + at, rectifies ? relu(x) : x, count);
      });
    }
  }

 private:
  static constexpr Index kBlockPitch = kRows + 16;  // off a power of two, to spread over the cache's sets

  const Matmul& m_;
  float *panel_, *block_, *sums_;
};

// With few rows, transposing b would cost more than the product. Here lanes run along the rows of both factors.
inline void matmul_by_dots(const Matmul& m) {
  constexpr int kRows = kLanes == 16 ? 4 : 2, kColumns = kLanes / kRows;
  const int threads = threads_for(double(larger(m.rows, 4)) * m.inner * m.columns / 8, m.threads);
  parallel_for(divide_up(m.columns, kColumns), threads, [](Arena&) { return 0; }, [&](int, Index task) {
    const Index column = task * kColumns, columns = smaller(kColumns, m.columns - column), ahead = kColumns * m.b.stride[0] * sizeof(float);
    const float *a[kRows], *b[kColumns];
    for (int c = 0; c < kColumns; ++c) b[c] = m.b.floats() + (column + smaller(c, columns - 1)) * m.b.stride[0];
    const Vec bias = m.bias ? load(m.bias.floats() + column, columns) : Vec{};
    for (Index row = 0; row < m.rows; row += kRows) {
      for (int r = 0; r < kRows; ++r) a[r] = m.a.floats() + smaller(row + r, m.rows - 1) * m.a.stride[0];
      Vec sums[kLanes] = {};
      for_vectors(m.inner, [&](Index at, Index count) STATM_INLINED {
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) {
          prefetch(b[c] + at, ahead);
          const Vec weights = load(b[c] + at, count);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r) sums[r * kColumns + c] = multiply_add(load(a[r] + at, count), weights, sums[r * kColumns + c]);
        }
      });
      float totals[2 * kLanes] = {};
      store(totals, sum_each([&](int i) STATM_INLINED { return sums[i]; }));
      for (Index r = 0; r < smaller(kRows, m.rows - row); ++r) {
        float* const out = m.out.floats() + (row + r) * m.columns + column;
        const Vec x = load(totals + r * kColumns) + bias + (m.adds ? load(out, columns) : Vec{});
        store(out, m.relu ? relu(x) : x, columns);
      }
    }
  });
}

inline void matmul(const Matmul& m) {
  if (m.rows == 0 || m.columns == 0) return;
  if (m.b_transposed && !m.a_transposed && m.rows <= 48 && m.inner >= 4 * kLanes) return matmul_by_dots(m);
  prefer_huge_pages(m.out);
  const int threads = threads_for(double(m.rows) * m.inner * m.columns / 8, m.threads);
  const Index panels = divide_up(m.columns, MatmulWorker::kColumns);
  const Index blocks = larger(divide_up(m.rows, MatmulWorker::kRows), divide_up(threads, panels));
  const Index rows = divide_up(divide_up(m.rows, blocks), 6) * 6;  // whole tiles
  const auto make_worker = [&](Arena& arena) { return MatmulWorker(m, arena); };
  parallel_for(divide_up(m.rows, rows) * panels, threads, make_worker, [&](MatmulWorker& worker, Index task) {
    const Index row = task / panels * rows;
    worker.compute(row, smaller(rows, m.rows - row), task % panels * MatmulWorker::kColumns);
  });
}

}  // namespace statm::STATM_ISA
