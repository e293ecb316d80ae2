// Attention in which all slots see the same keys: the spatial branch, and the all-slot temporal one.
// The visible keys of one head are gathered into scratch, after which everything is a small matrix product.
#pragma once

#include "matrix.h"
#include "parallel.h"
#include "ring.h"
#include "softmax.h"

namespace statm::STATM_ISA {

// kWidth is the head width, or 0 to read it at run time.
template <class T, int kWidth>
class SharedAttention {
 public:
  SharedAttention(const TimeSpace& a, Arena& arena, bool training)
      : a_(a), pitch_(padded(a.width)), queries_(padded(a.slots)) {
    const Index most_keys = larger(a.all_slots ? a.length : 0, 1) * a.slots;
    numbers_ = arena.take<Index>(most_keys);
    row_keys_ = arena.take<std::uint32_t>(queries_);
    transposed_ = arena.take(pitch_, queries_);
    keys_ = arena.take(most_keys, pitch_);
    values_ = arena.take(most_keys, pitch_);
    weights_ = arena.take(most_keys, queries_);
    d_weights_ = arena.take(training ? most_keys : 0, queries_);
    rows_ = arena.take(training ? a.slots : 0, pitch_);
  }

  Lookahead lookahead;

  // Writes a padded row for each slot, `out_pitch` apart.
  void forward(const Branch<T>& branch, Index head, float* out, Index out_pitch) {
    prepare(branch, head).forward();
    if (a_.window && !values_are_finite()) {  // a weight of zero would not keep NaN from the rows that cannot see it
      for (Index row = 0; row < a_.slots; ++row) {
        const Index first = larger(0, row - a_.window + 1);
        const Factor weights{weights_ + first * queries_ + row, 1, queries_};
        Product{out + row * out_pitch, out_pitch, weights, value_rows_ + first * value_pitch_, value_pitch_, 1, row - first + 1, pitch_}.compute();
      }
      return;
    }
    Product{out, out_pitch, {weights_, 1, queries_}, value_rows_, value_pitch_, a_.slots, count_, pitch_, false, &lookahead}.compute();
  }

  void backward(const Branch<T>& branch, Index head, const BranchGrads<T>& grads) {
    const Softmax softmax = prepare(branch, head);
    times_each_slot(d_weights_, {value_rows_, value_pitch_, 1}, grads.out, head);
    softmax.backward(d_weights_);
    Product{rows_, pitch_, {d_weights_, 1, queries_}, key_rows_, key_pitch_, a_.slots, count_, pitch_, false, &lookahead}.compute();
    for (Index slot = 0; slot < a_.slots; ++slot) unpack_row(grads.query.row(0, slot, head), rows_ + slot * pitch_, width());
    spread(grads.keys, d_weights_, branch.query, branch.ring, head);
    spread(grads.values, weights_, grads.out, branch.ring, head);
  }

 private:
  Index width() const { return kWidth ? kWidth : a_.width; }

  bool values_are_finite() const {
    Bits not_zero{};
    for (Index key = 0; key < count_; ++key)
      for (Index at = 0; at < pitch_; at += kLanes) not_zero |= Bits(load(value_rows_ + key * value_pitch_ + at) * 0.f) << 1;
    return sum_lanes(not_zero ? splat(1) : Vec{}) == 0;
  }

  Softmax prepare(const Branch<T>& branch, Index head) {
    const Tensor& mask = a_.slot_mask;
    const auto* shown = mask ? static_cast<const std::uint8_t*>(mask.data) + branch.sample * mask.stride[0] : nullptr;
    const Index width = this->width();
    count_ = 0;
    key_rows_ = keys_, value_rows_ = values_, key_pitch_ = value_pitch_ = pitch_;
    if constexpr (kWidth && std::is_same_v<T, float>) {
      if (branch.kind == kSpace && !shown) {  // whole vectors of floats, evenly spaced: they can be read in place
        key_rows_ = branch.keys.row(0, 0, head), key_pitch_ = branch.keys.slot_stride;
        value_rows_ = branch.values.row(0, 0, head), value_pitch_ = branch.values.slot_stride;
        for (; count_ < a_.slots; ++count_) numbers_[count_] = count_;
      }
    }
    for (Index frame = 0; key_rows_ == keys_ && frame < branch.ring.filled; ++frame) {
      const Index age = branch.ring.age(frame);
      for (Index slot = 0; slot < a_.slots; ++slot) {
        if (shown && !shown[slot]) continue;
        float *key = keys_ + count_ * pitch_, *value = values_ + count_ * pitch_;
        pack_row(key, branch.keys.row(frame, slot, head), width);
        pack_row(value, branch.values.row(frame, slot, head), width);
        if (branch.age_keys.data) add_row(key, branch.age_keys.row(age, 0, head), width);
        if (branch.age_values.data) add_row(value, branch.age_values.row(age, 0, head), width);
        numbers_[count_++] = frame * a_.slots + slot;
      }
    }
    for (Index slot = 0; a_.dropout.active && slot < queries_; ++slot)
      row_keys_[slot] = dropout_row_key(a_.dropout, (branch.sample * a_.slots + slot) * a_.heads + head);
    times_each_slot(weights_, {key_rows_, key_pitch_, 1}, branch.query, head);
    return {weights_, count_, queries_, a_.scale, a_.dropout, row_keys_, numbers_, branch.kind, a_.window};
  }

  // out[key, slot] = entries[key] . frame[slot]
  void times_each_slot(float* out, const Factor& entries, const View<const T>& frame, Index head) {
    pack_transposed(transposed_, frame.row(0, 0, head), frame.slot_stride, a_.slots, width());
    Product{out, queries_, entries, transposed_, queries_, count_, width(), queries_, false, &lookahead}.compute();
  }

  // out[key] = the sum over slots of factors[key, slot] * frame[slot], and zeros for keys that were not seen.
  void spread(const View<T>& out, const float* factors, const View<const T>& frame, const Ring& ring, Index head) {
    const Index width = this->width();
    for (Index slot = 0; slot < a_.slots; ++slot) pack_row(rows_ + slot * pitch_, frame.row(0, slot, head), width);
    float* const sums = values_;  // which are no longer needed
    Product{sums, pitch_, {factors, queries_, 1}, rows_, pitch_, count_, a_.slots, pitch_, false, &lookahead}.compute();
    for (Index position = 0, key = 0; position < ring.length; ++position) {
      for (Index slot = 0; slot < a_.slots; ++slot) {
        T* const row = out.row(position, slot, head);
        if (key < count_ && numbers_[key] == position * a_.slots + slot) unpack_row(row, sums + key++ * pitch_, width);
        else clear(row, width);
      }
    }
  }

  const TimeSpace& a_;
  const Index pitch_, queries_;
  Index count_ = 0, key_pitch_ = 0, value_pitch_ = 0;
  const float *key_rows_ = nullptr, *value_rows_ = nullptr;
  Index* numbers_;
  std::uint32_t* row_keys_;
  float *transposed_, *keys_, *values_, *weights_, *d_weights_, *rows_;
};

}  // namespace statm::STATM_ISA
