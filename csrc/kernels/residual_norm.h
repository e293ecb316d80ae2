// The sum over branches of LN(x + y + bias), and its gradients.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

// Writes the centred x + y + bias of one row, and returns one over its deviation.
STATM_INLINE float centre_row(float* centred, const ResidualNorm& n, const ResidualNorm::Branch& branch, Index row) {
  const Index width = n.width;
  const float *x = n.x.floats() + row * width, *y = branch.y.floats() + row * width, *bias = branch.bias.floats();
  Vec sum{}, squares{};
  for_vectors(width, [&](Index at, Index count) STATM_INLINED {
    const Vec value = load(x + at, count) + load(y + at, count) + load(bias + at, count);
    store(centred + at, value);
    sum += value;
  });
  const float mean = sum_lanes(sum) / width;
  for_vectors(width, [&](Index at, Index count) STATM_INLINED {
    const Vec value = first_lanes(load(centred + at) - mean, count);
    store(centred + at, value);
    squares = multiply_add(value, value, squares);
  });
  return 1 / __builtin_sqrtf(sum_lanes(squares) / width + n.eps);
}

inline void norm_forward(const ResidualNorm& n) {
  prefer_huge_pages(n.out);
  const Index width = n.width;
  const int threads = threads_for(8. * n.rows * width * n.branches, n.threads);
  parallel_for(n.rows, threads, [&](Arena& arena) { return arena.take(padded(width)); }, [&](float* centred, Index row) {
    float* const out = n.out.floats() + row * width;
    for (int b = 0; b < n.branches; ++b) {
      const float inverse = centre_row(centred, n, n.branch[b], row);
      const float *gain = n.branch[b].gain.floats(), *shift = n.branch[b].shift.floats();
      for_vectors(width, [&](Index at, Index count) STATM_INLINED {
        const Vec value = multiply_add(load(centred + at) * inverse, load(gain + at, count), load(shift + at, count));
        store(out + at, b ? value + load(out + at, count) : value, count);
      });
    }
  });
}

// A task is one row of `partial`, [parts, branches * 3, D]: its rows' share of the gradients of bias, gain and shift.
inline void norm_backward(const ResidualNorm& n) {
  for (const Tensor* output : {&n.d_x, &n.branch[0].d_y, &n.branch[1].d_y}) prefer_huge_pages(*output);
  const Index width = n.width, pitch = padded(width), parts = n.partial.shape[0], sums_count = 3 * n.branches;
  const int threads = threads_for(16. * n.rows * width * n.branches, n.threads);
  parallel_for(parts, threads, [&](Arena& arena) { return arena.take(7, pitch); }, [&](float* centred, Index part) {
    float* const sums = centred + pitch;
    clear(sums, sums_count * pitch);
    for (Index row = n.rows * part / parts; row < n.rows * (part + 1) / parts; ++row) {
      const float* const d_out = n.d_out.floats() + row * width;
      for (int b = 0; b < n.branches; ++b) {
        const float inverse = centre_row(centred, n, n.branch[b], row), *gain = n.branch[b].gain.floats();
        float *d_x = n.d_x.floats() + row * width, *d_y = n.branch[b].d_y.floats() + row * width;
        Vec total{}, along{};
        for_vectors(width, [&](Index at, Index count) STATM_INLINED {
          const Vec d_unit = load(d_out + at, count) * load(gain + at, count);
          total += d_unit;
          along = multiply_add(d_unit, load(centred + at), along);
        });
        const float mean = sum_lanes(total) / width, slope = sum_lanes(along) * inverse / width;
        for_vectors(width, [&](Index at, Index count) STATM_INLINED {
          const Vec grad = load(d_out + at, count), unit = load(centred + at) * inverse;
          const Vec d_sum = (grad * load(gain + at, count) - mean - unit * slope) * inverse;
          store(d_y + at, d_sum, count);
          store(d_x + at, b ? d_sum + load(d_x + at, count) : d_sum, count);
          float* sum = sums + 3 * b * pitch + at;
          for (const Vec& share : {d_sum, grad * unit, grad}) store(sum, load(sum) + share), sum += pitch;
        });
      }
    }
    for (Index i = 0; i < sums_count; ++i) unpack_row(n.partial.floats() + (part * sums_count + i) * width, sums + i * pitch, width);
  });
}

}  // namespace statm::STATM_ISA
