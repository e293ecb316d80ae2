// Addressing for time-space attention. The memory is a ring buffer: frame t is at position t % length.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace statm::STATM_ISA {

constexpr int kTime = 0;
constexpr int kSpace = 1;

struct Ring {
  Index length;  // capacity, in frames
  Index filled;  // how many frames hold data
  Index newest;  // the position written last

  // The spatial branch, seen as a ring.
  static Ring one_frame() { return {.length = 1, .filled = 1, .newest = 0}; }

  static Ring of(const TimeSpace& args, Index sample) {
    Index count = args.length;
    if (args.counts && args.counts.dtype == Dtype::Int64) {
      count = static_cast<const std::int64_t*>(args.counts.data)[sample];
    }
    if (args.counts && args.counts.dtype == Dtype::Int32) {
      count = static_cast<const std::int32_t*>(args.counts.data)[sample];
    }
    if (count <= 0 || args.length == 0) {
      return {.length = args.length, .filled = 0, .newest = 0};
    }
    return {.length = args.length, .filled = smaller(count, args.length), .newest = (count - 1) % args.length};
  }

  // Its own inverse: given an age, it returns the position.
  Index age(Index position) const { return position <= newest ? newest - position : newest - position + length; }
};

// One sample of a [B, N, H, E] frame or a [B, L, N, H, E] ring, or an [L, H, E] age table.
template <class T>
struct View {
  T* data = nullptr;
  Index frame_stride = 0;
  Index slot_stride = 0;
  Index head_stride = 0;

  View() = default;
  View(const Tensor& tensor, Index sample) {
    if (!tensor) {
      return;
    }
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

  static Branch time(const TimeSpace& args, Index sample) {
    return {.kind = kTime,
            .sample = sample,
            .ring = Ring::of(args, sample),
            .query = {args.q_time, sample},
            .keys = {args.keys, sample},
            .values = {args.values, sample},
            .age_keys = {args.age_keys, sample},
            .age_values = {args.age_values, sample}};
  }
  static Branch space(const TimeSpace& args, Index sample) {
    return {.kind = kSpace,
            .sample = sample,
            .ring = Ring::one_frame(),
            .query = {args.q, sample},
            .keys = {args.k, sample},
            .values = {args.v, sample},
            .age_keys = {},
            .age_values = {}};
  }
};

template <class T>
struct BranchGrads {
  View<const T> grad_output;
  View<T> query, keys, values;
};

}  // namespace statm::STATM_ISA
