// Time-space attention, forward and backward. A task is some heads of one sample, and no two tasks share an output.
#pragma once

#include "own_past_attention.h"
#include "shared_attention.h"

namespace statm::STATM_ISA {

// The part of the ring's gradient that the task of these heads writes. It is whole slots, since threads that write
// different heads of one slot take cache lines from each other.
inline Share own_past_share(const TimeSpace& a, Index first_head, Index heads) {
  const Index first_slot = a.slots * first_head / a.heads;
  return {first_slot, a.slots * (first_head + heads) / a.heads - first_slot, 0, a.heads};
}

template <class T, int kWidth>
class TimeSpaceWorker {
 public:
  TimeSpaceWorker(const TimeSpace& a, Index most_heads, Arena& arena, bool training)
      : a_(a), pitch_(padded(a.width)), shared_(a, arena, training), own_past_(a, divide_up(a.slots * most_heads, a.heads) * a.heads, arena, training) {
    time_ = arena.take(training ? 0 : a.slots * most_heads, pitch_);
    one_head_ = arena.take(training ? 0 : a.slots, pitch_);
  }

  void forward(Index sample, Index first_head, Index heads, const TimeSpaceOutputs& outputs) {
    const Branch<T> time = Branch<T>::time(a_, sample), space = Branch<T>::space(a_, sample);
    const View<T> out(outputs.out, sample), out_space(outputs.out_space, sample);
    const Index width = kWidth ? kWidth : a_.width;
    look_ahead(sample + 1, {&outputs.out, &outputs.out_space});
    if (a_.q_time && !a_.all_slots) own_past_.forward(time, {0, a_.slots, first_head, heads}, time_);
    for (Index i = 0, head = first_head; i < heads; ++i, ++head) {
      if (a_.q_time && a_.all_slots) shared_.forward(time, head, time_ + i * pitch_, heads * pitch_);
      if (a_.q) shared_.forward(space, head, one_head_, pitch_);
      for (Index slot = 0; slot < a_.slots; ++slot) {
        float *time_row = time_ + (slot * heads + i) * pitch_, *space_row = one_head_ + slot * pitch_;
        if (outputs.out_space) unpack_row(out_space.row(0, slot, head), space_row, width);
        else if (a_.q_time && a_.q) add_row(time_row, space_row, width);
        unpack_row(out.row(0, slot, head), a_.q_time ? time_row : space_row, width);
      }
    }
  }

  void backward(Index b, Index first_head, Index heads, const TimeSpaceGrads& d) {
    const Branch<T> time = Branch<T>::time(a_, b), space = Branch<T>::space(a_, b);
    const BranchGrads<T> d_time{{d.time, b}, {d.q_time, b}, {d.keys, b}, {d.values, b}};
    const BranchGrads<T> d_space{{d.space, b}, {d.q, b}, {d.k, b}, {d.v, b}};
    const Tensor none;
    look_ahead(b + 1, {&d.q, &d.k, &d.v, &d.q_time, &d.time, d.space.data == d.time.data ? &none : &d.space});
    const Share share = own_past_share(a_, first_head, heads);
    if (a_.q_time && !a_.all_slots && share.slots) own_past_.backward(time, share, d_time);
    for (Index head = first_head; head < first_head + heads; ++head) {
      if (a_.q_time && a_.all_slots) shared_.backward(time, head, d_time);
      if (a_.q) shared_.backward(space, head, d_space);
    }
  }

 private:
  // The spatial branch is all arithmetic, which is the time to fetch the next sample's frames.
  void look_ahead(Index sample, std::initializer_list<const Tensor*> more) {
    shared_.lookahead.clear();
    if (sample >= a_.batch) return;
    const Index row = a_.heads * a_.width;
    for (const auto& frames : {more, {&a_.v, &a_.k, &a_.q, &a_.q_time}}) {
      for (const Tensor* frame : frames) {
        const View<const T> view(*frame, sample);
        if (!view.data || view.head_stride != a_.width) continue;
        if (view.slot_stride == row) shared_.lookahead.add(view.data, a_.slots * row * sizeof(T));
        // Scattered rows are asked for at once, which at least keeps many reads in flight.
        for (Index slot = 0; view.slot_stride != row && slot < a_.slots; ++slot)
          for (Index at = 0; at < row; at += 64 / sizeof(T)) __builtin_prefetch(view.row(0, slot, 0) + at, 0, 2);
      }
    }
  }

  const TimeSpace& a_;
  const Index pitch_;
  SharedAttention<T, kWidth> shared_;
  OwnPastAttention<T, kWidth> own_past_;
  float *time_, *one_head_;
};

// Calls `run` with a null pointer to the worker's type. Common widths get unrolled rows.
template <class T, class Run>
void with_width([[maybe_unused]] Index width, Run run) {
  if constexpr (kLanes > 4) {
    if (width == 32) return run(static_cast<TimeSpaceWorker<T, 32>*>(nullptr));
    if (width == 48) return run(static_cast<TimeSpaceWorker<T, 48>*>(nullptr));
    if (width == 64) return run(static_cast<TimeSpaceWorker<T, 64>*>(nullptr));
  }
  run(static_cast<TimeSpaceWorker<T, 0>*>(nullptr));
}

// Calls `run(worker, sample, first head, heads)`. Heads are split only as far as the threads need: together, they
// are one contiguous read.
template <class Run>
void for_each_task(const TimeSpace& a, bool training, Run run) {
  if (a.batch == 0 || a.slots == 0 || a.heads == 0 || a.width == 0) return;
  const double keys = double(a.length) * (a.all_slots ? a.slots : 1) + (a.q ? a.slots : 0);
  const int threads = threads_for(keys * a.batch * a.slots * a.heads * a.width * (training ? 5 : 2), a.threads);
  const bool balanced = a.batch % threads == 0 || a.batch >= 8 * threads;
  // Where threads share no cache, dividing a small ring's gradient between them costs more than it saves.
  const bool contended = training && !a.all_slots && a.length > a.slots && a.length * a.slots * a.heads * a.width < 1 << 18;
  const Index most_heads = balanced || contended ? a.heads : divide_up(a.heads, smaller(a.heads, threads));
  const Index groups = divide_up(a.heads, most_heads);
  const auto run_all = [&](auto* type) {
    using Worker = std::remove_pointer_t<decltype(type)>;
    const auto make_worker = [&](Arena& arena) { return Worker(a, most_heads, arena, training); };
    parallel_for(a.batch * groups, threads, make_worker, [&](Worker& worker, Index task) {
      const Index first_head = task % groups * most_heads;
      run(worker, task / groups, first_head, smaller(most_heads, a.heads - first_head));
    });
  };
  with_dtype(a.dtype, [&](auto element) { with_width<decltype(element)>(a.width, run_all); });
}

// An age table's gradient is the ring's, summed over samples and slots by age.
template <class T>
void sum_by_age(const TimeSpace& a, const Tensor& d_ring, const Tensor& d_table) {
  if (!d_table) return;
  const Index width = a.heads * a.width;
  const int threads = threads_for(double(a.batch) * a.length * a.slots * width, a.threads);
  parallel_for(a.length, threads, [&](Arena& arena) { return arena.take(padded(width)); }, [&](float* sum, Index age) {
    clear(sum, padded(width));
    for (Index sample = 0; sample < a.batch; ++sample) {
      const Index position = Ring::of(a, sample).age(age);
      for (Index slot = 0; slot < a.slots; ++slot) add_row(sum, View<const T>(d_ring, sample).row(position, slot, 0), width);
    }
    unpack_row(static_cast<T*>(d_table.data) + age * width, sum, width);
  });
}

inline void time_space_forward(const TimeSpace& a, const TimeSpaceOutputs& outputs) {
  for (const Tensor* output : {&outputs.out, &outputs.out_space}) prefer_huge_pages(*output);
  for_each_task(a, false, [&](auto& worker, auto... task) { worker.forward(task..., outputs); });
}

inline void time_space_backward(const TimeSpace& a, const TimeSpaceGrads& d) {
  for (const Tensor* output : {&d.q_time, &d.keys, &d.values, &d.q, &d.k, &d.v}) prefer_huge_pages(*output);
  for_each_task(a, true, [&](auto& worker, auto... task) { worker.backward(task..., d); });
  with_dtype(a.dtype, [&](auto element) {
    sum_by_age<decltype(element)>(a, d.keys, d.age_keys);
    sum_by_age<decltype(element)>(a, d.values, d.age_values);
  });
}

}  // namespace statm::STATM_ISA
