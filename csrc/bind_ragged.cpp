// Checks the arguments of ragged attention.
#include <algorithm>
#include <vector>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

constexpr Index kAny = Arguments::kAny;

// A copy, so that no other thread can change what has been checked.
std::vector<Index> read_offsets(Arguments& in, const char* name, Index count, Index rows) {
  const Tensor tensor = in.optional(name, {count}, {Dtype::Int64, Dtype::Int32});
  const auto copy = [&](auto* first) { return std::vector<Index>(first, first + tensor.shape[0]); };
  auto offsets = tensor.dtype == Dtype::Int64 ? copy(static_cast<std::int64_t*>(tensor.data))
                                              : copy(static_cast<std::int32_t*>(tensor.data));
  if (offsets.empty() || offsets.front() != 0 || offsets.back() != rows ||
      !std::is_sorted(offsets.begin(), offsets.end())) {
    Arguments::fail(name, "must rise from 0 to the number of rows");
  }
  return offsets;
}

template <bool kBackward>
void ragged(const py::tuple& tensors, float scale, std::uint32_t threshold, float keep_scale, int threads) {
  Arguments in(tensors);
  Ragged args{};
  args.q = in.floats("q", {kAny, kAny, kAny});
  args.heads = args.q.shape[1];
  args.head_dim = args.q.shape[2];
  args.dtype = args.q.dtype;
  args.scale = scale;
  args.threads = std::max(threads, 1);
  args.k = in.floats("k", {kAny, args.heads, args.head_dim});
  const Arguments::Shape queries = {args.q.shape[0], args.heads, args.head_dim};
  const Arguments::Shape keys = {args.k.shape[0], args.heads, args.head_dim};
  args.v = in.floats("v", keys);
  const auto q_offsets = read_offsets(in, "q_offsets", kAny, args.q.shape[0]);
  const auto k_offsets = read_offsets(in, "k_offsets", q_offsets.size(), args.k.shape[0]);
  args.q_offsets = q_offsets.data();
  args.k_offsets = k_offsets.data();
  args.groups = q_offsets.size() - 1;
  for (Index group = 0; group < args.groups; ++group) {
    args.max_keys = std::max(args.max_keys, k_offsets[group + 1] - k_offsets[group]);
  }
  args.dropout = in.dropout(threshold, keep_scale);
  (kBackward ? args.grad_output : args.out) = in.dense("out", queries);
  if (kBackward) {
    args.grad_q = in.dense("grad_q", queries);
    args.grad_k = in.dense("grad_k", keys);
    args.grad_v = in.dense("grad_v", keys);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().ragged_backward : active_kernels().ragged_forward)(args);
}

}  // namespace

void bind_ragged(py::module_& module) {
  module.def("ragged_forward", &ragged<false>);
  module.def("ragged_backward", &ragged<true>);
}

}  // namespace statm
