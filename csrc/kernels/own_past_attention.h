// Corresponding-slot attention. Each row, a slot's head, has keys of its own, so the cost is in reading the ring.
// That is done frame by frame, in the order in which it lies in memory.
#pragma once

#include "matrix.h"
#include "parallel.h"
#include "ring.h"
#include "softmax.h"

namespace statm::STATM_ISA {

// Some heads of some slots, of one sample.
struct Share {
  Index first_slot, slots, first_head, heads;
};

// kWidth is the head width, or 0 to read it at run time.
template <class T, int kWidth>
class OwnPastAttention {
 public:
  OwnPastAttention(const TimeSpace& a, Index most_rows, Arena& arena, bool training) : a_(a) {
    const Index rows = a.all_slots ? 0 : padded(most_rows);
    offsets_ = arena.take<Index>(rows);
    grad_offsets_ = arena.take<Index>(training ? rows : 0);
    row_keys_ = arena.take<std::uint32_t>(rows);
    query_ = arena.take(rows, pitch());
    weights_ = arena.take(a.length, rows);
    d_out_ = arena.take(training ? rows : 0, pitch());
    d_query_ = arena.take(training ? rows : 0, pitch());
    d_weights_ = arena.take(training ? a.length : 0, rows);
  }

  // `out` is the share's [slots, heads, padded width].
  void forward(const Branch<T>& branch, const Share& share, float* out) {
    prepare(branch, share).forward();
    clear(out, rows_ * pitch());
    add_weighted(out, weights_, branch.values, branch.age_values);
  }

  void backward(const Branch<T>& branch, const Share& share, const BranchGrads<T>& grads) {
    const Softmax softmax = prepare(branch, share);
    pack(d_out_, grads.out);
    products(d_weights_, d_out_, branch.values, branch.age_values);
    softmax.backward(d_weights_);
    spread(branch, grads);
    locate(grads.query);
    for (Index row = 0; row < rows_; ++row) unpack_row(grads.query.data + offsets_[row], d_query_ + row * pitch(), width());
  }

 private:
  Index width() const { return kWidth ? kWidth : a_.width; }
  Index pitch() const { return padded(width()); }

  Softmax prepare(const Branch<T>& branch, const Share& share) {
    ring_ = branch.ring, share_ = share, rows_ = share.slots * share.heads;
    for (Index row = 0; a_.dropout.active && row < padded(rows_); ++row) {
      const Index slot = share.first_slot + row / share.heads, head = share.first_head + row % share.heads;
      row_keys_[row] = dropout_row_key(a_.dropout, (branch.sample * a_.slots + slot) * a_.heads + head);
    }
    pack(query_, branch.query);
    products(weights_, query_, branch.keys, branch.age_keys);
    return {weights_, ring_.filled, padded(rows_), a_.scale, a_.dropout, row_keys_, nullptr, kTime};
  }

  // Finds each row within a frame of `view`. Padding rows repeat the last one.
  template <class AnyView>
  void locate(const AnyView& view) {
    // Whole slots or frames ahead, so as to fetch this task's share and not another thread's.
    const Index step_bytes = larger(1, (share_.slots < a_.slots ? view.frame_stride : view.slot_stride) * sizeof(T));
    ahead_ = divide_up(4096, step_bytes) * step_bytes;
    Index row = 0;
    for (Index slot = share_.first_slot; slot < share_.first_slot + share_.slots; ++slot)
      for (Index head = share_.first_head; head < share_.first_head + share_.heads; ++head)
        offsets_[row++] = slot * view.slot_stride + head * view.head_stride;
    for (; row < padded(rows_); ++row) offsets_[row] = offsets_[rows_ - 1];
  }

  void pack(float* to, const View<const T>& frame) {
    locate(frame);
    for (Index row = 0; row < padded(rows_); ++row) pack_row(to + row * pitch(), frame.data + offsets_[row], width());
  }

  // Calls `read(position, frame, is_ring)` for the ring and then its age table. Both attention products are linear in
  // the entries, so the table is only a second pass.
  template <class Read>
  STATM_INLINE void read_frames(const View<const T>& ring, const View<const T>& table, Read read) {
    for (const View<const T>* view : {&ring, &table}) {
      if (!view->data) continue;
      locate(*view);
      for (Index position = 0; position < ring_.filled; ++position)
        read(position, view->row(view == &ring ? position : ring_.age(position), 0, 0), view == &ring);
    }
  }

  // out[position, row] = rows[row] . entry[position, row]
  void products(float* out, const float* rows, const View<const T>& ring, const View<const T>& table) {
    read_frames(ring, table, [&](Index position, const T* frame, bool is_ring) STATM_INLINED {
      const Index columns = padded(rows_), width = this->width(), pitch = this->pitch(), ahead = ahead_;
      for (Index first = 0; first < columns; first += kLanes) {
        const Index* offsets = offsets_ + first;
        const float* left = rows + first * pitch;
        const Vec sums = sum_each([&](int row) STATM_INLINED {
          const T* entry = frame + offsets[row];
          Vec sum{};
          for_vectors(width, [&](Index column, Index lanes) STATM_INLINED {
            prefetch(entry + column, ahead);
            sum = multiply_add(load(left + row * pitch + column), load(entry + column, lanes), sum);
          });
          return sum;
        });
        float* const to = out + position * columns + first;
        store(to, is_ring ? sums : sums + load(to));
      }
    });
  }

  // out[row] += the sum over positions of factors[position, row] * entry[position, row]
  void add_weighted(float* out, const float* factors, const View<const T>& ring, const View<const T>& table) {
    const Index rows = rows_, width = this->width(), pitch = this->pitch();
    const Index* const offsets = offsets_;
    read_frames(ring, table, [&](Index position, const T* frame, bool) STATM_INLINED {
      for (Index row = 0, ahead = ahead_; row < rows; ++row) {
        const Vec factor = splat(factors[position * padded(rows) + row]);
        const T* const entry = frame + offsets[row];
        float* const sum = out + row * pitch;
        for_vectors(width, [&](Index column, Index lanes) STATM_INLINED {
          prefetch(entry + column, ahead);
          store(sum + column, multiply_add(factor, load(entry + column, lanes), load(sum + column)));
        });
      }
    });
  }

  // The ring's gradients, with zeros where no frame was written; and the queries', whose arithmetic the writes hide.
  void spread(const Branch<T>& branch, const BranchGrads<T>& grads) {
    const Index rows = rows_, width = this->width(), pitch = this->pitch();
    clear(d_query_, rows * pitch);
    add_weighted(d_query_, d_weights_, {}, branch.age_keys);
    locate(grads.keys);  // which is dense, as the values' gradient is
    std::memcpy(grad_offsets_, offsets_, rows * sizeof(Index));
    const Index ahead = ahead_, *const offsets = offsets_, *const grad_offsets = grad_offsets_;
    locate(branch.keys);
    for (Index position = 0; position < ring_.length; ++position) {
      for (Index row = 0; row < rows; ++row) {
        T *const d_key = grads.keys.row(position, 0, 0) + grad_offsets[row], *const d_value = grads.values.row(position, 0, 0) + grad_offsets[row];
        if (position >= ring_.filled) {
          clear(d_key, width), clear(d_value, width);
          continue;
        }
        const Vec d_product = splat(d_weights_[position * padded(rows) + row]), weight = splat(weights_[position * padded(rows) + row]);
        const T* const key = branch.keys.row(position, 0, 0) + offsets[row];
        const float *const query = query_ + row * pitch, *const d_out = d_out_ + row * pitch;
        float* const d_query = d_query_ + row * pitch;
        for_vectors(width, [&](Index column, Index lanes) STATM_INLINED {
          prefetch(d_key + column, ahead), prefetch(d_value + column, ahead);
          store(d_query + column, multiply_add(d_product, load(key + column, lanes), load(d_query + column)));
          store(d_key + column, load(query + column) * d_product, lanes);
          store(d_value + column, load(d_out + column) * weight, lanes);
        });
      }
    }
  }

  const TimeSpace& a_;
  Ring ring_{};
  Share share_{};
  Index rows_ = 0, ahead_ = 0;
  Index *offsets_, *grad_offsets_;
  std::uint32_t* row_keys_;
  float *query_, *weights_, *d_out_, *d_query_, *d_weights_;
};

}  // namespace statm::STATM_ISA
