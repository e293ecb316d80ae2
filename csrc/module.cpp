// The Python module: checks arguments, picks the instruction set and releases the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

// Fastest first.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found;
#ifdef STATM_X86
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    found.push_back(&avx512::kernels);
  if (has_avx2) found.push_back(&avx2::kernels);
#endif
  found.push_back(&portable::kernels);
  return found;
}

std::atomic<const Kernels*> active;

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported()) names.emplace_back(kernels->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* kernels : supported())
    if (name == kernels->name) return active.store(kernels);
  Arguments::fail(name.c_str(), "is not an instruction set of this processor");
}

TimeSpace read_time_space(Arguments& in, bool all_slots, float scale, std::uint32_t threshold, float gain, int threads) {
  constexpr Index any = Arguments::kAny;
  TimeSpace a{};
  a.q_time = in.optional_floats("q_time", {any, any, any, any});
  const Index* t = a.q_time.shape;
  a.keys = in.floats("keys", {t[0], any, t[1], t[2], t[3]}, a.q_time.present);
  a.length = a.keys.shape[1];
  a.values = in.floats("values", {t[0], a.length, t[1], t[2], t[3]}, a.q_time.present);
  a.q = a.q_time ? in.optional_floats("q", {t[0], t[1], t[2], t[3]}) : in.floats("q", {any, any, any, any}, true);
  const Tensor& query = a.q_time ? a.q_time : a.q;
  a.batch = query.shape[0], a.slots = query.shape[1], a.heads = query.shape[2], a.width = query.shape[3];
  a.k = in.floats("k", {a.batch, a.slots, a.heads, a.width}, a.q.present);
  a.v = in.floats("v", {a.batch, a.slots, a.heads, a.width}, a.q.present);
  a.age_keys = in.optional_floats("age_keys", {a.length, a.heads, a.width});
  a.age_values = in.optional_floats("age_values", {a.length, a.heads, a.width});
  a.counts = in.optional("count", {a.batch}, {Dtype::Int64, Dtype::Int32});
  a.slot_mask = in.optional("slot_mask", {a.batch, a.slots}, {Dtype::Bool});
  a.dropout = in.dropout(threshold, gain);
  a.dtype = query.dtype, a.all_slots = all_slots, a.scale = scale, a.threads = std::max(threads, 1);
  return a;
}

void time_space_forward(const py::list& tensors, bool all_slots, float scale, std::uint32_t threshold, float gain,
                        bool separate, int threads) {
  Arguments in(tensors);
  const TimeSpace a = read_time_space(in, all_slots, scale, threshold, gain, threads);
  if (separate && !(a.q_time && a.q)) Arguments::fail("separate", "needs both branches");
  const Arguments::Shape frame = {a.batch, a.slots, a.heads, a.width};
  TimeSpaceOutputs outputs{in.output("out", frame, true), {}};
  if (separate) outputs.out_space = in.output("out_space", frame, true);
  py::gil_scoped_release release;
  active.load()->time_space_forward(a, outputs);
}

void time_space_backward(const py::list& tensors, bool all_slots, float scale, std::uint32_t threshold, float gain,
                         bool separate, int threads) {
  Arguments in(tensors);
  const TimeSpace a = read_time_space(in, all_slots, scale, threshold, gain, threads);
  const Arguments::Shape frame = {a.batch, a.slots, a.heads, a.width};
  const Arguments::Shape ring = {a.batch, a.length, a.slots, a.heads, a.width}, table = {a.length, a.heads, a.width};
  TimeSpaceGrads d;
  d.time = in.floats("d_out", frame, true);
  d.space = separate ? in.floats("d_out_space", frame, true) : d.time;
  d.q_time = in.output("d_q_time", frame, a.q_time.present);
  d.keys = in.output("d_keys", ring, a.q_time.present);
  d.values = in.output("d_values", ring, a.q_time.present);
  d.q = in.output("d_q", frame, a.q.present);
  d.k = in.output("d_k", frame, a.q.present);
  d.v = in.output("d_v", frame, a.q.present);
  d.age_keys = in.output("d_age_keys", table, a.age_keys.present);
  d.age_values = in.output("d_age_values", table, a.age_values.present);
  py::gil_scoped_release release;
  active.load()->time_space_backward(a, d);
}

}  // namespace
}  // namespace statm

PYBIND11_MODULE(_cpu, module) {
  using namespace statm;
  active = supported().front();
  module.doc() = "The CPU kernels. Tensors arrive as a list of DLPack capsules.";
  module.def("instruction_set", [] { return active.load()->name; });
  module.def("instruction_sets", &instruction_sets);
  module.def("use_instruction_set", &use_instruction_set);
  module.def("time_space_forward", &time_space_forward);
  module.def("time_space_backward", &time_space_backward);
}
