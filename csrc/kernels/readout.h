// A shift, a ReLU and a linear map to a few channels, from channels-last to planes. A task is a span of one image.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

template <class T>
class ReadoutWorker {
 public:
  ReadoutWorker(const Readout& a, Arena& arena) : a_(a), pitch_(padded(a.width)), weights_(arena.take(a.outputs + 1, pitch_)) {
    for (float** each : {&rows_, &scratch_}) *each = arena.take(kTile, pitch_);
    planes_ = arena.take(a.outputs, kTile);
    sums_ = arena.take(a.outputs + 1, pitch_);
  }

  void forward(Index image, Index span) {
    for_tiles(image, span, [&](Index first, Index count) {
      pack_transposed(scratch_, rows_, pitch_, count, a_.width);
      const Index lanes = padded(count);
      Product{planes_, lanes, {weights_, pitch_, 1}, scratch_, lanes, a_.outputs, a_.width, lanes}.compute();
      for (Index output = 0; output < a_.outputs; ++output) {
        const float bias = load(static_cast<const T*>(a_.bias.data) + output, 1)[0];
        for_vectors(count, [&](Index at, Index some) STATM_INLINED { store(plane(image, output) + first + at, load(planes_ + output * lanes + at) + bias, some); });
      }
    });
  }

  // The span's share of the gradients of the weights and then of the shift goes to `partial`.
  void backward(Index image, Index span, float* partial) {
    float* const d_shift = sums_ + a_.outputs * pitch_;
    clear(sums_, (a_.outputs + 1) * pitch_);
    for_tiles(image, span, [&](Index first, Index count) {
      for (Index output = 0; output < a_.outputs; ++output) pack_row(planes_ + output * kTile, plane(image, output) + first, count);
      Product{sums_, pitch_, {planes_, kTile, 1}, rows_, pitch_, a_.outputs, count, pitch_, true}.compute();
      Product{scratch_, pitch_, {planes_, 1, kTile}, weights_, pitch_, count, a_.outputs, pitch_}.compute();
      const Index width = a_.width, pitch = pitch_;
      T* const to = static_cast<T*>(a_.d_x.data) + (image * a_.positions + first) * width;
      const float *const rows = rows_, *const grads = scratch_;
      for_vectors(width, [&](Index at, Index some) STATM_INLINED {
        Vec total = load(d_shift + at);
        for (Index i = 0; i < count; ++i) {
          const Vec grad = load(rows + i * pitch + at) <= 0.f ? Vec{} : load(grads + i * pitch + at);
          store(to + i * width + at, grad, some);
          total += grad;
        }
        store(d_shift + at, total);
      });
    });
    for (Index row = 0; row <= a_.outputs; ++row) unpack_row(partial + row * a_.width, sums_ + row * pitch_, a_.width);
  }

 private:
  static constexpr Index kTile = 64;

  T* plane(Index image, Index output) const { return static_cast<T*>(a_.out.data) + (image * a_.outputs + output) * a_.positions; }

  // Calls `run(first, count)` with those positions' activations in `rows_`.
  template <class Run>
  void for_tiles(Index image, Index span, Run run) {
    const Index width = a_.width, pitch = pitch_, stride = a_.x.stride[1], end = a_.positions * (span + 1) / a_.spans;
    float *const shift = weights_ + a_.outputs * pitch, *const rows = rows_;
    for (Index output = 0; output < a_.outputs; ++output)
      pack_row(weights_ + output * pitch, static_cast<const T*>(a_.weight.data) + output * a_.weight.stride[0], width);
    pack_row(shift, static_cast<const T*>(a_.shift.data), width);
    for (Index first = a_.positions * span / a_.spans; first < end; first += kTile) {
      const Index count = smaller(kTile, end - first);
      const T* from = static_cast<const T*>(a_.x.data) + image * a_.x.stride[0] + first * stride;
      for (Index i = 0; i < count; ++i, from += stride) {
        for_vectors(width, [&](Index at, Index some) STATM_INLINED {
          prefetch(from + at);
          store(rows + i * pitch + at, relu(load(from + at, some) + load(shift + at)));
        });
      }
      run(first, count);
    }
  }

  const Readout& a_;
  const Index pitch_;
  float *weights_, *rows_, *scratch_, *planes_, *sums_;
};

template <bool kBackward>
void readout(const Readout& a) {
  prefer_huge_pages(a.d_x);
  with_dtype(a.dtype, [&](auto element) {
    using Worker = ReadoutWorker<decltype(element)>;
    const int threads = threads_for(double(a.x.shape[0]) * a.positions * a.width, a.threads);
    parallel_for(a.x.shape[0] * a.spans, threads, [&](Arena& arena) { return Worker(a, arena); }, [&](Worker& worker, Index task) {
      if (kBackward) worker.backward(task / a.spans, task % a.spans, a.partial.floats() + task * (a.outputs + 1) * a.width);
      else worker.forward(task / a.spans, task % a.spans);
    });
  });
}

}  // namespace statm::STATM_ISA
