// Checks the arguments of the kernels on images.
#include <algorithm>

#include "arguments.h"
#include "kernels.h"

namespace py = pybind11;

namespace statm {
namespace {

constexpr Index kAny = Arguments::kAny;

void transpose_matrix(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  const Tensor from = in.dense("from", {kAny, kAny}), to = in.dense("to", {from.shape[1], from.shape[0]});
  py::gil_scoped_release release;
  active_kernels().transpose_matrix(from, to, std::max(threads, 1));
}

Convolution read_convolution(Arguments& in, bool mirrored, int threads) {
  Convolution a{};
  a.x = in.dense("x", {kAny, kAny, kAny, kAny});
  a.out = in.dense("out", {a.x.shape[0], kAny, kAny, kAny});
  a.height = std::min(a.x.shape[1], a.out.shape[1]), a.width = std::min(a.x.shape[2], a.out.shape[2]);
  const auto channels = [&](const char* name, const Tensor& image) {
    const Index* shape = image.shape;
    if (*std::min_element(shape, shape + 4) == 0 || shape[3] % 16) Arguments::fail(name, "is empty, or its channels are no multiple of 16");
    const Index scale = shape[1] == a.height ? 1 : 2;
    if (shape[1] != scale * a.height || shape[2] != scale * a.width) Arguments::fail(name, "has the wrong shape");
    return scale * scale * shape[3];
  };
  const Index inputs = channels("x", a.x), outputs = channels("out", a.out);
  a.taps = mirrored ? in.dense("taps", {kAny, kAny, inputs, outputs}) : in.dense("taps", {inputs, kAny, kAny, outputs});
  const Index side = a.taps.shape[1];
  if (a.taps.shape[mirrored ? 0 : 2] != side || (side != 3 && side != 5)) Arguments::fail("taps", "must be 3x3 or 5x5");
  a.mirrored = mirrored;
  a.threads = std::max(threads, 1);
  return a;
}

void convolve(const py::tuple& tensors, bool relu, bool mirrored, int threads) {
  Arguments in(tensors, true);
  Convolution a = read_convolution(in, mirrored, threads);
  a.bias = in.optional_floats("bias", {a.taps.shape[3]}), a.relu = relu;
  py::gil_scoped_release release;
  active_kernels().convolve(a);
}

void convolve_weight_grads(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  Convolution a = read_convolution(in, false, threads);
  const Arguments::Shape out = {a.out.shape[0], a.out.shape[1], a.out.shape[2], a.out.shape[3]};
  a.bias = in.floats("d_bias", {a.taps.shape[3]});
  a.rectified = in.optional_dense("rectified", out);
  a.passed = in.dense("passed", out, a.rectified.present);
  py::gil_scoped_release release;
  active_kernels().convolve_weight_grads(a);
}

template <bool kBackward>
void group_norm(const py::tuple& tensors, float eps, bool relu, int threads) {
  Arguments in(tensors, true);
  GroupNorm n{};
  n.x = in.dense("x", {kAny, kAny, kAny});
  const Index images = n.x.shape[0], channels = n.x.shape[2];
  const Arguments::Shape image = {images, n.x.shape[1], channels};
  n.gain = in.floats("gain", {channels});
  n.statistics = in.dense("statistics", {images, kAny, 2});
  const Index groups = n.statistics.shape[1];
  if (channels == 0 || n.x.shape[1] == 0 || groups == 0 || channels % groups) Arguments::fail("x", "is empty, or does not divide into groups");
  n.out = in.dense("out", image);
  if (kBackward) {
    n.d_x = in.dense("d_x", image);
    n.partial = in.dense("partial", {images, 2, channels});
  } else {
    n.shift = in.floats("shift", {channels});
    n.residual = in.optional_dense("residual", image);
  }
  n.eps = eps, n.relu = relu, n.threads = std::max(threads, 1);
  py::gil_scoped_release release;
  (kBackward ? active_kernels().group_norm_backward : active_kernels().group_norm_forward)(n);
}

template <bool kBackward>
void readout(const py::tuple& tensors, Index spans, int threads) {
  Arguments in(tensors);
  Readout a{};
  a.x = in.floats("x", {kAny, kAny, kAny});
  const Index images = a.x.shape[0];
  a.positions = a.x.shape[1], a.width = a.x.shape[2], a.dtype = a.x.dtype, a.spans = spans, a.threads = std::max(threads, 1);
  if (spans < 1 || spans > a.positions + 1) Arguments::fail("spans", "is out of range");
  a.shift = in.floats("shift", {a.width});
  a.weight = in.floats("weight", {kAny, a.width});
  a.outputs = a.weight.shape[0];
  a.bias = in.floats("bias", {a.outputs});
  a.out = in.dense("out", {images, a.outputs, a.positions});
  if (kBackward) {
    a.d_x = in.dense("d_x", {images, a.positions, a.width});
    a.partial = in.required("partial", {images * spans, a.outputs + 1, a.width}, Dtype::Float32);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().readout_backward : active_kernels().readout_forward)(a);
}

}  // namespace

void bind_image(py::module_& module) {
  module.def("transpose_matrix", &transpose_matrix);
  module.def("convolve", &convolve);
  module.def("convolve_weight_grads", &convolve_weight_grads);
  module.def("group_norm_forward", &group_norm<false>);
  module.def("group_norm_backward", &group_norm<true>);
  module.def("readout_forward", &readout<false>);
  module.def("readout_backward", &readout<true>);
}

}  // namespace statm
