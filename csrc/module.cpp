// The Python module: picks the instruction set. The files bind_*.cpp check each kernel's arguments.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <cstdlib>
#include <vector>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

// Fastest first.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> tables;
#ifdef STATM_X86
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    tables.push_back(&avx512::kernels);
  }
  if (has_avx2) {
    tables.push_back(&avx2::kernels);
  }
#endif
  tables.push_back(&portable::kernels);
  return tables;
}

// torch's own variable holds its kernels and compiled code to an older instruction set, and so ours too.
const Kernels* first_allowed() {
  const char* const limit = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string wanted = limit ? limit : "";
  for (const Kernels* kernels : supported()) {
    if (kernels->name == (wanted == "default" ? "portable" : wanted)) {
      return kernels;
    }
  }
  return supported().front();
}

std::atomic<const Kernels*> active;

// CMake gives the kernels and this file the same OpenMP flags. Without them, every kernel runs on one thread.
#ifdef _OPENMP
constexpr bool kHasOpenMP = true;
#else
constexpr bool kHasOpenMP = false;
#endif

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported()) {
    names.emplace_back(kernels->name);
  }
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* kernels : supported()) {
    if (name == kernels->name) {
      return active.store(kernels);
    }
  }
  Arguments::fail(name.c_str(), "is not an instruction set of this processor");
}

}  // namespace

const Kernels& active_kernels() { return *active.load(); }

void bind_time_space(py::module_&);
void bind_block(py::module_&);
void bind_slot(py::module_&);
void bind_ragged(py::module_&);
void bind_image(py::module_&);

}  // namespace statm

PYBIND11_MODULE(_cpu, module) {
  using namespace statm;
  Arguments::connect(py::module_::import("torch").attr("Tensor"));
  active = first_allowed();
  module.doc() = "The CPU kernels. Each takes a tuple of tensors, then its options.";
  module.attr("HAS_OPENMP") = kHasOpenMP;
  module.def("instruction_set", [] { return active.load()->name; });
  module.def("instruction_sets", &instruction_sets);
  module.def("use_instruction_set", &use_instruction_set);
  bind_time_space(module);
  bind_block(module);
  bind_slot(module);
  bind_ragged(module);
  bind_image(module);
}
