// Checks the arguments of time-space attention.
#include <algorithm>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

TimeSpace read_time_space(Arguments& in, bool all_slots, float scale, std::uint32_t threshold, float gain,
                          Index window, int threads) {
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
  if (window < 0 || (window && (a.q_time || a.slot_mask))) Arguments::fail("window", "goes with q, k and v alone");
  a.window = window;
  a.dtype = query.dtype, a.all_slots = all_slots, a.scale = scale, a.threads = std::max(threads, 1);
  return a;
}

void time_space_forward(const py::tuple& tensors, bool all_slots, float scale, std::uint32_t threshold, float gain,
                        bool separate, Index window, int threads) {
  Arguments in(tensors);
  const TimeSpace a = read_time_space(in, all_slots, scale, threshold, gain, window, threads);
  if (separate && !(a.q_time && a.q)) Arguments::fail("separate", "needs both branches");
  const Arguments::Shape frame = {a.batch, a.slots, a.heads, a.width};
  TimeSpaceOutputs outputs{in.floats("out", frame, true), {}};
  if (separate) outputs.out_space = in.floats("out_space", frame, true);
  py::gil_scoped_release release;
  active_kernels().time_space_forward(a, outputs);
}

void time_space_backward(const py::tuple& tensors, bool all_slots, float scale, std::uint32_t threshold, float gain,
                         bool separate, Index window, int threads) {
  Arguments in(tensors);
  const TimeSpace a = read_time_space(in, all_slots, scale, threshold, gain, window, threads);
  const Arguments::Shape frame = {a.batch, a.slots, a.heads, a.width};
  const Arguments::Shape ring = {a.batch, a.length, a.slots, a.heads, a.width}, table = {a.length, a.heads, a.width};
  TimeSpaceGrads d;
  d.time = in.floats("d_out", frame, true);
  d.space = separate ? in.floats("d_out_space", frame, true) : d.time;
  d.q_time = in.floats("d_q_time", frame, a.q_time.present);
  d.keys = in.dense("d_keys", ring, a.q_time.present);
  d.values = in.dense("d_values", ring, a.q_time.present);
  d.q = in.floats("d_q", frame, a.q.present);
  d.k = in.floats("d_k", frame, a.q.present);
  d.v = in.floats("d_v", frame, a.q.present);
  d.age_keys = in.dense("d_age_keys", table, a.age_keys.present);
  d.age_values = in.dense("d_age_values", table, a.age_values.present);
  py::gil_scoped_release release;
  active_kernels().time_space_backward(a, d);
}

}  // namespace

void bind_time_space(py::module_& module) {
  module.def("time_space_forward", &time_space_forward);
  module.def("time_space_backward", &time_space_backward);
}

}  // namespace statm
