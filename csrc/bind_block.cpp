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
  TimeSpace attention{};
  attention.keys = in.dense("keys", {kAny, kAny, kAny, kAny, kAny});
  const Index* shape = attention.keys.shape;
  if (*std::min_element(shape, shape + 5) == 0) {
    Arguments::fail("keys", "is empty");
  }
  attention.batch = shape[0];
  attention.length = shape[1];
  attention.slots = shape[2];
  attention.heads = shape[3];
  attention.head_dim = shape[4];
  attention.values =
      in.dense("values", {attention.batch, attention.length, attention.slots, attention.heads, attention.head_dim});
  attention.counts = in.required("count", {attention.batch}, Dtype::Int64);
  attention.slot_mask = in.optional("slot_mask", {attention.batch, attention.slots}, {Dtype::Bool});
  attention.scale = 1 / std::sqrt(float(attention.head_dim));
  attention.threads = std::max(threads, 1);
  return attention;
}

// Reads [B * N, blocks * H * E], and gives block `index` of it.
auto read_blocks(Arguments& in, const char* name, const TimeSpace& attention, Index blocks) {
  const Tensor rows =
      in.dense(name, {attention.batch * attention.slots, blocks * attention.heads * attention.head_dim});
  return [rows, &attention](Index index) {
    return rows.block(index, attention.batch, attention.slots, attention.heads, attention.head_dim);
  };
}

void step_forward(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  TimeSpace attention = read_ring(in, threads);
  const auto packed = read_blocks(in, "packed", attention, kProjections);
  attention.q = packed(kSpaceQuery);
  attention.k = packed(kSpaceKey);
  attention.v = packed(kSpaceValue);
  attention.q_time = packed(kTimeQuery);
  Append append;
  append.k_time = packed(kTimeKey);
  append.v_time = packed(kTimeValue);
  append.old_keys =
      in.optional_dense("old keys", {attention.batch, kAny, attention.slots, attention.heads, attention.head_dim});
  const bool continues = append.old_keys.present;
  append.old_values = in.dense(
      "old values", {attention.batch, append.old_keys.shape[1], attention.slots, attention.heads, attention.head_dim},
      continues);
  append.old_counts = in.required("old count", {attention.batch}, Dtype::Int64, continues);
  const Tensor space = read_blocks(in, "space", attention, 1)(0);
  const Tensor time = read_blocks(in, "time", attention, 1)(0);
  py::gil_scoped_release release;
  active_kernels().step_forward(attention, append, {.out = time, .out_space = space});
}

void step_backward(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  TimeSpace attention = read_ring(in, threads);
  const auto packed = read_blocks(in, "packed", attention, kProjections);
  attention.q = packed(kSpaceQuery);
  attention.k = packed(kSpaceKey);
  attention.v = packed(kSpaceValue);
  attention.q_time = packed(kTimeQuery);
  const Arguments::Shape ring = {attention.batch, attention.length, attention.slots, attention.heads,
                                 attention.head_dim};
  TimeSpaceGrads grads;
  AppendGrads append;
  grads.space = read_blocks(in, "grad_space", attention, 1)(0);
  grads.time = read_blocks(in, "grad_time", attention, 1)(0);
  append.later_keys = in.optional_floats("later grad_keys", ring);
  append.later_values = in.floats("later grad_values", ring, append.later_keys.present);
  const auto grad_packed = read_blocks(in, "grad_packed", attention, kProjections);
  grads.q = grad_packed(kSpaceQuery);
  grads.k = grad_packed(kSpaceKey);
  grads.v = grad_packed(kSpaceValue);
  grads.q_time = grad_packed(kTimeQuery);
  append.k_time = grad_packed(kTimeKey);
  append.v_time = grad_packed(kTimeValue);
  grads.keys = in.dense("grad_keys", ring);
  grads.values = in.dense("grad_values", ring);
  grads.ring_is_read_next = true;
  py::gil_scoped_release release;
  active_kernels().step_backward(attention, grads, append);
}

template <bool kSparse>
void matmul(const py::tuple& tensors, bool a_transposed, bool b_transposed, bool accumulate, bool relu, int threads) {
  Arguments in(tensors, true);
  Matmul args{};
  args.a_transposed = a_transposed;
  args.b_transposed = b_transposed;
  args.accumulate = accumulate;
  args.relu = relu;
  args.threads = std::max(threads, 1);
  args.a = in.floats("a", {kAny, kAny});
  args.rows = args.a.shape[a_transposed];
  args.inner = args.a.shape[!a_transposed];
  if (args.inner == 0) {
    Arguments::fail("a", "is empty");
  }
  args.b = b_transposed ? in.floats("b", {kAny, args.inner}) : in.floats("b", {args.inner, kAny});
  args.columns = args.b.shape[!b_transposed];
  args.bias = in.optional_floats("bias", {args.columns});
  if (kSparse) {
    args.gate = in.optional_dense("gate", {args.rows, args.columns});
  }
  args.out = in.dense("out", {args.rows, args.columns});
  py::gil_scoped_release release;
  (kSparse ? active_kernels().sparse_matmul : active_kernels().matmul)(args);
}

void sparse_matmul(const py::tuple& tensors, bool a_transposed, bool accumulate, bool relu, int threads) {
  matmul<true>(tensors, a_transposed, false, accumulate, relu, threads);
}

template <bool kBackward>
void norm(const py::tuple& tensors, float eps, int threads) {
  Arguments in(tensors, true);
  ResidualNorm args{};
  args.x = in.dense("x", {kAny, kAny});
  args.rows = args.x.shape[0];
  args.dim = args.x.shape[1];
  args.eps = eps;
  args.threads = std::max(threads, 1);
  const Arguments::Shape matrix = {args.rows, args.dim};
  const Arguments::Shape vector = {args.dim};
  for (ResidualNorm::Branch& branch : args.branch) {
    branch.y = &branch == args.branch ? in.dense("y", matrix) : in.optional_dense("y", matrix);
    branch.bias = in.floats("bias", vector, branch.y.present);
    branch.norm_weight = in.floats("norm_weight", vector, branch.y.present);
    if (!kBackward) {
      branch.norm_bias = in.floats("norm_bias", vector, branch.y.present);
    }
    args.branches += branch.y.present;
  }
  if (kBackward) {
    args.grad_output = in.dense("grad_output", matrix);
    args.grad_x = in.dense("grad_x", matrix);
    for (ResidualNorm::Branch& branch : args.branch) {
      branch.grad_y = in.dense("grad_y", matrix, branch.y.present);
    }
    args.partial = in.dense("partial", {kAny, 3 * args.branches, args.dim});
  } else {
    args.out = in.dense("out", matrix);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().norm_backward : active_kernels().norm_forward)(args);
}

void rollout(const py::tuple& tensors, bool pre_norm, bool single_residual, float eps, int threads) {
  Arguments in(tensors, true);
  Rollout args{};
  args.attention = read_ring(in, threads);
  const TimeSpace& attention = args.attention;
  args.clip = in.floats("clip", {attention.batch, kAny, attention.slots, kAny});
  args.frames = args.clip.shape[1];
  args.dim = args.clip.shape[3];
  args.out = in.dense("out", {attention.batch, kAny, attention.slots, args.dim});
  args.steps = args.out.shape[1];
  if (args.frames == 0 || args.steps == 0 || args.dim == 0) {
    Arguments::fail("clip", "or out is empty");
  }
  const auto linear = [&](const char* name, Index rows, Index columns) -> Rollout::Layer {
    const Tensor weight = in.dense(name, {rows, columns});
    return {weight, in.floats(name, {weight.shape[0]})};
  };
  const auto norm = [&](const char* name, bool wanted) -> Rollout::Layer {
    return {in.floats(name, {args.dim}, wanted), in.floats(name, {args.dim}, wanted)};
  };
  const Index qkv = attention.heads * attention.head_dim;
  args.in_proj = linear("in_proj", kProjections * qkv, args.dim);
  args.space_out = linear("space_out", args.dim, qkv);
  args.time_out = linear("time_out", args.dim, qkv);
  args.mlp_in = linear("mlp", kAny, args.dim);
  args.hidden = args.mlp_in.weight.shape[0];
  args.mlp_out = linear("mlp", args.dim, args.hidden);
  args.space_norm = norm("space_norm", true);
  args.mlp_norm = norm("mlp_norm", true);
  args.time_norm = norm("time_norm", pre_norm || !single_residual);
  args.memory_norm = norm("memory_norm", pre_norm);
  args.pre_norm = pre_norm;
  args.single_residual = single_residual;
  args.eps = eps;
  py::gil_scoped_release release;
  active_kernels().rollout(args);
}

}  // namespace

void bind_block(py::module_& module) {
  module.def("step_forward", &step_forward);
  module.def("step_backward", &step_backward);
  module.def("matmul", &matmul<false>);
  module.def("sparse_matmul", &sparse_matmul);
  module.def("norm_forward", &norm<false>);
  module.def("norm_backward", &norm<true>);
  module.def("rollout", &rollout);
}

}  // namespace statm
