// A GRU's gates, from its two matrix products. Their columns are the reset gate, the update gate and the candidate.
#pragma once

#include "../kernels.h"
#include "parallel.h"

namespace statm::STATM_ISA {

STATM_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp2_negative((x < 0.f ? x : -x) * 1.44269504f);
  return (x < 0.f ? small : splat(1.f)) / (1.f + small);
}

template <bool kBackward>
void gru(const Gru& g) {
  const Index dim = g.dim;
  parallel_for(g.rows, threads_for(16. * g.rows * dim, g.threads), [](Arena&) { return 0; }, [&](int, Index row) {
    for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
      const auto cell = [&](const Tensor& rows, Index block = 0) { return rows.floats() + row * rows.stride[0] + block * dim + at; };
      const Vec reset = sigmoid(load(cell(g.given), count) + load(cell(g.held), count));
      const Vec update = sigmoid(load(cell(g.given, 1), count) + load(cell(g.held, 1), count));
      const Vec held = load(cell(g.held, 2), count) + load(g.candidate_bias.floats() + at, count);
      const Vec candidate = 2.f * sigmoid(2.f * (load(cell(g.given, 2), count) + reset * held)) - 1.f;
      const Vec change = load(cell(g.state), count) - candidate;
      if (!kBackward) return store(cell(g.out), candidate + update * change, count);
      const Vec grad = load(cell(g.out), count), d_candidate = grad * (1.f - update) * (1.f - candidate * candidate);
      for (const Tensor* each : {&g.d_given, &g.d_held}) {
        store(cell(*each), d_candidate * held * reset * (1.f - reset), count);
        store(cell(*each, 1), grad * change * update * (1.f - update), count);
      }
      store(cell(g.d_given, 2), d_candidate, count);
      store(cell(g.d_held, 2), d_candidate * reset, count);
      store(cell(g.d_state), grad * update, count);
    });
  });
}

}  // namespace statm::STATM_ISA
