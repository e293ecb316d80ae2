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
#include "step.h"
#include "time_space.h"

#define STATM_QUOTE(name) #name
#define STATM_NAME(name) STATM_QUOTE(name)

namespace statm::STATM_ISA {

const Kernels kernels = {
    STATM_NAME(STATM_ISA), time_space_forward, time_space_backward, step_forward, step_backward, matmul,
    norm_forward, norm_backward, rollout, slot_forward, slot_backward, gru<false>, gru<true>,
    ragged<false>, ragged<true>, transpose_matrix, convolve, convolve_weight_grads,
    group_norm<false>, group_norm<true>, readout<false>, readout<true>,
};

}  // namespace statm::STATM_ISA
