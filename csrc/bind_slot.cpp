// Checks the arguments of slot attention and its GRU.
#include <algorithm>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

template <bool kBackward>
void slot(const py::tuple& tensors, float scale, float weight_epsilon, float total_epsilon, float norm_eps, int threads) {
  constexpr Index any = Arguments::kAny;
  Arguments in(tensors);
  Slots a{};
  a.q = in.floats("q", {any, any, any});
  a.batch = a.q.shape[0], a.slots = a.q.shape[1], a.width = a.q.shape[2], a.dtype = a.q.dtype;
  if (a.width == 0) Arguments::fail("q", "has no width");
  a.k = in.floats("k", {a.batch, any, a.width});
  a.positions = a.k.shape[1];
  const Arguments::Shape features = {a.batch, a.positions, a.width}, slots = {a.batch, a.slots, a.width};
  a.v = in.optional_floats("v", features);
  a.norm_weight = a.v ? in.floats("norm_weight", {a.width}, false) : in.optional_floats("norm_weight", {a.width});
  a.norm_bias = in.floats("norm_bias", {a.width}, a.norm_weight.present);
  a.slot_mask = in.optional("slot_mask", {a.batch, a.slots}, {Dtype::Bool});
  a.out = in.dense("out", slots);
  a.masks = in.optional_dense("masks", {a.batch, a.slots, a.positions});
  a.kept = in.required("kept", {a.batch, a.slots, a.width + 1}, Dtype::Float32);
  if (kBackward) {
    a.d_q = in.dense("d_q", slots);
    a.d_k = in.dense("d_k", features);
    a.d_v = in.dense("d_v", features, a.v.present);
    a.d_norm_weight = in.dense("d_norm_weight", {a.width}, a.norm_weight.present);
    a.d_norm_bias = in.dense("d_norm_bias", {a.width}, a.norm_weight.present);
  }
  a.scale = scale, a.weight_epsilon = weight_epsilon, a.total_epsilon = total_epsilon, a.norm_eps = norm_eps;
  a.threads = std::max(threads, 1);
  py::gil_scoped_release release;
  (kBackward ? active_kernels().slot_backward : active_kernels().slot_forward)(a);
}

template <bool kBackward>
void gru(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  Gru g{};
  g.state = in.floats("state", {Arguments::kAny, Arguments::kAny});
  g.rows = g.state.shape[0], g.dim = g.state.shape[1], g.threads = std::max(threads, 1);
  const Arguments::Shape state = {g.rows, g.dim}, gates = {g.rows, 3 * g.dim};
  g.given = in.floats("given", gates);
  g.held = in.floats("held", gates);
  g.candidate_bias = in.floats("candidate_bias", {g.dim});
  g.out = in.dense("out", state);
  if (kBackward) {
    g.d_state = in.dense("d_state", state);
    g.d_given = in.dense("d_given", gates);
    g.d_held = in.dense("d_held", gates);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().gru_backward : active_kernels().gru_forward)(g);
}

}  // namespace

void bind_slot(py::module_& module) {
  module.def("slot_forward", &slot<false>);
  module.def("slot_backward", &slot<true>);
  module.def("gru_forward", &gru<false>);
  module.def("gru_backward", &gru<true>);
}

}  // namespace statm
