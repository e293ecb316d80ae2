// The arguments of each kernel, and the table of kernels that is compiled once for each instruction set.
//
// Shapes: B batch, L ring capacity in frames, N slots, H heads, E head_dim, D dim, P positions, C channels.
// The files bind_*.cpp have checked every tensor against these sizes.
#pragma once

#include "tensor.h"

namespace statm {

// The block's input projection packs these, each of H * E columns.
enum Projection { kSpaceQuery, kSpaceKey, kSpaceValue, kTimeQuery, kTimeKey, kTimeValue, kProjections };

// Time-space attention, as in `statm_kernels.ops.time_space`. Either branch may be absent.
struct TimeSpace {
  Index batch, length, slots, heads, head_dim;
  Dtype dtype;
  bool all_slots;  // whether a slot attends to the past of every slot, or only to its own
  Index window;    // above 0, the spatial branch is causal: row i sees rows i - window + 1 to i
  float scale;
  int threads;
  Dropout dropout;
  Tensor q_time;                // [B, N, H, E]: the temporal branch's queries
  Tensor keys, values;          // [B, L, N, H, E]: the ring buffer of past frames
  Tensor q, k, v;               // [B, N, H, E]: the spatial branch
  Tensor age_keys, age_values;  // [L, H, E], optional: added to the ring's entries by their age
  Tensor counts;                // [B], optional: how many frames were ever written
  Tensor slot_mask;             // [B, N], optional: true for the slots that others may attend to
};

struct TimeSpaceOutputs {
  Tensor out;        // [B, N, H, E]: the temporal branch; without `out_space`, the sum of both
  Tensor out_space;  // [B, N, H, E], optional
};

struct TimeSpaceGrads {
  Tensor time, space;                                          // read: the gradients of the two branches' outputs
  Tensor q_time, keys, values, q, k, v, age_keys, age_values;  // written: those of the inputs
  bool ring_is_read_next = false;                              // whether its gradients should stay in the cache
};

// A training step's attention also adds a frame to a copy of the old ring.
struct Append {
  Tensor k_time, v_time;        // [B, N, H, E]: the new frame
  Tensor old_keys, old_values;  // [B, any length, N, H, E]; absent at the first step
  Tensor old_counts;            // [B]
};

struct AppendGrads {
  Tensor later_keys, later_values;  // read, optional: the new ring's gradients from later steps
  Tensor k_time, v_time;            // written
};

// out = a @ b + bias, in float32. `inner` is at least 1.
struct Matmul {
  Index rows, inner, columns;
  bool a_transposed, b_transposed;  // whether that operand is stored with its axes swapped
  bool accumulate;                  // add to what `out` holds
  bool relu;
  int threads;
  Tensor a;     // [rows, inner]
  Tensor b;     // [inner, columns]
  Tensor bias;  // [columns], optional
  Tensor gate;  // [rows, columns], optional, sparse only: `out` is zero where this is not above zero
  Tensor out;   // [rows, columns]
};

// out = the sum over one or two branches of layer_norm(x + y + bias).
struct ResidualNorm {
  struct Branch {
    Tensor y, grad_y;                     // [rows, D]
    Tensor bias, norm_weight, norm_bias;  // [D]
  };
  Index rows, dim;
  int branches, threads;
  float eps;
  Tensor x, out, grad_output, grad_x;  // [rows, D]
  Tensor partial;  // [parts, branches * 3, D]: partial sums of the gradients of bias, norm_weight and norm_bias
  Branch branch[2];
};

// The STATM block in inference: it reads a clip, then feeds on its own predictions.
struct Rollout {
  struct Layer {
    Tensor weight, bias;
  };
  TimeSpace attention;  // the sizes, the mask, and the ring and counts, which are updated in place
  Index frames, steps, dim, hidden;
  bool pre_norm, single_residual;
  float eps;
  Tensor clip;  // [B, frames, N, D]
  Tensor out;   // [B, steps, N, D]
  Layer in_proj, space_out, time_out, mlp_in, mlp_out;
  Layer space_norm, mlp_norm, time_norm, memory_norm;
};

// Slot attention, as in `statm_kernels.ops.slot`.
struct Slots {
  Index batch, slots, positions, dim;
  Dtype dtype;
  float scale;
  float weight_epsilon;  // added to each attention weight
  float total_epsilon;   // added to each slot's sum of weights
  float norm_eps;
  int threads;
  Tensor q, grad_q;             // [B, N, D]
  Tensor k, v, grad_k, grad_v;  // [B, P, D]; without `v`, the keys are also the values
  Tensor norm_weight, norm_bias, grad_norm_weight, grad_norm_bias;  // [D], optional: a layer norm of `k`
  Tensor slot_mask;          // [B, N], optional: true for the slots that take part
  Tensor out, grad_output;   // [B, N, D]
  Tensor masks, grad_masks;  // [B, N, P], optional: the softmax over slots
  Tensor saved;  // [B, N, D + 1]: each slot's mean before the norm's weight and bias, then its sum of weights
};

// A GRU cell after its two matmuls.
struct Gru {
  Index rows, dim;
  int threads;
  Tensor state, grad_state;                // [rows, D]
  Tensor input_gates, grad_input_gates;    // [rows, 3 * D]: the input's projection
  Tensor hidden_gates, grad_hidden_gates;  // [rows, 3 * D]: the state's projection
  Tensor candidate_bias;                   // [D]
  Tensor out, grad_output;                 // [rows, D]
};

// Attention within groups of unequal size, as in `statm_kernels.ops.ragged`.
struct Ragged {
  Index groups, heads, head_dim, max_keys;
  Dtype dtype;
  float scale;
  int threads;
  Dropout dropout;
  const Index *q_offsets, *k_offsets;  // [groups + 1]: the row at which each group starts
  Tensor q, grad_q, out, grad_output;  // [queries, H, E]
  Tensor k, v, grad_k, grad_v;         // [keys, H, E]
};

// A 3x3 or 5x5 convolution of channels-last images. `x` or `out` may have twice the `height` and `width`;
// see kernels/convolution.h.
//
// `convolve_weight_grads` reads the output's gradient from `out`, and writes gradients to `weight` and `bias`.
struct Convolution {
  Index height, width;
  bool relu;
  bool mirrored;  // for the input's gradient: `weight` is [k, k, inputs, outputs], and is read back to front
  int threads;
  Tensor x;              // [B, height, width, inputs]
  Tensor out;            // [B, height, width, outputs]
  Tensor weight;         // [inputs, k, k, outputs]
  Tensor bias;           // [outputs]
  Tensor relu_output;    // optional: the forward pass's output, if it had a ReLU
  Tensor grad_pre_relu;  // written if so: the output's gradient, taken back through that ReLU
};

// out = group_norm(x) + residual, then an optional ReLU.
struct GroupNorm {
  float eps;
  bool relu;
  int threads;
  Tensor x, grad_x, out, grad_output;  // [B, P, C]
  Tensor residual;                     // [B, P, C], optional
  Tensor weight, bias;                 // [C]
  Tensor statistics;                   // [B, groups, 2]: the mean and the inverse standard deviation
  Tensor partial;                      // [B, 2, C]: each image's share of the gradients of weight and bias
};

// out = linear(relu(x + input_bias)), as in `statm_kernels.ops.readout`.
struct Readout {
  Index positions, channels, outputs;
  Index spans;  // tasks per image
  Dtype dtype;
  int threads;
  Tensor x, grad_x;         // [B, P, C]
  Tensor input_bias;        // [C]
  Tensor weight;            // [outputs, C]
  Tensor bias;              // [outputs]
  Tensor out, grad_output;  // [B, outputs, P]
  Tensor partial;           // [B * spans, outputs + 1, C]: partial sums of the gradients of weight, then of input_bias
};

struct Kernels {
  const char* name;
  void (*time_space_forward)(const TimeSpace&, const TimeSpaceOutputs&);
  void (*time_space_backward)(const TimeSpace&, const TimeSpaceGrads&);
  void (*step_forward)(const TimeSpace&, const Append&, const TimeSpaceOutputs&);
  void (*step_backward)(const TimeSpace&, const TimeSpaceGrads&, const AppendGrads&);
  void (*matmul)(const Matmul&);
  void (*sparse_matmul)(const Matmul&);  // skips the zeros of `a`; `b` is not transposed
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

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace statm
