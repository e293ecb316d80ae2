// Checks the arguments of the block's kernels, which take float32.
#include <algorithm>
#include <cmath>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

constexpr Index kAny = Arguments::kAny;

// The ring, the count and the mask, from which all the sizes of attention follow.
TimeSpace read_ring(Arguments& in, int threads) {
  TimeSpace a{};
  a.keys = in.dense("keys", {kAny, kAny, kAny, kAny, kAny});
  const Index* shape = a.keys.shape;
  if (*std::min_element(shape, shape + 5) == 0) Arguments::fail("keys", "is empty");
  a.batch = shape[0], a.length = shape[1], a.slots = shape[2], a.heads = shape[3], a.width = shape[4];
  a.values = in.dense("values", {a.batch, a.length, a.slots, a.heads, a.width});
  a.counts = in.required("count", {a.batch}, Dtype::Int64);
  a.slot_mask = in.optional("slot_mask", {a.batch, a.slots}, {Dtype::Bool});
  a.scale = 1 / std::sqrt(float(a.width)), a.threads = std::max(threads, 1);
  return a;
}

// Reads [B * N, blocks * H * E], and gives block `index` of it.
auto read_blocks(Arguments& in, const char* name, const TimeSpace& a, Index blocks) {
  const Tensor rows = in.dense(name, {a.batch * a.slots, blocks * a.heads * a.width});
  return [rows, &a](Index index) { return rows.block(index, a.batch, a.slots, a.heads, a.width); };
}

void step_forward(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  TimeSpace a = read_ring(in, threads);
  const auto packed = read_blocks(in, "packed", a, 6);
  a.q = packed(0), a.k = packed(1), a.v = packed(2), a.q_time = packed(3);
  Append append{packed(4), packed(5), in.optional_dense("old keys", {a.batch, kAny, a.slots, a.heads, a.width}), {}, {}};
  const bool continues = append.old_keys.present;
  append.old_values = in.dense("old values", {a.batch, append.old_keys.shape[1], a.slots, a.heads, a.width}, continues);
  append.old_counts = in.required("old count", {a.batch}, Dtype::Int64, continues);
  const Tensor space = read_blocks(in, "space", a, 1)(0), time = read_blocks(in, "time", a, 1)(0);
  py::gil_scoped_release release;
  active_kernels().step_forward(a, append, {time, space});
}

void step_backward(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  TimeSpace a = read_ring(in, threads);
  const auto packed = read_blocks(in, "packed", a, 6);
  a.q = packed(0), a.k = packed(1), a.v = packed(2), a.q_time = packed(3);
  const Arguments::Shape ring = {a.batch, a.length, a.slots, a.heads, a.width};
  TimeSpaceGrads d;
  AppendGrads append;
  d.space = read_blocks(in, "d_space", a, 1)(0);
  d.time = read_blocks(in, "d_time", a, 1)(0);
  append.later_keys = in.optional_floats("later d_keys", ring);
  append.later_values = in.floats("later d_values", ring, append.later_keys.present);
  const auto d_packed = read_blocks(in, "d_packed", a, 6);
  d.q = d_packed(0), d.k = d_packed(1), d.v = d_packed(2), d.q_time = d_packed(3);
  append.k_time = d_packed(4), append.v_time = d_packed(5);
  d.keys = in.dense("d_keys", ring);
  d.values = in.dense("d_values", ring);
  py::gil_scoped_release release;
  active_kernels().step_backward(a, d, append);
}

void matmul(const py::tuple& tensors, bool a_transposed, bool b_transposed, bool adds, bool relu, int threads) {
  Arguments in(tensors, true);
  Matmul m{0, 0, 0, a_transposed, b_transposed, adds, relu, std::max(threads, 1), in.floats("a", {kAny, kAny}), {}, {}, {}};
  m.rows = m.a.shape[a_transposed], m.inner = m.a.shape[!a_transposed];
  if (m.inner == 0) Arguments::fail("a", "is empty");
  m.b = b_transposed ? in.floats("b", {kAny, m.inner}) : in.floats("b", {m.inner, kAny});
  m.columns = m.b.shape[!b_transposed];
  m.bias = in.optional_floats("bias", {m.columns});
  m.out = in.dense("out", {m.rows, m.columns});
  py::gil_scoped_release release;
  active_kernels().matmul(m);
}

template <bool kBackward>
void norm(const py::tuple& tensors, float eps, int threads) {
  Arguments in(tensors, true);
  ResidualNorm n{};
  n.x = in.dense("x", {kAny, kAny});
  n.rows = n.x.shape[0], n.width = n.x.shape[1], n.eps = eps, n.threads = std::max(threads, 1);
  const Arguments::Shape matrix = {n.rows, n.width}, vector = {n.width};
  for (ResidualNorm::Branch& branch : n.branch) {
    branch.y = &branch == n.branch ? in.dense("y", matrix) : in.optional_dense("y", matrix);
    branch.bias = in.floats("bias", vector, branch.y.present);
    branch.gain = in.floats("gain", vector, branch.y.present);
    if (!kBackward) branch.shift = in.floats("shift", vector, branch.y.present);
    n.branches += branch.y.present;
  }
  if (kBackward) {
    n.d_out = in.dense("d_out", matrix);
    n.d_x = in.dense("d_x", matrix);
    for (ResidualNorm::Branch& branch : n.branch) branch.d_y = in.dense("d_y", matrix, branch.y.present);
    n.partial = in.dense("partial", {kAny, 3 * n.branches, n.width});
  } else {
    n.out = in.dense("out", matrix);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().norm_backward : active_kernels().norm_forward)(n);
}

void rollout(const py::tuple& tensors, bool pre_norm, bool single_residual, float eps, int threads) {
  Arguments in(tensors, true);
  Rollout r{};
  const TimeSpace& a = r.attention = read_ring(in, threads);
  r.clip = in.floats("clip", {a.batch, kAny, a.slots, kAny});
  r.frames = r.clip.shape[1], r.dim = r.clip.shape[3];
  r.out = in.dense("out", {a.batch, kAny, a.slots, r.dim});
  r.steps = r.out.shape[1];
  if (r.frames == 0 || r.steps == 0 || r.dim == 0) Arguments::fail("clip", "or out is empty");
  const auto linear = [&](const char* name, Index rows, Index columns) -> Rollout::Pair {
    const Tensor weight = in.dense(name, {rows, columns});
    return {weight, in.floats(name, {weight.shape[0]})};
  };
  const auto norm = [&](const char* name, bool wanted) -> Rollout::Pair {
    return {in.floats(name, {r.dim}, wanted), in.floats(name, {r.dim}, wanted)};
  };
  const Index qkv = a.heads * a.width;
  r.in = linear("in_proj", 6 * qkv, r.dim);
  r.space = linear("space_out", r.dim, qkv);
  r.time = linear("time_out", r.dim, qkv);
  r.up = linear("mlp", kAny, r.dim);
  r.hidden = r.up.weight.shape[0];
  r.down = linear("mlp", r.dim, r.hidden);
  r.space_norm = norm("space_norm", true);
  r.mlp_norm = norm("mlp_norm", true);
  r.time_norm = norm("time_norm", pre_norm || !single_residual);
  r.memory_norm = norm("memory_norm", pre_norm);
  r.pre_norm = pre_norm, r.single_residual = single_residual, r.eps = eps;
  py::gil_scoped_release release;
  active_kernels().rollout(r);
}

}  // namespace

void bind_block(py::module_& module) {
  module.def("step_forward", &step_forward);
  module.def("step_backward", &step_backward);
  module.def("matmul", &matmul);
  module.def("norm_forward", &norm<false>);
  module.def("norm_backward", &norm<true>);
  module.def("rollout", &rollout);
}

}  // namespace statm
