// What the module asks of the kernels, which are compiled once for each instruction set.
#pragma once

#include "tensor.h"

namespace statm {

// The tensors are those of `statm_kernels.ops.time_space`, already checked against these sizes.
struct TimeSpace {
  Index batch, length, slots, heads, width;
  Dtype dtype;
  bool all_slots;
  Index window;
  float scale;
  int threads;
  Dropout dropout;
  Tensor q_time, keys, values, q, k, v, age_keys, age_values, counts, slot_mask;
};

struct TimeSpaceOutputs {
  Tensor out, out_space;  // without `out_space`, `out` takes the sum
};

struct TimeSpaceGrads {
  Tensor time, space;  // incoming
  Tensor q_time, keys, values, q, k, v, age_keys, age_values;
};

// A training step's attention, which also adds the frame `k_time`, `v_time` to a copy of the old ring.
struct Append {
  Tensor k_time, v_time, old_keys, old_values, old_counts;
};

struct AppendGrads {
  Tensor later_keys, later_values;  // incoming, of the new ring
  Tensor k_time, v_time;
};

// out = a x b, [rows, columns], where either factor may be stored transposed.
struct Matmul {
  Index rows, inner, columns;
  bool a_transposed, b_transposed, adds, relu;
  int threads;
  Tensor a, b, bias, out;
};

// The sum over branches of LN(x + y + bias).
struct ResidualNorm {
  struct Branch {
    Tensor y, bias, gain, shift, d_y;
  };
  Index rows, width;
  int branches, threads;
  float eps;
  Tensor x, out, d_out, d_x, partial;
  Branch branch[2];
};

// The block in inference. `attention` holds the sizes, the ring, the count and the mask.
struct Rollout {
  struct Pair {
    Tensor weight, bias;
  };
  TimeSpace attention;
  Index frames, steps, dim, hidden;
  bool pre_norm, single_residual;
  float eps;
  Tensor clip, out;
  Pair in, space, time, up, down, space_norm, mlp_norm, time_norm, memory_norm;
};

// The tensors are those of `statm_kernels.ops.slot`.
struct Slots {
  Index batch, slots, positions, width;
  Dtype dtype;
  float scale, weight_epsilon, total_epsilon, norm_eps;
  int threads;
  Tensor q, k, v, norm_weight, norm_bias, slot_mask;
  Tensor out, masks, kept;  // in the backward pass, `out` and `masks` are their incoming gradients
  Tensor d_q, d_k, d_v, d_norm_weight, d_norm_bias;
};

struct Gru {
  Index rows, dim;
  int threads;
  Tensor state, given, held, candidate_bias;
  Tensor out;  // in the backward pass, its incoming gradient
  Tensor d_state, d_given, d_held;
};

// The tensors are those of `statm_kernels.ops.ragged`.
struct Ragged {
  Index groups, heads, width, most_keys;
  Dtype dtype;
  float scale;
  int threads;
  Dropout dropout;
  const Index *q_offsets, *k_offsets;
  Tensor q, k, v;
  Tensor out;  // in the backward pass, its incoming gradient
  Tensor d_q, d_k, d_v;
};

// Images are [B, H, W, C]. One of them may have twice the `height` and `width`; see kernels/convolution.h.
struct Convolution {
  Index height, width;
  bool relu;
  // Taps are [inputs, k, k, outputs]; or, for an input's gradient, [k, k, inputs, outputs] and read back to front.
  bool mirrored;
  int threads;
  // For the weights' gradients, `out` is its incoming gradient, and `taps` and `bias` take theirs.
  Tensor x, out, taps, bias;
  Tensor rectified, passed;  // the output of a ReLU, and the incoming gradient after it
};

// Images are [B, positions, C].
struct GroupNorm {
  float eps;
  bool relu;
  int threads;
  Tensor x, gain, shift, residual;
  Tensor statistics;  // [B, groups, 2]: the mean, and one over the deviation
  Tensor out;  // in the backward pass, its incoming gradient
  Tensor d_x, partial;  // [B, 2, C]: each image's share of the gradients of gain and shift
};

// The tensors are those of `statm_kernels.ops.readout`.
struct Readout {
  Index positions, width, outputs, spans;
  Dtype dtype;
  int threads;
  Tensor x, shift, weight, bias;
  Tensor out;  // in the backward pass, its incoming gradient
  Tensor d_x, partial;
};

struct Kernels {
  const char* name;
  void (*time_space_forward)(const TimeSpace&, const TimeSpaceOutputs&);
  void (*time_space_backward)(const TimeSpace&, const TimeSpaceGrads&);
  void (*step_forward)(const TimeSpace&, const Append&, const TimeSpaceOutputs&);
  void (*step_backward)(const TimeSpace&, const TimeSpaceGrads&, const AppendGrads&);
  void (*matmul)(const Matmul&);
  void (*norm_forward)(const ResidualNorm&);
  void (*norm_backward)(const ResidualNorm&);
  void (*rollout)(const Rollout&);
  void (*slot_forward)(const Slots&);
  void (*slot_backward)(const Slots&);
  void (*gru_forward)(const Gru&);
  void (*gru_backward)(const Gru&);
  void (*ragged_forward)(const Ragged&);
  void (*ragged_backward)(const Ragged&);
  void (*transpose_matrix)(const Tensor& from, const Tensor& to, int threads);
  void (*convolve)(const Convolution&);
  void (*convolve_weight_grads)(const Convolution&);
  void (*group_norm_forward)(const GroupNorm&);
  void (*group_norm_backward)(const GroupNorm&);
  void (*readout_forward)(const Readout&);
  void (*readout_backward)(const Readout&);
};

const Kernels& active_kernels();

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }

}  // namespace statm
