// The temporal branch in which a slot attends only to its own past: queries [N, H, E] on a ring [L, N, H, E].
// Each row, a slot's head, has keys of its own, so the cost is in reading the ring.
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

// kHeadDim is head_dim, or 0 to read it at run time.
template <class T, int kHeadDim>
class OwnPastAttention {
 public:
  OwnPastAttention(const TimeSpace& args, Index max_rows, Arena& arena, bool backward_pass) : args_(args) {
    const Index rows = args.all_slots ? 0 : padded(max_rows);
    offsets_ = arena.take<Index>(rows);
    grad_offsets_ = arena.take<Index>(backward_pass ? rows : 0);
    row_keys_ = arena.take<std::uint32_t>(rows);
    query_ = arena.take(rows, pitch());
    weights_ = arena.take(args.length, rows);
    grad_output_ = arena.take(backward_pass ? rows : 0, pitch());
    grad_query_ = arena.take(backward_pass ? rows : 0, pitch());
    grad_weights_ = arena.take(backward_pass ? args.length : 0, rows);
  }

  // `out` is the share's [slots, heads, padded head_dim].
  void forward(const Branch<T>& branch, const Share& share, float* out) {
    prepare(branch, share).forward();
    clear(out, rows_ * pitch());
    add_weighted(out, weights_, branch.values, branch.age_values);
  }

  void backward(const Branch<T>& branch, const Share& share, const BranchGrads<T>& grads, bool stream_ring) {
    const Softmax softmax = prepare(branch, share);
    pack(grad_output_, grads.grad_output);
    dot_entries(grad_weights_, grad_output_, branch.values, branch.age_values);
    softmax.backward(grad_weights_);
    if (stream_ring) {
      write_ring_grads<std::is_same_v<T, float>>(branch, grads);
      finish_streaming();
    } else {
      write_ring_grads<false>(branch, grads);
    }
    locate(grads.query);
    for (Index row = 0; row < rows_; ++row) {
      unpack_row(grads.query.data + offsets_[row], grad_query_ + row * pitch(), head_dim());
    }
  }

 private:
  Index head_dim() const { return kHeadDim ? kHeadDim : args_.head_dim; }
  Index pitch() const { return padded(head_dim()); }

  // Packs the share's queries, and leaves their scores [frames, rows] in `weights_`.
  Softmax prepare(const Branch<T>& branch, const Share& share) {
    ring_ = branch.ring;
    share_ = share;
    rows_ = share.slots * share.heads;
    for (Index row = 0; args_.dropout.active && row < padded(rows_); ++row) {
      const Index slot = share.first_slot + row / share.heads;
      const Index head = share.first_head + row % share.heads;
      row_keys_[row] = dropout_row_key(args_.dropout, (branch.sample * args_.slots + slot) * args_.heads + head);
    }
    pack(query_, branch.query);
    dot_entries(weights_, query_, branch.keys, branch.age_keys);
    return {.weights = weights_,
            .keys = ring_.filled,
            .queries = padded(rows_),
            .scale = args_.scale,
            .dropout = args_.dropout,
            .row_keys = row_keys_,
            .key_numbers = nullptr,
            .branch = kTime};
  }

  // Finds each row within a frame of `view`. Padding rows repeat the last one.
  template <class AnyView>
  void locate(const AnyView& view) {
    // Whole slots or frames ahead, so as to fetch this task's share and not another thread's.
    const Index step_bytes = larger(1, (share_.slots < args_.slots ? view.frame_stride : view.slot_stride) * sizeof(T));
    ahead_ = divide_up(8192, step_bytes) * step_bytes;
    Index row = 0;
    for (Index slot = share_.first_slot; slot < share_.first_slot + share_.slots; ++slot) {
      for (Index head = share_.first_head; head < share_.first_head + share_.heads; ++head) {
        offsets_[row++] = slot * view.slot_stride + head * view.head_stride;
      }
    }
    for (; row < padded(rows_); ++row) {
      offsets_[row] = offsets_[rows_ - 1];
    }
  }

  void pack(float* to, const View<const T>& frame) {
    locate(frame);
    for (Index row = 0; row < padded(rows_); ++row) {
      pack_row(to + row * pitch(), frame.data + offsets_[row], head_dim());
    }
  }

  // Calls `read(position, frame, is_ring)` for the ring and then its age table. Scores and outputs are linear in
  // the entries, so the table is only a second pass.
  template <class Read>
  STATM_INLINE void read_frames(const View<const T>& ring, const View<const T>& table, Read read) {
    for (const View<const T>* view : {&ring, &table}) {
      if (!view->data) {
        continue;
      }
      locate(*view);
      for (Index position = 0; position < ring_.filled; ++position) {
        read(position, view->row(view == &ring ? position : ring_.age(position), 0, 0), view == &ring);
      }
    }
  }

  // out[position, row] = rows[row] . entry[position, row]
  void dot_entries(float* out, const float* rows, const View<const T>& ring, const View<const T>& table) {
    read_frames(ring, table, [&](Index position, const T* frame, bool is_ring) STATM_INLINED {
      const Index columns = padded(rows_);
      const Index head_dim = this->head_dim();
      const Index pitch = this->pitch();
      const Index ahead = ahead_;
      for (Index first = 0; first < columns; first += kLanes) {
        const Index* offsets = offsets_ + first;
        const float* left = rows + first * pitch;
        const Vec sums = sum_each([&](int row) STATM_INLINED {
          const T* entry = frame + offsets[row];
          Vec sum{};
          for_vectors(head_dim, [&](Index column, Index lanes) STATM_INLINED {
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
    const Index rows = rows_;
    const Index head_dim = this->head_dim();
    const Index pitch = this->pitch();
    const Index* const offsets = offsets_;
    read_frames(ring, table, [&](Index position, const T* frame, bool) STATM_INLINED {
      for (Index row = 0, ahead = ahead_; row < rows; ++row) {
        const Vec factor = splat(factors[position * padded(rows) + row]);
        const T* const entry = frame + offsets[row];
        float* const sum = out + row * pitch;
        for_vectors(head_dim, [&](Index column, Index lanes) STATM_INLINED {
          prefetch(entry + column, ahead);
          store(sum + column, multiply_add(factor, load(entry + column, lanes), load(sum + column)));
        });
      }
    });
  }

  // The ring's gradients, with zeros where no frame was written; and the queries', whose arithmetic the writes hide.
  template <bool kStream>
  void write_ring_grads(const Branch<T>& branch, const BranchGrads<T>& grads) {
    const Index rows = rows_;
    const Index head_dim = this->head_dim();
    const Index pitch = this->pitch();
    clear(grad_query_, rows * pitch);
    add_weighted(grad_query_, grad_weights_, {}, branch.age_keys);
    locate(grads.keys);  // which is dense, as the values' gradient is
    std::memcpy(grad_offsets_, offsets_, rows * sizeof(Index));
    const Index ahead = ahead_;
    const Index* const offsets = offsets_;
    const Index* const grad_offsets = grad_offsets_;
    locate(branch.keys);
    const Index key_ahead = ahead_;
    // In bytes from a key. The second holds if the values are laid out as the keys are, and is harmless if not.
    const Index next_keys = args_.keys.stride[0] * sizeof(T);
    const Index next_values = next_keys + (address(branch.values.data) - address(branch.keys.data));
    for (Index position = 0; position < ring_.length; ++position) {
      for (Index row = 0; row < rows; ++row) {
        T* const grad_key = grads.keys.row(position, 0, 0) + grad_offsets[row];
        T* const grad_value = grads.values.row(position, 0, 0) + grad_offsets[row];
        if (position >= ring_.filled) {
          clear(grad_key, head_dim);
          clear(grad_value, head_dim);
          continue;
        }
        const Vec grad_score = splat(grad_weights_[position * padded(rows) + row]);
        const Vec weight = splat(weights_[position * padded(rows) + row]);
        const T* const key = branch.keys.row(position, 0, 0) + offsets[row];
        const float* const query = query_ + row * pitch;
        const float* const grad_output = grad_output_ + row * pitch;
        float* const grad_query = grad_query_ + row * pitch;
        for_vectors(head_dim, [&](Index column, Index lanes) STATM_INLINED {
          store(grad_query + column, multiply_add(grad_score, load(key + column, lanes), load(grad_query + column)));
          if constexpr (kStream) {  // these writes need no reads, so the next sample's ring is read meanwhile
            prefetch(key + column, key_ahead);
            prefetch_far(key + column, next_keys);
            prefetch_far(key + column, next_values);
            stream(grad_key + column, load(query + column) * grad_score);
            stream(grad_value + column, load(grad_output + column) * weight);
          } else {
            prefetch(grad_key + column, ahead);
            prefetch(grad_value + column, ahead);
            store(grad_key + column, load(query + column) * grad_score, lanes);
            store(grad_value + column, load(grad_output + column) * weight, lanes);
          }
        });
      }
    }
  }

  const TimeSpace& args_;
  Ring ring_{};
  Share share_{};
  Index rows_ = 0;                             // the share's slots * heads
  Index ahead_ = 0;                            // how far to prefetch, in bytes
  Index *offsets_, *grad_offsets_;             // [rows]: where each row is within a frame
  std::uint32_t* row_keys_;                    // [rows]: dropout's hash of each query
  float *query_, *grad_query_, *grad_output_;  // [rows, E]
  float *weights_, *grad_weights_;             // [frames, rows]
};

}  // namespace statm::STATM_ISA
