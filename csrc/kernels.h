// What the module asks of the kernels, which are compiled once for each instruction set.
#pragma once

#include "tensor.h"

namespace statm {

// The tensors are those of `statm_kernels.ops.time_space`, already checked against these sizes.
struct TimeSpace {
  Index batch, length, slots, heads, width;
  Dtype dtype;
  bool all_slots;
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

struct Kernels {
  const char* name;
  void (*time_space_forward)(const TimeSpace&, const TimeSpaceOutputs&);
  void (*time_space_backward)(const TimeSpace&, const TimeSpaceGrads&);
};

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }

}  // namespace statm
