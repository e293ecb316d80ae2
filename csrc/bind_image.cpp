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
  const Tensor from = in.dense("from", {kAny, kAny});
  const Tensor to = in.dense("to", {from.shape[1], from.shape[0]});
  py::gil_scoped_release release;
  active_kernels().transpose_matrix(from, to, std::max(threads, 1));
}

Convolution read_convolution(Arguments& in, bool mirrored, int threads) {
  Convolution args{};
  args.x = in.dense("x", {kAny, kAny, kAny, kAny});
  args.out = in.dense("out", {args.x.shape[0], kAny, kAny, kAny});
  args.height = std::min(args.x.shape[1], args.out.shape[1]);
  args.width = std::min(args.x.shape[2], args.out.shape[2]);
  const auto channels = [&](const char* name, const Tensor& image) {
    const Index* shape = image.shape;
    if (*std::min_element(shape, shape + 4) == 0 || shape[3] % 16) {
      Arguments::fail(name, "is empty, or its channels are no multiple of 16");
    }
    const Index scale = shape[1] == args.height ? 1 : 2;
    if (shape[1] != scale * args.height || shape[2] != scale * args.width) {
      Arguments::fail(name, "has the wrong shape");
    }
    return scale * scale * shape[3];
  };
  const Index inputs = channels("x", args.x);
  const Index outputs = channels("out", args.out);
  args.weight =
      mirrored ? in.dense("weight", {kAny, kAny, inputs, outputs}) : in.dense("weight", {inputs, kAny, kAny, outputs});
  const Index side = args.weight.shape[1];
  if (args.weight.shape[mirrored ? 0 : 2] != side || (side != 3 && side != 5)) {
    Arguments::fail("weight", "must be 3x3 or 5x5");
  }
  args.mirrored = mirrored;
  args.threads = std::max(threads, 1);
  return args;
}

void convolve(const py::tuple& tensors, bool relu, bool mirrored, int threads) {
  Arguments in(tensors, true);
  Convolution args = read_convolution(in, mirrored, threads);
  args.bias = in.optional_floats("bias", {args.weight.shape[3]});
  args.relu = relu;
  py::gil_scoped_release release;
  active_kernels().convolve(args);
}

void convolve_weight_grads(const py::tuple& tensors, int threads) {
  Arguments in(tensors, true);
  Convolution args = read_convolution(in, false, threads);
  const Arguments::Shape out = {args.out.shape[0], args.out.shape[1], args.out.shape[2], args.out.shape[3]};
  args.bias = in.floats("grad_bias", {args.weight.shape[3]});
  args.relu_output = in.optional_dense("relu_output", out);
  args.grad_pre_relu = in.dense("grad_pre_relu", out, args.relu_output.present);
  py::gil_scoped_release release;
  active_kernels().convolve_weight_grads(args);
}

template <bool kBackward>
void group_norm(const py::tuple& tensors, float eps, bool relu, int threads) {
  Arguments in(tensors, true);
  GroupNorm args{};
  args.x = in.dense("x", {kAny, kAny, kAny});
  const Index images = args.x.shape[0];
  const Index channels = args.x.shape[2];
  const Arguments::Shape image = {images, args.x.shape[1], channels};
  args.weight = in.floats("weight", {channels});
  args.statistics = in.dense("statistics", {images, kAny, 2});
  const Index groups = args.statistics.shape[1];
  if (channels == 0 || args.x.shape[1] == 0 || groups == 0 || channels % groups) {
    Arguments::fail("x", "is empty, or does not divide into groups");
  }
  (kBackward ? args.grad_output : args.out) = in.dense("out", image);
  if (kBackward) {
    args.grad_x = in.dense("grad_x", image);
    args.partial = in.dense("partial", {images, 2, channels});
  } else {
    args.bias = in.floats("bias", {channels});
    args.residual = in.optional_dense("residual", image);
  }
  args.eps = eps;
  args.relu = relu;
  args.threads = std::max(threads, 1);
  py::gil_scoped_release release;
  (kBackward ? active_kernels().group_norm_backward : active_kernels().group_norm_forward)(args);
}

template <bool kBackward>
void readout(const py::tuple& tensors, Index spans, int threads) {
  Arguments in(tensors);
  Readout args{};
  args.x = in.floats("x", {kAny, kAny, kAny});
  const Index images = args.x.shape[0];
  args.positions = args.x.shape[1];
  args.channels = args.x.shape[2];
  args.dtype = args.x.dtype;
  args.spans = spans;
  args.threads = std::max(threads, 1);
  if (spans < 1 || spans > args.positions + 1) {
    Arguments::fail("spans", "is out of range");
  }
  args.input_bias = in.floats("input_bias", {args.channels});
  args.weight = in.floats("weight", {kAny, args.channels});
  args.outputs = args.weight.shape[0];
  args.bias = in.floats("bias", {args.outputs});
  (kBackward ? args.grad_output : args.out) = in.dense("out", {images, args.outputs, args.positions});
  if (kBackward) {
    args.grad_x = in.dense("grad_x", {images, args.positions, args.channels});
    args.partial = in.required("partial", {images * spans, args.outputs + 1, args.channels}, Dtype::Float32);
  }
  py::gil_scoped_release release;
  (kBackward ? active_kernels().readout_backward : active_kernels().readout_forward)(args);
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
