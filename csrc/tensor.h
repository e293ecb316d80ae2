// A tensor as the kernels see it. The module does not link against torch, so one build serves every version of it.
#pragma once

#include <cstdint>

namespace statm {

using Index = std::int64_t;

enum class Dtype { Float32, Float16, BFloat16, Int64, Int32, Bool };

// Strides are in elements, and the last one is 1. Where a tensor is optional, `present` says whether it was given.
struct Tensor {
  bool present = false;
  void* data = nullptr;
  Dtype dtype = Dtype::Float32;
  int ndim = 0;
  Index shape[5] = {};
  Index stride[5] = {};

  explicit operator bool() const { return present; }
  float* floats() const { return static_cast<float*>(data); }

  // Projection `index` of a [B * N, projections * H * E] matrix, seen as [B, N, H, E].
  Tensor block(Index index, Index batch, Index slots, Index heads, Index head_dim) const {
    return {.present = true,
            .data = floats() + index * heads * head_dim,
            .dtype = dtype,
            .ndim = 4,
            .shape = {batch, slots, heads, head_dim},
            .stride = {slots * stride[0], stride[0], head_dim, 1}};
  }
};

struct Dropout {
  bool active = false;
  std::uint32_t seed[2] = {};
  std::uint32_t threshold = 0;  // a weight is dropped if its 24-bit hash is below this
  float keep_scale = 1;         // 1 / (1 - p)
};

}  // namespace statm
