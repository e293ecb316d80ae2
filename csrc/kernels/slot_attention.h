// Slot attention, forward and backward. A task is a span of one sample's positions, and a second pass adds up the spans.
//
// The norm's gain and shift are linear, so they are applied to the N queries and results, and never to the P positions.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"
#include "softmax.h"

namespace statm::STATM_ISA {

// Fixed, so that the number of threads changes no bit.
constexpr Index kSpan = 704, kTile = 64;

inline float inverse_total(const Slots& a, float total) { return total + a.total_epsilon == 0 ? 1 : 1 / (total + a.total_epsilon); }

template <class T>
T* row_of(const Tensor& tensor, Index sample, Index row) {
  return static_cast<T*>(tensor.data) + sample * tensor.stride[0] + row * tensor.stride[1];
}

template <class T>
class SlotWorker {
 public:
  // A span's result has a row for each slot, with its total after it; then, for the backward pass, the norm's two rows.
  static Index result_pitch(const Slots& a) { return padded(a.width) + kLanes; }
  static Index result_size(const Slots& a) { return (a.slots + 2) * result_pitch(a); }

  SlotWorker(const Slots& a, Arena& arena) : a_(a), pitch_(padded(a.width)) {
    shown_ = arena.take<Index>(a.slots);
    for (float** each : {&factors_, &sums_}) *each = arena.take(2 * a.slots, pitch_);
    for (float** each : {&products_, &shares_}) *each = arena.take(2 * a.slots, kTile);
    for (float** each : {&transposed_, &rows_, &grads_}) *each = arena.take(kTile, pitch_);
    for (float** each : {&means_, &inverses_, &along_}) *each = arena.take(kTile);
    offsets_ = arena.take(3, a.slots);
    totals_ = arena.take(a.slots, kLanes);
    gain_ = arena.take(2, pitch_);
  }

  void forward(Index sample, Index first, float* result) {
    begin(sample);
    for_tiles(first, [&] {
      multiply(a_.k, 1);
      competition().forward();
      for (Index i = 0; i < count_; ++i) {
        float* const shares = shares_ + i * lanes_;
        if (a_.masks) unpack_row(row_of<T>(a_.masks, sample, shown_[i]) + position_, shares, tile_);
        for (Index lane = 0; lane < lanes_; lane += kLanes) store(shares + lane, load(shares + lane) + a_.weight_epsilon);
      }
      accumulate(shares_, a_.v ? a_.v : a_.k);
    });
    for (Index slot = 0, i = 0; a_.masks && slot < a_.slots; ++slot) {
      if (i < count_ && shown_[i] == slot) ++i;
      else clear(row_of<T>(a_.masks, sample, slot) + first, smaller(kSpan, a_.positions - first));
    }
    clear(result, result_size(a_));
    for (Index i = 0; i < count_; ++i) {
      copy_row(result + shown_[i] * result_pitch(a_), sums_ + i * pitch_, pitch_);
      result[shown_[i] * result_pitch(a_) + pitch_] = sum_lanes(load(totals_ + i * kLanes));
    }
  }

  void backward(Index sample, Index first, float* result) {
    begin(sample);
    // The gradient of a weight is d_mean . (value - mean) / total.
    float *const d_offsets = offsets_ + count_, *const inverse_totals = offsets_ + 2 * count_;
    for (Index i = 0; i < count_; ++i) {
      const float* const mean = row_of<const float>(a_.kept, sample, shown_[i]);
      inverse_totals[i] = inverse_total(a_, mean[a_.width]);
      fold(count_ + i, row_of<const T>(a_.out, sample, shown_[i]));
      d_offsets[i] = d_offsets[i] * a_.total_epsilon * inverse_totals[i] - dot(factors_ + (count_ + i) * pitch_, mean);
    }
    for_tiles(first, [&] { backward_tile(d_offsets, inverse_totals); });
    finish_backward(first == 0, result);
  }

 private:
  void begin(Index sample) {
    sample_ = sample, count_ = 0;
    for (Index slot = 0; slot < a_.slots; ++slot)
      if (!a_.slot_mask || *row_of<const std::uint8_t>(a_.slot_mask, sample, slot)) shown_[count_++] = slot;
    if (a_.norm_weight) {
      pack_row(gain_, static_cast<const T*>(a_.norm_weight.data), a_.width);
      pack_row(gain_ + pitch_, static_cast<const T*>(a_.norm_bias.data), a_.width);
    }
    for (Index i = 0; i < count_; ++i) fold(i, row_of<const T>(a_.q, sample, shown_[i]));
    clear(sums_, count_ * pitch_);
    clear(totals_, count_ * kLanes);
  }

  float dot(const float* a, const float* b) const {
    Vec sum{};
    for_vectors(a_.width, [&](Index at, Index count) STATM_INLINED { sum += load(a + at, count) * load(b + at, count); });
    return sum_lanes(sum);
  }

  // A factor and an offset such that row . norm(x) = factor . standardised(x) + offset. A standardised x sums to 0, so
  // the factor may be centred. The gradient through it then needs no centring.
  void fold(Index index, const T* row) {
    float* const factor = factors_ + index * pitch_;
    pack_row(factor, row, a_.width);
    offsets_[index] = a_.norm_weight ? dot(factor, gain_ + pitch_) : 0;
    if (!a_.norm_weight) return;
    const float mean = dot(factor, gain_) / a_.width;
    for_vectors(a_.width, [&](Index at, Index count) STATM_INLINED { store(factor + at, first_lanes(load(factor + at) * load(gain_ + at) - mean, count)); });
  }

  template <class Run>
  void for_tiles(Index first, Run run) {
    const Index end = smaller(first + kSpan, a_.positions);
    for (position_ = first; position_ < end; position_ += kTile) {
      tile_ = smaller(kTile, end - position_), lanes_ = padded(tile_);
      run();
    }
  }

  // products[slot, position], for `sets` sets of factors from set `first` on.
  void multiply(const Tensor& features, Index sets, Index first = 0) {
    const Index lanes = lanes_, rows = sets * count_;
    float* const products = products_ + first * count_ * lanes;
    pack_transposed(transposed_, row_of<const T>(features, sample_, position_), features.stride[1], tile_, a_.width);
    if (a_.norm_weight) centre_columns(transposed_, a_.width, lanes, a_.norm_eps, means_, inverses_);
    Product{products, lanes, {factors_ + first * count_ * pitch_, pitch_, 1}, transposed_, lanes, rows, a_.width, lanes}.compute();
    for (Index row = 0; a_.norm_weight && row < rows; ++row)
      for (Index lane = 0; lane < lanes; lane += kLanes)
        store(products + row * lanes + lane, load(products + row * lanes + lane) * load(inverses_ + lane));
  }

  Softmax competition() {
    const Index lanes = lanes_;
    for (Index i = 0; i < count_; ++i)
      for (Index at = i * lanes; at < (i + 1) * lanes; at += kLanes) store(shares_ + at, load(products_ + at) + offsets_[i]);
    return {shares_, count_, lanes, a_.scale, no_dropout_, nullptr, nullptr, 0};
  }

  // sums[slot] += weights[slot, position] * standardised(features[position]), and totals[slot] += the weights.
  void accumulate(const float* weights, const Tensor& features) {
    const Index width = a_.width, pitch = pitch_, lanes = lanes_, tile = tile_, stride = features.stride[1];
    const bool normed = a_.norm_weight.present;
    const T* from = row_of<const T>(features, sample_, position_);
    for (Index p = 0; p < tile; ++p, from += stride) {
      const float mean = normed ? means_[p] : 0, inverse = normed ? inverses_[p] : 1;
      float* const to = rows_ + p * pitch;
      for_vectors(width, [&](Index at, Index count) STATM_INLINED {
        prefetch(from + at, kTile * stride * sizeof(T));
        store(to + at, first_lanes((load(from + at, count) - mean) * inverse, count));
      });
    }
    Product{sums_, pitch, {weights, lanes, 1}, rows_, pitch, count_, tile, pitch, true}.compute();
    for (Index i = 0; i < count_; ++i) {
      Vec total = load(totals_ + i * kLanes);
      for (Index lane = 0; lane < lanes; lane += kLanes) total += first_lanes(load(weights + i * lanes + lane), tile - lane);
      store(totals_ + i * kLanes, total);
    }
  }

  void backward_tile(const float* d_offsets, const float* inverse_totals) {
    const Index lanes = lanes_, half = count_ * lanes;
    if (a_.v) multiply(a_.k, 1), multiply(a_.v, 1, 1);
    else multiply(a_.k, 2);
    float *const weights = shares_, *const d_logits = shares_ + half;
    for (Index i = 0; i < count_; ++i) {
      float* const grads = d_logits + i * lanes;
      const float* const products = products_ + half + i * lanes;
      for (Index lane = 0; lane < lanes; lane += kLanes) store(grads + lane, (load(products + lane) + d_offsets[i]) * inverse_totals[i]);
      if (a_.masks) add_row(grads, row_of<const T>(a_.masks, sample_, shown_[i]) + position_, tile_);
    }
    competition().backward(d_logits);
    for (Index lane = 0; lane < lanes; lane += kLanes) {
      Vec along{};
      for (Index i = 0, at = lane; i < count_; ++i, at += lanes) {
        const Vec weight = (load(weights + at) + a_.weight_epsilon) * inverse_totals[i];
        store(weights + at, weight);
        along += load(d_logits + at) * load(products_ + at) + weight * load(products_ + half + at);
      }
      store(along_ + lane, along / float(a_.width));
    }
    accumulate(d_logits, a_.k);
    Product{grads_, pitch_, {d_logits, 1, lanes}, factors_, pitch_, tile_, count_, pitch_}.compute();
    if (a_.v) write_grads(a_.d_k);
    Product{grads_, pitch_, {weights, 1, lanes}, factors_ + count_ * pitch_, pitch_, tile_, count_, pitch_, !a_.v}.compute();
    write_grads(a_.v ? a_.d_v : a_.d_k);
  }

  void write_grads(const Tensor& out) {
    const Index width = a_.width, pitch = pitch_;
    const bool normed = a_.norm_weight.present;
    T* to = row_of<T>(out, sample_, position_);
    for (Index p = 0, tile = tile_; p < tile; ++p, to += width) {
      const float *grad = grads_ + p * pitch, *unit = rows_ + p * pitch, along = along_[p], inverse = normed ? inverses_[p] : 1;
      for_vectors(width, [&](Index at, Index count) STATM_INLINED {
        prefetch(to + at);
        store(to + at, normed ? (load(grad + at) - load(unit + at) * along) * inverse : load(grad + at), count);
      });
    }
  }

  // The means' share of the norm's gradients is the whole sample's, so its first span takes it.
  void finish_backward(bool first_span, float* result) {
    clear(result, result_size(a_));
    float *const d_gain = result + a_.slots * result_pitch(a_), *const d_shift = d_gain + result_pitch(a_);
    for (Index i = 0; i < count_; ++i) {
      float *const d_query = result + shown_[i] * result_pitch(a_), *const sums = sums_ + i * pitch_;
      copy_row(d_query, sums, pitch_);
      if (!a_.norm_weight) continue;
      const T *query = row_of<const T>(a_.q, sample_, shown_[i]), *d_mean = row_of<const T>(a_.out, sample_, shown_[i]);
      const float* const mean = row_of<const float>(a_.kept, sample_, shown_[i]);
      const float d_offset = sum_lanes(load(totals_ + i * kLanes)), share = mean[a_.width] * inverse_total(a_, mean[a_.width]);
      for_vectors(a_.width, [&](Index at, Index count) STATM_INLINED {
        const Vec q = load(query + at, count), grad = first_span ? load(d_mean + at, count) : Vec{}, sum = load(sums + at);
        store(d_gain + at, load(d_gain + at) + q * sum + grad * load(mean + at, count));
        store(d_shift + at, load(d_shift + at) + q * d_offset + grad * share);
        store(d_query + at, sum * load(gain_ + at) + d_offset * load(gain_ + pitch_ + at));
      });
    }
  }

  const Slots& a_;
  const Index pitch_;
  const Dropout no_dropout_;
  Index sample_ = 0, count_ = 0, position_ = 0, tile_ = 0, lanes_ = 0;
  Index* shown_;
  // These hold the shown slots' queries first and, in the backward pass, their incoming gradients after them.
  float *factors_, *offsets_, *products_, *shares_;
  float *sums_, *totals_, *transposed_, *rows_, *grads_, *means_, *inverses_, *along_, *gain_;
};

// Runs `pass` on every span, and leaves each sample's sum in its first span's result. Calls `finish(sample, sum)`.
template <class T, class Pass, class Finish>
void sum_over_spans(const Slots& a, Pass pass, Finish finish) {
  const Index spans = larger(1, divide_up(a.positions, kSpan)), size = SlotWorker<T>::result_size(a);
  Arena sizing;
  sizing.take(a.batch * spans, size);
  const Block block(sizing.used());
  float* const results = reinterpret_cast<float*>(block.data());
  const int threads = threads_for(double(a.batch) * a.positions * a.width * (a.slots + 8) / 4, a.threads);
  const auto make_worker = [&](Arena& arena) { return SlotWorker<T>(a, arena); };
  parallel_for(a.batch * spans, threads, make_worker, [&](SlotWorker<T>& worker, Index task) {
    (worker.*pass)(task / spans, task % spans * kSpan, results + task * size);
  });
  for (Index sample = 0; sample < a.batch; ++sample) {
    float* const sum = results + sample * spans * size;
    for (Index span = 1; span < spans; ++span) add_row(sum, sum + span * size, size);
    finish(sample, sum);
  }
}

inline void slot_forward(const Slots& a) {
  prefer_huge_pages(a.masks);
  with_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    const T *gain = static_cast<const T*>(a.norm_weight.data), *shift = static_cast<const T*>(a.norm_bias.data);
    sum_over_spans<T>(a, &SlotWorker<T>::forward, [&](Index sample, const float* sums) {
      for (Index slot = 0; slot < a.slots; ++slot, sums += SlotWorker<T>::result_pitch(a)) {
        float* const kept = row_of<float>(a.kept, sample, slot);
        const float total = kept[a.width] = sums[padded(a.width)], inverse = inverse_total(a, total);
        for_vectors(a.width, [&](Index at, Index count) STATM_INLINED {
          const Vec mean = load(sums + at) * inverse;
          store(kept + at, mean, count);
          store(row_of<T>(a.out, sample, slot) + at, gain ? mean * load(gain + at, count) + total * inverse * load(shift + at, count) : mean, count);
        });
      }
    });
  });
}

inline void slot_backward(const Slots& a) {
  for (const Tensor* output : {&a.d_k, &a.d_v}) prefer_huge_pages(*output);
  with_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    const Index pitch = SlotWorker<T>::result_pitch(a);
    const Block block(2 * pitch * sizeof(float));
    float* const d_norm = reinterpret_cast<float*>(block.data());
    clear(d_norm, 2 * pitch);
    sum_over_spans<T>(a, &SlotWorker<T>::backward, [&](Index sample, const float* sums) {
      for (Index slot = 0; slot < a.slots; ++slot) unpack_row(row_of<T>(a.d_q, sample, slot), sums + slot * pitch, a.width);
      add_row(d_norm, sums + a.slots * pitch, 2 * pitch);
    });
    if (!a.norm_weight) return;
    unpack_row(static_cast<T*>(a.d_norm_weight.data), d_norm, a.width);
    unpack_row(static_cast<T*>(a.d_norm_bias.data), d_norm + pitch, a.width);
  });
}

}  // namespace statm::STATM_ISA
