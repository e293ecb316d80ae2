// Softmax with dropout, and its gradient, on [keys, queries] matrices. A lane is a query, so no lanes need summing.
#pragma once

#include "simd.h"

namespace statm::STATM_ISA {

// The hash of the reference's dropout, on a number or a vector of them.
template <class T>
STATM_INLINE T mix(T x) {
  x = (x ^ x >> 16) * 0x21F0AAADu;
  x = (x ^ x >> 15) * 0x735A2D97u;
  return x ^ x >> 15;
}

STATM_INLINE std::uint32_t dropout_row_key(const Dropout& dropout, Index row) {
  return mix(mix(std::uint32_t(row) ^ dropout.seed[0]) + dropout.seed[1]);
}

struct Softmax {
  float* weights;       // the scores q . k, until `forward` or `backward` has run
  Index keys, queries;  // the queries are padded
  float scale;
  const Dropout& dropout;
  const std::uint32_t* row_keys;  // for dropout: of each query
  const Index* key_numbers;       // for dropout: of each key, if that is not its row
  int branch;                     // for dropout: kTime or kSpace
  Index window = 0;               // above 0, query i sees only keys i - window + 1 to i

  void forward() const {
    for (Index query = 0; query < queries; query += kLanes) {
      const Vec inverse_total = exponentiate(query);
      for (Index key = 0, at = query; key < keys; ++key, at += queries) {
        store(weights + at, load(weights + at) * inverse_total * dropout_scale(key, query));
      }
    }
  }

  // Also turns `grads` from the gradient of the weights into that of the scores.
  void backward(float* grads) const {
    for (Index query = 0; query < queries; query += kLanes) {
      const Vec inverse_total = exponentiate(query);
      Vec mean{};
      for (Index key = 0, at = query; key < keys; ++key, at += queries) {
        const Vec weight = load(weights + at) * inverse_total;
        store(weights + at, weight);
        mean = multiply_add(weight * dropout_scale(key, query), load(grads + at), mean);
      }
      for (Index key = 0, at = query; key < keys; ++key, at += queries) {
        const Vec weight = load(weights + at);
        const Vec keep = dropout_scale(key, query);
        store(grads + at, weight * (load(grads + at) * keep - mean) * scale);
        store(weights + at, weight * keep);
      }
    }
  }

 private:
  // In base 2.
  STATM_INLINE Vec logit(Index key, Index query) const {
    const Vec x = load(weights + key * queries + query) * (scale * 1.44269504f);
    if (!window) {
      return x;
    }
    const Bits distance = lane_numbers() + std::uint32_t(query - key);  // huge for a later key
    return distance < std::uint32_t(smaller(window, keys)) ? x : splat(-__builtin_inff());
  }

  // Stores exp(logit - max) in `weights`, and returns one over their sum.
  STATM_INLINE Vec exponentiate(Index query) const {
    Vec max_logit = splat(-__builtin_inff());
    Vec total{};
    for (Index key = 0; key < keys; ++key) {
      max_logit = maximum(max_logit, logit(key, query));
    }
    for (Index key = 0, at = query; key < keys; ++key, at += queries) {
      const Vec weight = exp2_negative(logit(key, query) - max_logit);
      store(weights + at, weight);
      total += weight;
    }
    return 1.f / total;
  }

  // 0 for a dropped weight, and 1 / (1 - p) for the others.
  STATM_INLINE Vec dropout_scale(Index key, Index query) const {
    if (!dropout.active) {
      return splat(1);
    }
    const auto column = std::uint32_t(2 * (key_numbers ? key_numbers[key] : key) + branch);
    const Bits hash = mix(read<Bits>(row_keys + query, kLanes) ^ mix(column)) >> 8;
    return hash >= dropout.threshold ? splat(dropout.keep_scale) : Vec{};
  }
};

}  // namespace statm::STATM_ISA
