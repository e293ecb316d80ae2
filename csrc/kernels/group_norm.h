// A group norm on channels-last images, with the sum and the ReLU that follow it in a ResNet. A task is one image.
// Statistics are summed in double precision: torch's float32 sums lose two digits over a large, flat image.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

class GroupNormWorker {
 public:
  GroupNormWorker(const GroupNorm& n, Arena& arena)
      : n_(n), positions_(n.x.shape[1]), channels_(n.x.shape[2]), groups_(n.statistics.shape[1]), size_(channels_ / groups_) {
    for (double** each : {&sums_, &products_}) *each = arena.take<double>(channels_);
    for (float** each : {&means_, &scales_, &slopes_, &offsets_}) *each = arena.take(padded(channels_));
  }

  void forward(Index image) {
    const float *const x = of(n_.x, image), *const residual = n_.residual ? of(n_.residual, image) : nullptr;
    float *const out = of(n_.out, image), *const statistics = of(n_.statistics, image);
    sum_columns(x, x);
    for (Index group = 0; group < groups_; ++group) {
      const double mean = group_mean(group, [&](Index c) { return sums_[c]; });
      const double variance = group_mean(group, [&](Index c) { return products_[c]; }) - mean * mean;
      statistics[2 * group] = mean, statistics[2 * group + 1] = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + n_.eps);
    }
    spread(statistics);
    const float *const means = means_, *const scales = scales_, *const shift = n_.shift.floats();
    const bool rectifies = n_.relu;
    for_cells([&](Index at, Index c, Index count) STATM_INLINED {
      Vec y = multiply_add(load(x + at, count) - load(means + c, count), load(scales + c, count), load(shift + c, count));
      if (residual) y += load(residual + at, count);
      store(out + at, rectifies ? relu(y) : y, count);
    });
  }

  void backward(Index image) {
    const float *const x = of(n_.x, image), *const d_out = of(n_.out, image), *const gain = n_.gain.floats();
    const float* const statistics = of(n_.statistics, image);
    float *const d_x = of(n_.d_x, image), *const partial = of(n_.partial, image);
    sum_columns(d_out, x);
    spread(statistics);
    for (Index c = 0; c < channels_; ++c) {
      partial[c] = products_[c] = (products_[c] - means_[c] * sums_[c]) * statistics[c / size_ * 2 + 1];
      partial[channels_ + c] = sums_[c];
    }
    for (Index group = 0; group < groups_; ++group) {
      const double inverse = statistics[2 * group + 1];
      const float offset = -inverse * group_mean(group, [&](Index c) { return gain[c] * sums_[c]; });
      const float slope = -inverse * inverse * group_mean(group, [&](Index c) { return gain[c] * products_[c]; });
      for (Index c = group * size_; c < (group + 1) * size_; ++c) offsets_[c] = offset, slopes_[c] = slope;
    }
    const float *const means = means_, *const scales = scales_, *const slopes = slopes_, *const offsets = offsets_;
    for_cells([&](Index at, Index c, Index count) STATM_INLINED {
      const Vec centred = load(x + at, count) - load(means + c, count);
      store(d_x + at, load(d_out + at, count) * load(scales + c, count) + centred * load(slopes + c, count) + load(offsets + c, count), count);
    });
  }

 private:
  static float* of(const Tensor& tensor, Index image) { return tensor.floats() + image * tensor.stride[0]; }

  // For each channel, the sums of a and of a * b.
  void sum_columns(const float* a, const float* b) {
    double *const sums = sums_, *const products = products_;
    const Index channels = channels_;
    for (double* each : {sums_, products_}) clear(each, channels);
    for (Index position = 0; position < positions_; ++position, a += channels, b += channels)
      for (Index c = 0; c < channels; ++c) sums[c] += a[c], products[c] += double(a[c]) * b[c];
  }

  template <class Term>
  double group_mean(Index group, Term term) const {
    double total = 0;
    for (Index c = group * size_; c < (group + 1) * size_; ++c) total += term(c);
    return total / (size_ * positions_);
  }

  void spread(const float* statistics) {
    for (Index c = 0; c < channels_; ++c) means_[c] = statistics[c / size_ * 2], scales_[c] = statistics[c / size_ * 2 + 1] * n_.gain.floats()[c];
  }

  // Calls `run(offset in the image, channel, count)` for each vector.
  template <class Run>
  STATM_INLINE void for_cells(Run run) const {
    const Index channels = channels_, end = positions_ * channels;
    for (Index row = 0; row < end; row += channels) for_vectors(channels, [&](Index c, Index count) STATM_INLINED { run(row + c, c, count); });
  }

  const GroupNorm& n_;
  const Index positions_, channels_, groups_, size_;
  double *sums_, *products_;
  float *means_, *scales_, *slopes_, *offsets_;
};

template <bool kBackward>
void group_norm(const GroupNorm& n) {
  prefer_huge_pages(kBackward ? n.d_x : n.out);
  const int threads = threads_for(double(n.x.shape[0]) * n.x.stride[0], n.threads);
  parallel_for(n.x.shape[0], threads, [&](Arena& arena) { return GroupNormWorker(n, arena); }, [](GroupNormWorker& worker, Index image) {
    kBackward ? worker.backward(image) : worker.forward(image);
  });
}

}  // namespace statm::STATM_ISA
