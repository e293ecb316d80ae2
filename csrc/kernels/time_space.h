// Time-space attention, forward and backward. For each slot and head, with outputs [B, N, H, E]:
//
//   temporal = softmax(scale * q_time . keys) @ values    over the filled frames of the ring, [B, L, N, H, E]
//   spatial  = softmax(scale * q . k) @ v                 over the slots of this frame, [B, N, H, E]
//
// The backward pass recomputes the softmax. A task is some heads of one sample, and no two tasks share an output.
#pragma once

#include "own_past_attention.h"
#include "shared_attention.h"

namespace statm::STATM_ISA {

// The part of the ring's gradient that the task of these heads writes. It is whole slots, since threads that write
// different heads of one slot take cache lines from each other.
inline Share own_past_share(const TimeSpace& args, Index first_head, Index heads) {
  const Index first_slot = args.slots * first_head / args.heads;
  return {.first_slot = first_slot,
          .slots = args.slots * (first_head + heads) / args.heads - first_slot,
          .first_head = 0,
          .heads = args.heads};
}

// Whether the ring's gradients are written past the caches. That takes rows of whole, aligned cache lines.
inline bool streams_ring(const TimeSpace& args, const TimeSpaceGrads& grads) {
  constexpr Index kLine = 64;
  constexpr Index kMinBytes = 4 << 20;  // of each; smaller ones are likely to be in a cache still
  const bool is_aligned =
      (address(grads.keys.data) | address(grads.values.data) | args.head_dim * sizeof(float)) % kLine == 0;
  const bool is_large = args.batch * grads.keys.stride[0] * Index(sizeof(float)) >= kMinBytes;
  return args.dtype == Dtype::Float32 && is_aligned && is_large && !grads.ring_is_read_next;
}

template <class T, int kHeadDim>
class TimeSpaceWorker {
 public:
  TimeSpaceWorker(const TimeSpace& args, Index max_heads, Arena& arena, bool backward_pass)
      : args_(args),
        pitch_(padded(args.head_dim)),
        shared_(args, arena, backward_pass),
        own_past_(args, divide_up(args.slots * max_heads, args.heads) * args.heads, arena, backward_pass) {
    time_ = arena.take(backward_pass ? 0 : args.slots * max_heads, pitch_);
    one_head_ = arena.take(backward_pass ? 0 : args.slots, pitch_);
  }

  void forward(Index sample, Index first_head, Index heads, const TimeSpaceOutputs& outputs) {
    const Branch<T> time = Branch<T>::time(args_, sample);
    const Branch<T> space = Branch<T>::space(args_, sample);
    const View<T> out(outputs.out, sample);
    const View<T> out_space(outputs.out_space, sample);
    const Index head_dim = kHeadDim ? kHeadDim : args_.head_dim;
    look_ahead(sample + 1, {&outputs.out, &outputs.out_space});
    if (args_.q_time && !args_.all_slots) {
      own_past_.forward(time, {.first_slot = 0, .slots = args_.slots, .first_head = first_head, .heads = heads}, time_);
    }
    for (Index i = 0, head = first_head; i < heads; ++i, ++head) {
      if (args_.q_time && args_.all_slots) {
        shared_.forward(time, head, time_ + i * pitch_, heads * pitch_);
      }
      if (args_.q) {
        shared_.forward(space, head, one_head_, pitch_);
      }
      for (Index slot = 0; slot < args_.slots; ++slot) {
        float* time_row = time_ + (slot * heads + i) * pitch_;
        float* space_row = one_head_ + slot * pitch_;
        if (outputs.out_space) {
          unpack_row(out_space.row(0, slot, head), space_row, head_dim);
        } else if (args_.q_time && args_.q) {
          add_row(time_row, space_row, head_dim);
        }
        unpack_row(out.row(0, slot, head), args_.q_time ? time_row : space_row, head_dim);
      }
    }
  }

  void backward(Index sample, Index first_head, Index heads, const TimeSpaceGrads& grads) {
    const Branch<T> time = Branch<T>::time(args_, sample);
    const Branch<T> space = Branch<T>::space(args_, sample);
    const BranchGrads<T> grad_time{.grad_output = {grads.time, sample},
                                   .query = {grads.q_time, sample},
                                   .keys = {grads.keys, sample},
                                   .values = {grads.values, sample}};
    const BranchGrads<T> grad_space{.grad_output = {grads.space, sample},
                                    .query = {grads.q, sample},
                                    .keys = {grads.k, sample},
                                    .values = {grads.v, sample}};
    const Tensor none;
    look_ahead(sample + 1, {&grads.q, &grads.k, &grads.v, &grads.q_time, &grads.time,
                            grads.space.data == grads.time.data ? &none : &grads.space});
    const Share share = own_past_share(args_, first_head, heads);
    if (args_.q_time && !args_.all_slots && share.slots) {
      own_past_.backward(time, share, grad_time, streams_ring(args_, grads));
    }
    for (Index head = first_head; head < first_head + heads; ++head) {
      if (args_.q_time && args_.all_slots) {
        shared_.backward(time, head, grad_time);
      }
      if (args_.q) {
        shared_.backward(space, head, grad_space);
      }
    }
  }

 private:
  // The spatial branch is all arithmetic, which is the time to fetch the next sample's frames.
  void look_ahead(Index sample, std::initializer_list<const Tensor*> more) {
    shared_.lookahead.clear();
    if (sample >= args_.batch) {
      return;
    }
    const Index row = args_.heads * args_.head_dim;
    for (const auto& frames : {more, {&args_.v, &args_.k, &args_.q, &args_.q_time}}) {
      for (const Tensor* frame : frames) {
        const View<const T> view(*frame, sample);
        if (!view.data || view.head_stride != args_.head_dim) {
          continue;
        }
        if (view.slot_stride == row) {
          shared_.lookahead.add(view.data, args_.slots * row * sizeof(T));
        }
        // Scattered rows are asked for at once, which at least keeps many reads in flight.
        for (Index slot = 0; view.slot_stride != row && slot < args_.slots; ++slot) {
          for (Index at = 0; at < row; at += 64 / sizeof(T)) {
            __builtin_prefetch(view.row(0, slot, 0) + at, 0, 2);
          }
        }
      }
    }
  }

  const TimeSpace& args_;
  const Index pitch_;
  SharedAttention<T, kHeadDim> shared_;
  OwnPastAttention<T, kHeadDim> own_past_;
  float* time_;      // [slots, heads, E]: the temporal output
  float* one_head_;  // [slots, E]: the spatial output of one head
};

// Calls `run` with a null pointer to the worker's type. Common values of head_dim get unrolled rows.
template <class T, class Run>
void with_head_dim([[maybe_unused]] Index head_dim, Run run) {
  if constexpr (kLanes > 4) {
    if (head_dim == 32) {
      return run(static_cast<TimeSpaceWorker<T, 32>*>(nullptr));
    }
    if (head_dim == 48) {
      return run(static_cast<TimeSpaceWorker<T, 48>*>(nullptr));
    }
    if (head_dim == 64) {
      return run(static_cast<TimeSpaceWorker<T, 64>*>(nullptr));
    }
  }
  run(static_cast<TimeSpaceWorker<T, 0>*>(nullptr));
}

// Calls `run(worker, sample, first head, heads)`. Heads are split only as far as the threads need: together, they
// are one contiguous read.
template <class Run>
void for_each_task(const TimeSpace& args, bool backward_pass, Run run) {
  if (args.batch == 0 || args.slots == 0 || args.heads == 0 || args.head_dim == 0) {
    return;
  }
  const double keys = double(args.length) * (args.all_slots ? args.slots : 1) + (args.q ? args.slots : 0);
  const int threads =
      threads_for(keys * args.batch * args.slots * args.heads * args.head_dim * (backward_pass ? 5 : 2), args.threads);
  const bool balanced = args.batch % threads == 0 || args.batch >= 8 * threads;
  // Where threads share no cache, dividing a small ring's gradient between them costs more than it saves.
  const bool contended = backward_pass && !args.all_slots && args.length > args.slots &&
                         args.length * args.slots * args.heads * args.head_dim < 1 << 18;
  const Index max_heads = balanced || contended ? args.heads : divide_up(args.heads, smaller(args.heads, threads));
  const Index groups = divide_up(args.heads, max_heads);
  const auto run_all = [&](auto* type) {
    using Worker = std::remove_pointer_t<decltype(type)>;
    const auto make_worker = [&](Arena& arena) { return Worker(args, max_heads, arena, backward_pass); };
    parallel_for(args.batch * groups, threads, make_worker, [&](Worker& worker, Index task) {
      const Index first_head = task % groups * max_heads;
      run(worker, task / groups, first_head, smaller(max_heads, args.heads - first_head));
    });
  };
  with_dtype(args.dtype, [&](auto element) { with_head_dim<decltype(element)>(args.head_dim, run_all); });
}

// An age table's gradient is the ring's, summed over samples and slots by age.
template <class T>
void sum_by_age(const TimeSpace& args, const Tensor& grad_ring, const Tensor& grad_table) {
  if (!grad_table) {
    return;
  }
  const Index row_size = args.heads * args.head_dim;
  const int threads = threads_for(double(args.batch) * args.length * args.slots * row_size, args.threads);
  parallel_for(
      args.length, threads, [&](Arena& arena) { return arena.take(padded(row_size)); },
      [&](float* sum, Index age) {
        clear(sum, padded(row_size));
        for (Index sample = 0; sample < args.batch; ++sample) {
          const Index position = Ring::of(args, sample).age(age);
          for (Index slot = 0; slot < args.slots; ++slot) {
            add_row(sum, View<const T>(grad_ring, sample).row(position, slot, 0), row_size);
          }
        }
        unpack_row(static_cast<T*>(grad_table.data) + age * row_size, sum, row_size);
      });
}

inline void time_space_forward(const TimeSpace& args, const TimeSpaceOutputs& outputs) {
  for (const Tensor* output : {&outputs.out, &outputs.out_space}) {
    prefer_huge_pages(*output);
  }
  for_each_task(args, false, [&](auto& worker, auto... task) { worker.forward(task..., outputs); });
}

inline void time_space_backward(const TimeSpace& args, const TimeSpaceGrads& grads) {
  for (const Tensor* output : {&grads.q_time, &grads.keys, &grads.values, &grads.q, &grads.k, &grads.v}) {
    prefer_huge_pages(*output);
  }
  for_each_task(args, true, [&](auto& worker, auto... task) { worker.backward(task..., grads); });
  with_dtype(args.dtype, [&](auto element) {
    sum_by_age<decltype(element)>(args, grads.keys, grads.age_keys);
    sum_by_age<decltype(element)>(args, grads.values, grads.age_values);
  });
}

}  // namespace statm::STATM_ISA
