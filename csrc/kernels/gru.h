// A GRU cell's gates, from its two matmuls, each [rows, 3 * D]. The state and the output are [rows, D]:
//
//   reset, update = sigmoid(input + hidden)
//   candidate     = tanh(input + reset * (hidden + candidate_bias))
//   out           = candidate + update * (state - candidate)
#pragma once

#include "../kernels.h"
#include "parallel.h"

namespace statm::STATM_ISA {

STATM_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp2_negative((x < 0.f ? x : -x) * 1.44269504f);
  return (x < 0.f ? small : splat(1.f)) / (1.f + small);
}

template <bool kBackward>
void gru(const Gru& args) {
  enum Gate { kReset, kUpdate, kCandidate };
  const Index dim = args.dim;
  parallel_for(
      args.rows, threads_for(16. * args.rows * dim, args.threads), [](Arena&) { return 0; },
      [&](int, Index row) {
        for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
          const auto cell = [&](const Tensor& rows, Index gate = 0) {
            return rows.floats() + row * rows.stride[0] + gate * dim + at;
          };
          const Vec reset =
              sigmoid(load(cell(args.input_gates, kReset), count) + load(cell(args.hidden_gates, kReset), count));
          const Vec update =
              sigmoid(load(cell(args.input_gates, kUpdate), count) + load(cell(args.hidden_gates, kUpdate), count));
          const Vec hidden_candidate =
              load(cell(args.hidden_gates, kCandidate), count) + load(args.candidate_bias.floats() + at, count);
          const Vec candidate =
              2.f * sigmoid(2.f * (load(cell(args.input_gates, kCandidate), count) + reset * hidden_candidate)) - 1.f;
          const Vec change = load(cell(args.state), count) - candidate;
          if (!kBackward) {
            return store(cell(args.out), candidate + update * change, count);
          }
          const Vec grad = load(cell(args.grad_output), count);
          const Vec grad_candidate = grad * (1.f - update) * (1.f - candidate * candidate);
          for (const Tensor* each : {&args.grad_input_gates, &args.grad_hidden_gates}) {
            store(cell(*each, kReset), grad_candidate * hidden_candidate * reset * (1.f - reset), count);
            store(cell(*each, kUpdate), grad * change * update * (1.f - update), count);
          }
          store(cell(args.grad_input_gates, kCandidate), grad_candidate, count);
          store(cell(args.grad_hidden_gates, kCandidate), grad_candidate * reset, count);
          store(cell(args.grad_state), grad * update, count);
        });
      });
}

}  // namespace statm::STATM_ISA
