// `matmul` for a left operand that has been through a ReLU, forward or backward, so that half or more of it is zero.
// Each of its other entries adds a row of b to a row of the output, and a word of bits says which those are.
// That takes a load for every multiply-add, which a core keeps up only from its first-level cache.
#pragma once

#include "matmul.h"

namespace statm::STATM_ISA {

class SparseMatmulWorker {
 public:
  static constexpr int kVectors = 8;  // of sums in registers: enough to hide a multiply-add's latency
  static constexpr Index kColumns = kVectors * kLanes;
  static constexpr Index kInner = 64;  // the bits of a word. A panel of b, [kInner, kColumns], is at most 32 KB
  static constexpr Index kRows = 288;
  static constexpr Index kSpan = 2048;  // of the inner axis that is packed at once, which bounds the scratch memory

  SparseMatmulWorker(const Matmul& args, Index rows, Arena& arena)
      : args_(args),
        panel_(arena.take(kInner, kColumns)),
        sums_(arena.take(rows, kColumns)),
        entries_(arena.take(divide_up(smaller(kSpan, args.inner), kInner) * padded(rows), kInner)),
        nonzeros_(arena.take<std::uint64_t>(kSpan / kInner, rows)) {}

  void compute(Index row, Index rows) {
    for (Index begin = 0; begin < args_.inner; begin += kSpan) {
      const Index end = smaller(begin + kSpan, args_.inner);
      pack_block(row, rows, begin, end);
      MatmulOutput output(args_);
      output.accumulate |= begin > 0;
      if (end < args_.inner) {  // the sums are not complete yet
        output.bias = output.gate = nullptr;
        output.with_relu = false;
      }
      for (Index column = 0; column < args_.columns; column += kColumns) {
        const Index columns = smaller(kColumns, args_.columns - column);
        multiply(rows, begin, end, column, columns);
        output.write(sums_, kColumns, row, rows, column, columns);
      }
    }
  }

 private:
  // Copies rows of a in the order in which `multiply` reads them: by panel, and then by row.
  void pack_block(Index row, Index rows, Index begin, Index end) {
    const Index a_pitch = args_.a.stride[0];
    float* strip = entries_;
    std::uint64_t* nonzeros = nonzeros_;
    for (Index first = begin; first < end; first += kInner) {
      const Index inner = smaller(kInner, end - first);
      if (args_.a_transposed) {
        pack_transposed(strip, args_.a.floats() + first * a_pitch + row, a_pitch, inner, rows);
      }
      for (Index r = 0; r < rows; ++r, strip += padded(inner)) {
        if (!args_.a_transposed) {
          pack_row(strip, args_.a.floats() + (row + r) * a_pitch + first, inner);
        }
        std::uint64_t bits = 0;
        for (Index at = 0; at < inner; at += kLanes) {
          bits |= nonzero_lanes(load(strip + at)) << at;
        }
        *nonzeros++ = bits;
      }
    }
  }

  // A bit for each lane that is not zero, NaN among them.
  STATM_INLINE static std::uint64_t nonzero_lanes(Vec x) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(x, Vec{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__)
    return _mm256_movemask_ps(_mm256_cmp_ps(x, Vec{}, _CMP_NEQ_UQ));
#else
    return (x[0] != 0) | (x[1] != 0) << 1 | (x[2] != 0) << 2 | (x[3] != 0) << 3;
#endif
  }

  void pack_panel(Index first, Index inner, Index column, Index columns) {
    const Index b_pitch = args_.b.stride[0];
    for (Index i = 0; i < inner; ++i) {
      const float* const from = args_.b.floats() + (first + i) * b_pitch + column;
#pragma GCC unroll 8
      for (Index at = 0; at < kColumns; at += kLanes) {
        store(panel_ + i * kColumns + at, at < columns ? load(from + at, columns - at) : Vec{});
      }
    }
  }

  // Not inlined, so that the innermost loop has registers for all its pointers: it has no load to spare.
  __attribute__((noinline)) void multiply(Index rows, Index begin, Index end, Index column, Index columns) {
    const Index b_pitch = args_.b.stride[0];
    const float* const panel = panel_;
    const float* strip = entries_;
    const std::uint64_t* nonzeros = nonzeros_;
    for (Index first = begin; first < end; first += kInner) {
      const Index inner = smaller(kInner, end - first);
      pack_panel(first, inner, column, columns);
      const float* const corner = args_.b.floats() + first * b_pitch + column;
      for (Index r = 0; r < rows; ++r, strip += padded(inner)) {
        // Each row asks for two cache lines of the next panel.
        constexpr Index kPairs = kColumns / 32;
        if (r < kInner * kPairs) {
          const Index ahead = ((kInner + r / kPairs) * b_pitch + r % kPairs * 32) * sizeof(float);
          prefetch(corner, ahead);
          prefetch(corner, ahead + 64);
        }
        float* const row_sums = sums_ + r * kColumns;
        Vec sums[kVectors];
#pragma GCC unroll 8
        for (int c = 0; c < kVectors; ++c) {
          sums[c] = first > begin ? load(row_sums + c * kLanes) : Vec{};
        }
        for (std::uint64_t bits = *nonzeros++; bits; bits &= bits - 1) {
          const Index i = __builtin_ctzll(bits);
          const Vec entry = splat(strip[i]);
          const float* b = panel + i * kColumns;
          asm("" : "+r"(b));  // one address for all the loads, with no index to add in each
#pragma GCC unroll 8
          for (int c = 0; c < kVectors; ++c) {
            sums[c] = multiply_add(entry, load(b + c * kLanes), sums[c]);
          }
        }
#pragma GCC unroll 8
        for (int c = 0; c < kVectors; ++c) {
          store(row_sums + c * kLanes, sums[c]);
        }
      }
    }
  }

  const Matmul& args_;
  float* panel_;             // [kInner, kColumns] of b
  float* sums_;              // [rows, kColumns] of out
  float* entries_;           // [panels, rows, kInner] of a
  std::uint64_t* nonzeros_;  // [panels, rows]: a bit for each of those entries that is not zero
};

inline void sparse_matmul(const Matmul& args) {
  if (args.rows == 0 || args.columns == 0) {
    return;
  }
  prefer_huge_pages(args.out);
  const int threads = threads_for(double(args.rows) * args.inner * args.columns / 8, args.threads);
  const Index blocks = divide_up(args.rows, SparseMatmulWorker::kRows * threads) * threads;
  const Index rows = divide_up(args.rows, blocks);
  const auto make_worker = [&](Arena& arena) { return SparseMatmulWorker(args, rows, arena); };
  parallel_for(divide_up(args.rows, rows), threads, make_worker, [&](SparseMatmulWorker& worker, Index block) {
    worker.compute(block * rows, smaller(rows, args.rows - block * rows));
  });
}

}  // namespace statm::STATM_ISA
