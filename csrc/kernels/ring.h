// Addressing for time-space attention.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace statm::STATM_ISA {

constexpr int kTime = 0, kSpace = 1;

struct Ring {
  Index length, filled, newest;

  // The spatial branch, seen as a ring.
  static Ring one_frame() { return {1, 1, 0}; }

  static Ring of(const TimeSpace& a, Index sample) {
    Index count = a.length;
    if (a.counts && a.counts.dtype == Dtype::Int64) count = static_cast<const std::int64_t*>(a.counts.data)[sample];
    if (a.counts && a.counts.dtype == Dtype::Int32) count = static_cast<const std::int32_t*>(a.counts.data)[sample];
    if (count <= 0 || a.length == 0) return {a.length, 0, 0};
    return {a.length, smaller(count, a.length), (count - 1) % a.length};
  }

  // Its own inverse: given an age, it returns the position.
  Index age(Index position) const { return position <= newest ? newest - position : newest - position + length; }
};

// One sample of a [B, N, H, E] frame or a [B, L, N, H, E] ring, or an [L, H, E] age table.
template <class T>
struct View {
  T* data = nullptr;
  Index frame_stride = 0, slot_stride = 0, head_stride = 0;

  View() = default;
  View(const Tensor& tensor, Index sample) {
    if (!tensor) return;
    const Index* stride = tensor.stride;
    data = static_cast<T*>(tensor.data) + (tensor.ndim > 3 ? sample * stride[0] : 0);
    frame_stride = tensor.ndim == 5 ? stride[1] : tensor.ndim == 3 ? stride[0] : 0;
    slot_stride = tensor.ndim > 3 ? stride[tensor.ndim - 3] : 0;
    head_stride = stride[tensor.ndim - 2];
  }

  T* row(Index frame, Index slot, Index head) const {
    return data + frame * frame_stride + slot * slot_stride + head * head_stride;
  }
};

// The inputs of one branch, for one sample.
template <class T>
struct Branch {
  int kind;
  Index sample;
  Ring ring;
  View<const T> query, keys, values, age_keys, age_values;

  static Branch time(const TimeSpace& a, Index b) {
    return {kTime, b, Ring::of(a, b), {a.q_time, b}, {a.keys, b}, {a.values, b}, {a.age_keys, b}, {a.age_values, b}};
  }
  static Branch space(const TimeSpace& a, Index b) {
    return {kSpace, b, Ring::one_frame(), {a.q, b}, {a.k, b}, {a.v, b}, {}, {}};
  }
};

template <class T>
struct BranchGrads {
  View<const T> out;
  View<T> query, keys, values;
};

}  // namespace statm::STATM_ISA
