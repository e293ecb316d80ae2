// Checks the arguments of time-space attention.
#include <algorithm>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

TimeSpace read_time_space(Arguments& in, bool all_slots, float scale, std::uint32_t threshold, float keep_scale,
                          Index window, int threads) {
  constexpr Index any = Arguments::kAny;
  TimeSpace args{};
  args.q_time = in.optional_floats("q_time", {any, any, any, any});
  const Index* shape = args.q_time.shape;
  args.keys = in.floats("keys", {shape[0], any, shape[1], shape[2], shape[3]}, args.q_time.present);
  args.length = args.keys.shape[1];
  args.values = in.floats("values", {shape[0], args.length, shape[1], shape[2], shape[3]}, args.q_time.present);
  args.q = args.q_time ? in.optional_floats("q", {shape[0], shape[1], shape[2], shape[3]})
                       : in.floats("q", {any, any, any, any}, true);
  const Tensor& query = args.q_time ? args.q_time : args.q;
  args.batch = query.shape[0];
  args.slots = query.shape[1];
  args.heads = query.shape[2];
  args.head_dim = query.shape[3];
  args.k = in.floats("k", {args.batch, args.slots, args.heads, args.head_dim}, args.q.present);
  args.v = in.floats("v", {args.batch, args.slots, args.heads, args.head_dim}, args.q.present);
  args.age_keys = in.optional_floats("age_keys", {args.length, args.heads, args.head_dim});
  args.age_values = in.optional_floats("age_values", {args.length, args.heads, args.head_dim});
  args.counts = in.optional("count", {args.batch}, {Dtype::Int64, Dtype::Int32});
  args.slot_mask = in.optional("slot_mask", {args.batch, args.slots}, {Dtype::Bool});
  args.dropout = in.dropout(threshold, keep_scale);
  if (window < 0 || (window && (args.q_time || args.slot_mask))) {
    Arguments::fail("window", "goes with q, k and v alone");
  }
  args.window = window;
  args.dtype = query.dtype;
  args.all_slots = all_slots;
  args.scale = scale;
  args.threads = std::max(threads, 1);
  return args;
}

void time_space_forward(const py::tuple& tensors, bool all_slots, float scale, std::uint32_t threshold,
                        float keep_scale, bool separate, Index window, int threads) {
  Arguments in(tensors);
  const TimeSpace args = read_time_space(in, all_slots, scale, threshold, keep_scale, window, threads);
  if (separate && !(args.q_time && args.q)) {
    Arguments::fail("separate", "needs both branches");
  }
  const Arguments::Shape frame = {args.batch, args.slots, args.heads, args.head_dim};
  TimeSpaceOutputs outputs{in.floats("out", frame, true), {}};
  if (separate) {
    outputs.out_space = in.floats("out_space", frame, true);
  }
  py::gil_scoped_release release;
  active_kernels().time_space_forward(args, outputs);
}

void time_space_backward(const py::tuple& tensors, bool all_slots, float scale, std::uint32_t threshold,
                         float keep_scale, bool separate, Index window, int threads) {
  Arguments in(tensors);
  const TimeSpace args = read_time_space(in, all_slots, scale, threshold, keep_scale, window, threads);
  const Arguments::Shape frame = {args.batch, args.slots, args.heads, args.head_dim};
  const Arguments::Shape ring = {args.batch, args.length, args.slots, args.heads, args.head_dim};
  const Arguments::Shape table = {args.length, args.heads, args.head_dim};
  TimeSpaceGrads grads;
  grads.time = in.floats("grad_output", frame, true);
  grads.space = separate ? in.floats("grad_out_space", frame, true) : grads.time;
  grads.q_time = in.floats("grad_q_time", frame, args.q_time.present);
  grads.keys = in.dense("grad_keys", ring, args.q_time.present);
  grads.values = in.dense("grad_values", ring, args.q_time.present);
  grads.q = in.floats("grad_q", frame, args.q.present);
  grads.k = in.floats("grad_k", frame, args.q.present);
  grads.v = in.floats("grad_v", frame, args.q.present);
  grads.age_keys = in.dense("grad_age_keys", table, args.age_keys.present);
  grads.age_values = in.dense("grad_age_values", table, args.age_values.present);
  py::gil_scoped_release release;
  active_kernels().time_space_backward(args, grads);
}

}  // namespace

void bind_time_space(py::module_& module) {
  module.def("time_space_forward", &time_space_forward);
  module.def("time_space_backward", &time_space_backward);
}

}  // namespace statm
