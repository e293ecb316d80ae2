// Checks the arguments of slot attention and its GRU.
#include <algorithm>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

template <bool kBackward>
void slot(const py::tuple& tensors, float scale, float weight_epsilon, float total_epsilon, float norm_eps,
          int threads) {
  constexpr Index any = Arguments::kAny;
  Arguments in(tensors);
  Slots args{};
  args.q = in.floats("q", {any, any, any});
  args.batch = args.q.shape[0];
  args.slots = args.q.shape[1];
  args.dim = args.q.shape[2];
  args.dtype = args.q.dtype;
  if (args.dim == 0) {
    Arguments::fail("q", "has an empty last axis");
  }
  args.k = in.floats("k", {args.batch, any, args.dim});
  args.positions = args.k.shape[1];
  const Arguments::Shape features = {args.batch, args.positions, args.dim};
  const Arguments::Shape slots = {args.batch, args.slots, args.dim};
  args.v = in.optional_floats("v", features);
  args.norm_weight =
      args.v ? in.floats("norm_weight", {args.dim}, false) : in.optional_floats("norm_weight", {args.dim});
  args.norm_bias = in.floats("norm_bias", {args.dim}, args.norm_weight.present);
  args.slot_mask = in.optional("slot_mask", {args.batch, args.slots}, {Dtype::Bool});
  (kBackward ? args.grad_output : args.out) = in.dense("out", slots);
  (kBackward ? args.grad_masks : args.masks) = in.optional_dense("masks", {args.batch, args.slots, args.positions});
  args.saved = in.required("saved", {args.batch, args.slots, args.dim + 1}, Dtype::Float32);
  if (kBackward) {
    args.grad_q = in.dense("grad_q", slots);
    args.grad_k = in.dense("grad_k", features);
    args.grad_v = in.dense("grad_v", features, args.v.present);
    args.grad_norm_weight = in.dense("grad_norm_weight", {args.dim}, args.norm_weight.present);
    args.grad_norm_bias = in.dense("grad_norm_bias", {args.dim}, args.norm_weight.present);
  }
  args.scale = scale;
  args.weight_epsilon = weight_epsilon;
  args.total_epsilon = total_epsilon;
  args.norm_eps = norm_eps;
  args.threads = std::max(threads, 1);
  py::gil_scoped_release release;
  (kBackward ? active_kernels().slot_backward : active_kernels().slot_forward)(args);
}

template <bool kBackward>
void gru(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  Gru args{};
  args.state = in.floats("state", {Arguments::kAny, Arguments::kAny});
  args.rows = args.state.shape[0];
  args.dim = args.state.shape[1];
  args.threads = std::max(threads, 1);
  const Arguments::Shape state = {args.rows, args.dim};
  const Arguments::Shape gates = {args.rows, 3 * args.dim};
  args.input_gates = in.floats("input_gates", gates);
  args.hidden_gates = in.floats("hidden_gates", gates);
  args.candidate_bias = in.floats("candidate_bias", {args.dim});
  (kBackward ? args.grad_output : args.out) = in.dense("out", state);
  if (kBackward) {
    args.grad_state = in.dense("grad_state", state);
    args.grad_input_gates = in.dense("grad_input_gates", gates);
    args.grad_hidden_gates = in.dense("grad_hidden_gates", gates);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().gru_backward : active_kernels().gru_forward)(args);
}

}  // namespace

void bind_slot(py::module_& module) {
  module.def("slot_forward", &slot<false>);
  module.def("slot_backward", &slot<true>);
  module.def("gru_forward", &gru<false>);
  module.def("gru_backward", &gru<true>);
}

}  // namespace statm
