// out = the sum over branches of layer_norm(x + y + bias), all [rows, D]; and its gradients.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

// Writes the centred x + y + bias of one row, and returns its inverse standard deviation.
STATM_INLINE float centre_row(float* centred, const ResidualNorm& args, const ResidualNorm::Branch& branch, Index row) {
  const Index dim = args.dim;
  const float* x = args.x.floats() + row * dim;
  const float* y = branch.y.floats() + row * dim;
  const float* bias = branch.bias.floats();
  Vec sum{}, squares{};
  for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
    const Vec value = load(x + at, count) + load(y + at, count) + load(bias + at, count);
    store(centred + at, value);
    sum += value;
  });
  const float mean = sum_lanes(sum) / dim;
  for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
    const Vec value = first_lanes(load(centred + at) - mean, count);
    store(centred + at, value);
    squares = multiply_add(value, value, squares);
  });
  return 1 / __builtin_sqrtf(sum_lanes(squares) / dim + args.eps);
}

inline void norm_forward(const ResidualNorm& args) {
  prefer_huge_pages(args.out);
  const Index dim = args.dim;
  const int threads = threads_for(8. * args.rows * dim * args.branches, args.threads);
  parallel_for(
      args.rows, threads, [&](Arena& arena) { return arena.take(padded(dim)); },
      [&](float* centred, Index row) {
        float* const out = args.out.floats() + row * dim;
        for (int branch = 0; branch < args.branches; ++branch) {
          const float inverse = centre_row(centred, args, args.branch[branch], row);
          const float* norm_weight = args.branch[branch].norm_weight.floats();
          const float* norm_bias = args.branch[branch].norm_bias.floats();
          for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
            const Vec value =
                multiply_add(load(centred + at) * inverse, load(norm_weight + at, count), load(norm_bias + at, count));
            store(out + at, branch ? value + load(out + at, count) : value, count);
          });
        }
      });
}

// A task is one row of `partial`, [parts, branches * 3, D]: its rows' share of the gradients of the three vectors.
inline void norm_backward(const ResidualNorm& args) {
  for (const Tensor* output : {&args.grad_x, &args.branch[0].grad_y, &args.branch[1].grad_y}) {
    prefer_huge_pages(*output);
  }
  const Index dim = args.dim;
  const Index pitch = padded(dim);
  const Index parts = args.partial.shape[0];
  const Index sums_count = 3 * args.branches;
  const int threads = threads_for(16. * args.rows * dim * args.branches, args.threads);
  parallel_for(
      parts, threads, [&](Arena& arena) { return arena.take(7, pitch); },
      [&](float* centred, Index part) {
        float* const sums = centred + pitch;
        clear(sums, sums_count * pitch);
        for (Index row = args.rows * part / parts; row < args.rows * (part + 1) / parts; ++row) {
          const float* const grad_output = args.grad_output.floats() + row * dim;
          for (int branch = 0; branch < args.branches; ++branch) {
            const float inverse = centre_row(centred, args, args.branch[branch], row);
            const float* norm_weight = args.branch[branch].norm_weight.floats();
            float* grad_x = args.grad_x.floats() + row * dim;
            float* grad_y = args.branch[branch].grad_y.floats() + row * dim;
            Vec total{}, along{};
            for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
              const Vec grad_standardised = load(grad_output + at, count) * load(norm_weight + at, count);
              total += grad_standardised;
              along = multiply_add(grad_standardised, load(centred + at), along);
            });
            const float mean = sum_lanes(total) / dim;
            const float slope = sum_lanes(along) * inverse / dim;
            for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
              const Vec grad = load(grad_output + at, count);
              const Vec standardised = load(centred + at) * inverse;
              const Vec grad_sum = (grad * load(norm_weight + at, count) - mean - standardised * slope) * inverse;
              store(grad_y + at, grad_sum, count);
              store(grad_x + at, branch ? grad_sum + load(grad_x + at, count) : grad_sum, count);
              float* sum = sums + 3 * branch * pitch + at;
              for (const Vec& share : {grad_sum, grad * standardised, grad}) {
                store(sum, load(sum) + share);
                sum += pitch;
              }
            });
          }
        }
        for (Index i = 0; i < sums_count; ++i) {
          unpack_row(args.partial.floats() + (part * sums_count + i) * dim, sums + i * pitch, dim);
        }
      });
}

}  // namespace statm::STATM_ISA
