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

  // Block `index` of packed rows, seen as [B, N, H, E].
  Tensor block(Index index, Index batch, Index slots, Index heads, Index width) const {
    return {true, floats() + index * heads * width, dtype, 4, {batch, slots, heads, width}, {slots * stride[0], stride[0], width, 1}};
  }
};

struct Dropout {
  bool active = false;
  std::uint32_t seed[2] = {};
  std::uint32_t threshold = 0;
  float gain = 1;
};

}  // namespace statm
