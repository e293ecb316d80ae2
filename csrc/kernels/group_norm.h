// A group norm on channels-last images [B, P, C], with the residual and the ReLU that follow it in a ResNet.
// A task is one image.
// Statistics are summed in double precision: torch's float32 sums lose two digits over a large, flat image.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace statm::STATM_ISA {

class GroupNormWorker {
 public:
  GroupNormWorker(const GroupNorm& args, Arena& arena)
      : args_(args),
        positions_(args.x.shape[1]),
        channels_(args.x.shape[2]),
        groups_(args.statistics.shape[1]),
        group_size_(channels_ / groups_) {
    for (double** each : {&sums_, &products_}) {
      *each = arena.take<double>(channels_);
    }
    for (float** each : {&means_, &scales_, &slopes_, &offsets_}) {
      *each = arena.take(padded(channels_));
    }
  }

  void forward(Index image) {
    const float* const x = image_data(args_.x, image);
    const float* const residual = args_.residual ? image_data(args_.residual, image) : nullptr;
    float* const out = image_data(args_.out, image);
    float* const statistics = image_data(args_.statistics, image);
    sum_columns(x, x);
    for (Index group = 0; group < groups_; ++group) {
      const double mean = group_mean(group, [&](Index c) { return sums_[c]; });
      const double variance = group_mean(group, [&](Index c) { return products_[c]; }) - mean * mean;
      statistics[2 * group] = mean;
      statistics[2 * group + 1] = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + args_.eps);
    }
    expand_statistics(statistics);
    const float* const means = means_;
    const float* const scales = scales_;
    const float* const bias = args_.bias.floats();
    const bool with_relu = args_.relu;
    for_cells([&](Index at, Index c, Index count) STATM_INLINED {
      Vec y =
          multiply_add(load(x + at, count) - load(means + c, count), load(scales + c, count), load(bias + c, count));
      if (residual) {
        y += load(residual + at, count);
      }
      store(out + at, with_relu ? relu(y) : y, count);
    });
  }

  void backward(Index image) {
    const float* const x = image_data(args_.x, image);
    const float* const grad_output = image_data(args_.grad_output, image);
    const float* const weight = args_.weight.floats();
    const float* const statistics = image_data(args_.statistics, image);
    float* const grad_x = image_data(args_.grad_x, image);
    float* const partial = image_data(args_.partial, image);
    sum_columns(grad_output, x);
    expand_statistics(statistics);
    for (Index c = 0; c < channels_; ++c) {
      partial[c] = products_[c] = (products_[c] - means_[c] * sums_[c]) * statistics[c / group_size_ * 2 + 1];
      partial[channels_ + c] = sums_[c];
    }
    for (Index group = 0; group < groups_; ++group) {
      const double inverse = statistics[2 * group + 1];
      const float offset = -inverse * group_mean(group, [&](Index c) { return weight[c] * sums_[c]; });
      const float slope = -inverse * inverse * group_mean(group, [&](Index c) { return weight[c] * products_[c]; });
      for (Index c = group * group_size_; c < (group + 1) * group_size_; ++c) {
        offsets_[c] = offset;
        slopes_[c] = slope;
      }
    }
    const float* const means = means_;
    const float* const scales = scales_;
    const float* const slopes = slopes_;
    const float* const offsets = offsets_;
    for_cells([&](Index at, Index c, Index count) STATM_INLINED {
      const Vec centred = load(x + at, count) - load(means + c, count);
      store(grad_x + at,
            load(grad_output + at, count) * load(scales + c, count) + centred * load(slopes + c, count) +
                load(offsets + c, count),
            count);
    });
  }

 private:
  static float* image_data(const Tensor& tensor, Index image) { return tensor.floats() + image * tensor.stride[0]; }

  // For each channel, the sums of a and of a * b.
  void sum_columns(const float* a, const float* b) {
    double* const sums = sums_;
    double* const products = products_;
    const Index channels = channels_;
    for (double* each : {sums_, products_}) {
      clear(each, channels);
    }
    for (Index position = 0; position < positions_; ++position, a += channels, b += channels) {
      for (Index c = 0; c < channels; ++c) {
        sums[c] += a[c];
        products[c] += double(a[c]) * b[c];
      }
    }
  }

  template <class Term>
  double group_mean(Index group, Term term) const {
    double total = 0;
    for (Index c = group * group_size_; c < (group + 1) * group_size_; ++c) {
      total += term(c);
    }
    return total / (group_size_ * positions_);
  }

  // Gives each channel its group's mean, and its scale: weight / standard deviation.
  void expand_statistics(const float* statistics) {
    for (Index c = 0; c < channels_; ++c) {
      means_[c] = statistics[c / group_size_ * 2];
      scales_[c] = statistics[c / group_size_ * 2 + 1] * args_.weight.floats()[c];
    }
  }

  // Calls `run(offset in the image, channel, count)` for each vector.
  template <class Run>
  STATM_INLINE void for_cells(Run run) const {
    const Index channels = channels_;
    const Index end = positions_ * channels;
    for (Index row = 0; row < end; row += channels) {
      for_vectors(channels, [&](Index c, Index count) STATM_INLINED { run(row + c, c, count); });
    }
  }

  const GroupNorm& args_;
  const Index positions_, channels_, groups_, group_size_;
  double *sums_, *products_;  // [C], from `sum_columns`
  float *means_, *scales_;    // [C], from `expand_statistics`
  float *slopes_, *offsets_;  // [C]: grad_x = grad_output * scale + (x - mean) * slope + offset
};

template <bool kBackward>
void group_norm(const GroupNorm& args) {
  prefer_huge_pages(kBackward ? args.grad_x : args.out);
  const int threads = threads_for(double(args.x.shape[0]) * args.x.stride[0], args.threads);
  parallel_for(
      args.x.shape[0], threads, [&](Arena& arena) { return GroupNormWorker(args, arena); },
      [](GroupNormWorker& worker, Index image) { kBackward ? worker.backward(image) : worker.forward(image); });
}

}  // namespace statm::STATM_ISA
