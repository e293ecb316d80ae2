// The one source file of the kernels. CMake compiles it for each instruction set, which STATM_ISA names.
#include "convolution.h"
#include "group_norm.h"
#include "gru.h"
#include "matmul.h"
#include "ragged.h"
#include "readout.h"
#include "residual_norm.h"
#include "rollout.h"
#include "slot_attention.h"
#include "sparse_matmul.h"
#include "step.h"
#include "time_space.h"

#define STATM_QUOTE(name) #name
#define STATM_NAME(name) STATM_QUOTE(name)

namespace statm::STATM_ISA {

const Kernels kernels = {
    .name = STATM_NAME(STATM_ISA),
    .time_space_forward = time_space_forward,
    .time_space_backward = time_space_backward,
    .step_forward = step_forward,
    .step_backward = step_backward,
    .matmul = matmul,
    .sparse_matmul = sparse_matmul,
    .norm_forward = norm_forward,
    .norm_backward = norm_backward,
    .rollout = rollout,
    .slot_forward = slot_forward,
    .slot_backward = slot_backward,
    .gru_forward = gru<false>,
    .gru_backward = gru<true>,
    .ragged_forward = ragged<false>,
    .ragged_backward = ragged<true>,
    .transpose_matrix = transpose_matrix,
    .convolve = convolve,
    .convolve_weight_grads = convolve_weight_grads,
    .group_norm_forward = group_norm<false>,
    .group_norm_backward = group_norm<true>,
    .readout_forward = readout<false>,
    .readout_backward = readout<true>,
};

}  // namespace statm::STATM_ISA
