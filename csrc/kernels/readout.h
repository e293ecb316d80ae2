// out = linear(relu(x + input_bias)): from channels-last features [B, P, C] to a few planes [B, outputs, P].
// A task is a span of one image's positions.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

template <class T>
class ReadoutWorker {
 public:
  ReadoutWorker(const Readout& args, Arena& arena)
      : args_(args), pitch_(padded(args.channels)), weights_(arena.take(args.outputs + 1, pitch_)) {
    for (float** each : {&rows_, &scratch_}) {
      *each = arena.take(kTile, pitch_);
    }
    planes_ = arena.take(args.outputs, kTile);
    sums_ = arena.take(args.outputs + 1, pitch_);
  }

  void forward(Index image, Index span) {
    for_tiles(image, span, [&](Index first, Index count) {
      pack_transposed(scratch_, rows_, pitch_, count, args_.channels);
      const Index lanes = padded(count);
      SmallMatmul{.out = planes_,
                  .out_pitch = lanes,
                  .left = {.data = weights_, .row_stride = pitch_, .inner_stride = 1},
                  .right = scratch_,
                  .right_pitch = lanes,
                  .rows = args_.outputs,
                  .inner = args_.channels,
                  .columns = lanes}
          .compute();
      for (Index output = 0; output < args_.outputs; ++output) {
        const float bias = load(static_cast<const T*>(args_.bias.data) + output, 1)[0];
        for_vectors(count, [&](Index at, Index valid) STATM_INLINED {
          store(plane(args_.out, image, output) + first + at, load(planes_ + output * lanes + at) + bias, valid);
        });
      }
    });
  }

  // The span's share of the gradients of the weight and then of the input bias goes to `partial`.
  void backward(Index image, Index span, float* partial) {
    float* const grad_input_bias = sums_ + args_.outputs * pitch_;
    clear(sums_, (args_.outputs + 1) * pitch_);
    for_tiles(image, span, [&](Index first, Index count) {
      for (Index output = 0; output < args_.outputs; ++output) {
        pack_row(planes_ + output * kTile, plane(args_.grad_output, image, output) + first, count);
      }
      SmallMatmul{.out = sums_,
                  .out_pitch = pitch_,
                  .left = {.data = planes_, .row_stride = kTile, .inner_stride = 1},
                  .right = rows_,
                  .right_pitch = pitch_,
                  .rows = args_.outputs,
                  .inner = count,
                  .columns = pitch_,
                  .accumulate = true}
          .compute();
      SmallMatmul{.out = scratch_,
                  .out_pitch = pitch_,
                  .left = {.data = planes_, .row_stride = 1, .inner_stride = kTile},
                  .right = weights_,
                  .right_pitch = pitch_,
                  .rows = count,
                  .inner = args_.outputs,
                  .columns = pitch_}
          .compute();
      const Index channels = args_.channels;
      const Index pitch = pitch_;
      T* const to = static_cast<T*>(args_.grad_x.data) + (image * args_.positions + first) * channels;
      const float* const rows = rows_;
      const float* const grads = scratch_;
      for_vectors(channels, [&](Index at, Index valid) STATM_INLINED {
        Vec total = load(grad_input_bias + at);
        for (Index i = 0; i < count; ++i) {
          const Vec grad = load(rows + i * pitch + at) <= 0.f ? Vec{} : load(grads + i * pitch + at);
          store(to + i * channels + at, grad, valid);
          total += grad;
        }
        store(grad_input_bias + at, total);
      });
    });
    for (Index row = 0; row <= args_.outputs; ++row) {
      unpack_row(partial + row * args_.channels, sums_ + row * pitch_, args_.channels);
    }
  }

 private:
  static constexpr Index kTile = 64;

  T* plane(const Tensor& planes, Index image, Index output) const {
    return static_cast<T*>(planes.data) + (image * args_.outputs + output) * args_.positions;
  }

  // Calls `run(first, count)` with those positions' activations in `rows_`.
  template <class Run>
  void for_tiles(Index image, Index span, Run run) {
    const Index channels = args_.channels;
    const Index pitch = pitch_;
    const Index stride = args_.x.stride[1];
    const Index end = args_.positions * (span + 1) / args_.spans;
    float* const input_bias = weights_ + args_.outputs * pitch;
    float* const rows = rows_;
    for (Index output = 0; output < args_.outputs; ++output) {
      pack_row(weights_ + output * pitch, static_cast<const T*>(args_.weight.data) + output * args_.weight.stride[0],
               channels);
    }
    pack_row(input_bias, static_cast<const T*>(args_.input_bias.data), channels);
    for (Index first = args_.positions * span / args_.spans; first < end; first += kTile) {
      const Index count = smaller(kTile, end - first);
      const T* from = static_cast<const T*>(args_.x.data) + image * args_.x.stride[0] + first * stride;
      for (Index i = 0; i < count; ++i, from += stride) {
        for_vectors(channels, [&](Index at, Index valid) STATM_INLINED {
          prefetch(from + at);
          store(rows + i * pitch + at, relu(load(from + at, valid) + load(input_bias + at)));
        });
      }
      run(first, count);
    }
  }

  const Readout& args_;
  const Index pitch_;
  float* weights_;  // [outputs + 1, C]: the weight, then the input bias
  float* rows_;     // [tile, C]: the activations
  float* scratch_;  // their transpose, or their gradient
  float* planes_;   // [outputs, tile]: the output, or its gradient
  float* sums_;     // the gradient of `weights_`
};

template <bool kBackward>
void readout(const Readout& args) {
  prefer_huge_pages(args.grad_x);
  with_dtype(args.dtype, [&](auto element) {
    using Worker = ReadoutWorker<decltype(element)>;
    const int threads = threads_for(double(args.x.shape[0]) * args.positions * args.channels, args.threads);
    parallel_for(
        args.x.shape[0] * args.spans, threads, [&](Arena& arena) { return Worker(args, arena); },
        [&](Worker& worker, Index task) {
          if (kBackward) {
            worker.backward(task / args.spans, task % args.spans,
                            args.partial.floats() + task * (args.outputs + 1) * args.channels);
          } else {
            worker.forward(task / args.spans, task % args.spans);
          }
        });
  });
}

}  // namespace statm::STATM_ISA
