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
  auto offsets = tensor.dtype == Dtype::Int64 ? copy(static_cast<std::int64_t*>(tensor.data)) : copy(static_cast<std::int32_t*>(tensor.data));
  if (offsets.empty() || offsets.front() != 0 || offsets.back() != rows || !std::is_sorted(offsets.begin(), offsets.end()))
    Arguments::fail(name, "must rise from 0 to the number of rows");
  return offsets;
}

template <bool kBackward>
void ragged(const py::tuple& tensors, float scale, std::uint32_t threshold, float gain, int threads) {
  Arguments in(tensors);
  Ragged a{};
  a.q = in.floats("q", {kAny, kAny, kAny});
  a.heads = a.q.shape[1], a.width = a.q.shape[2], a.dtype = a.q.dtype, a.scale = scale, a.threads = std::max(threads, 1);
  a.k = in.floats("k", {kAny, a.heads, a.width});
  const Arguments::Shape queries = {a.q.shape[0], a.heads, a.width}, keys = {a.k.shape[0], a.heads, a.width};
  a.v = in.floats("v", keys);
  const auto q_offsets = read_offsets(in, "q_offsets", kAny, a.q.shape[0]);
  const auto k_offsets = read_offsets(in, "k_offsets", q_offsets.size(), a.k.shape[0]);
  a.q_offsets = q_offsets.data(), a.k_offsets = k_offsets.data(), a.groups = q_offsets.size() - 1;
  for (Index group = 0; group < a.groups; ++group) a.most_keys = std::max(a.most_keys, k_offsets[group + 1] - k_offsets[group]);
  a.dropout = in.dropout(threshold, gain);
  a.out = in.dense("out", queries);
  if (kBackward) {
    a.d_q = in.dense("d_q", queries);
    a.d_k = in.dense("d_k", keys);
    a.d_v = in.dense("d_v", keys);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().ragged_backward : active_kernels().ragged_forward)(a);
}

}  // namespace

void bind_ragged(py::module_& module) {
  module.def("ragged_forward", &ragged<false>);
  module.def("ragged_backward", &ragged<true>);
}

}  // namespace statm
