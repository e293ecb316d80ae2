// The one source file of the kernels. CMake compiles it for each instruction set, which STATM_ISA names.
#include "time_space.h"

#define STATM_QUOTE(name) #name
#define STATM_NAME(name) STATM_QUOTE(name)

namespace statm::STATM_ISA {

const Kernels kernels = {STATM_NAME(STATM_ISA), time_space_forward, time_space_backward};

}  // namespace statm::STATM_ISA
